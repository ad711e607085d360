"""The path from which DI-engine programs import `fastcopy`."""

from rbcore._objects.fast_copy import FastCopy, fastcopy

__all__ = ["FastCopy", "fastcopy"]
