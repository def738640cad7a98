"""Each module is one command: the function that has the module's name."""
