"""Rows that reach the disk: writing and taking them, saving a table, and restarting."""
