"""The cases. Each module here has a list called `CASES`, and imports no peer."""
