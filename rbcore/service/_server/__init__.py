"""Serving tables and weights to clients."""
