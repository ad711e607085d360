"""The runner: passes over loaders, and epochs."""
