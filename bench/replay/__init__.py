"""Contenders that store and sample rows."""
