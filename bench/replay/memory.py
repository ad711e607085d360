"""The memory that this process really holds."""

import ctypes
import gc
import mmap
from pathlib import Path


def resident_bytes() -> int:
    gc.collect()
    # Or the freed inputs that the allocator keeps would count against the buffer.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return resident_now()


def resident_now() -> int:
    """Quick, and counts what has been freed and not yet given back."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
