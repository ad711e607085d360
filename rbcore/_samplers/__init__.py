"""The ways to choose rows, one to a module."""
