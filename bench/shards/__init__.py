"""Several servers as one table."""
