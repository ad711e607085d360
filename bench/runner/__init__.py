"""The epoch runner against other training loops."""
