"""Long-lived arrays, whose pages cost nothing until they are written."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20


def allocate(shape: tuple[int, ...], dtype: DTypeLike, *, sparse: bool = False) -> NDArray[Any]:
    """Return zeros that start on a cache line. `sparse` says that most will never be touched."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _HUGE_PAGE:
        block = np.zeros(nbytes + 64, np.uint8)
        return np.ndarray(shape, dtype, block, -block.ctypes.data % 64)
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(
            f"cannot allocate {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB) for this buffer. "
            "Lower its capacity, or store smaller rows."
        ) from None
    if not sparse:
        # Random reads miss the TLB far less on huge pages, where the kernel has them.
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, pages)
