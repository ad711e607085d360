"""Memory and small data structures, which know nothing of rows."""
