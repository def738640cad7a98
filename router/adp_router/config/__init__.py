"""The configuration: its keys, and reading it from YAML with errors that name file, line, key and fix."""
