"""The ways to choose rows."""
