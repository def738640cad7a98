"""The command line. Commands import what they need when they run, so that `--help` and `check` start quickly."""
