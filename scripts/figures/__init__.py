"""Programs that make the figures and the picture of the manual. docs/results.md gives their commands."""
