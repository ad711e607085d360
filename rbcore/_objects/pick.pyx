"""Uniform draws from a long list, whose cost is cache misses: here they overlap."""

from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t

from rbcore._primitives.kernels cimport prefetch

import random

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object)


def pick(list items not None, Py_ssize_t first, Py_ssize_t count, bint replace):
    """Return `count` of the items from `first` on that are not None. There must be enough."""
    cdef list picked = []
    cdef Py_ssize_t wanted, kept, index, slot
    cdef uint64_t span = len(items) - first, mask = 1, product
    cdef uint32_t uneven
    cdef const uint32_t* words
    cdef bytes bits
    if not (0 <= first < len(items) and span < 2**32 and 0 < count < 2**32):
        raise ValueError(f"Cannot draw {count:,} records of {len(items) - first:,}.")
    uneven = (<uint64_t>1 << 32) % span
    while not replace and mask < <uint64_t>(2 * count):
        mask = 2 * mask + 1
    cdef Py_ssize_t* slots = <Py_ssize_t*>PyMem_Calloc(count + mask + 1, sizeof(Py_ssize_t))
    if slots == NULL:
        raise MemoryError(f"There is no memory to draw {count:,} records.")
    try:
        while len(picked) < count:
            wanted, kept = count - len(picked), 0
            bits = random.randbytes(4 * wanted)
            words = <const uint32_t*><const char*>bits
            for index in range(wanted):
                # Scale to the span, and skip the few words that would favour some slots.
                product = words[index] * span
                if <uint32_t>product >= uneven:
                    slot = first + <Py_ssize_t>(product >> 32)
                    prefetch(PySequence_Fast_ITEMS(items) + slot)
                    slots[kept] = slot
                    kept += 1
            for index in range(kept):
                prefetch(PyList_GET_ITEM(items, slots[index]))
            for index in range(kept):
                slot = slots[index]
                if items[slot] is not None and (replace or is_new(slots + count, mask, slot)):
                    picked.append(items[slot])
    finally:
        PyMem_Free(slots)
    return picked


cdef inline bint is_new(Py_ssize_t* seen, uint64_t mask, Py_ssize_t slot) noexcept:
    """Add the slot to an open hash table, unless it is there."""
    cdef uint64_t place = slot & mask
    while seen[place] and seen[place] != slot + 1:
        place = (place + 1) & mask
    if seen[place]:
        return False
    seen[place] = slot + 1
    return True
