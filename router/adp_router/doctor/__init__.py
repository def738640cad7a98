"""Looks at live engines: to test a deployment, or to write its first configuration."""
