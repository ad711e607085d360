"""Cython-only: see _pool.pxd."""
