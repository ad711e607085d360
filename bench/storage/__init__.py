"""Rows that are compressed, vary in length, or lie in files."""
