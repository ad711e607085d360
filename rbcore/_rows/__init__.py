"""Checking rows against a schema, and packing them."""
