"""Metrics, logs, and background tasks whose failures are logged."""
