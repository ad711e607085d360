"""Contenders that move messages between processes."""
