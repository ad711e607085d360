"""Memory for large arrays, used again once nothing refers to it.

The C allocator hands freed memory back to the kernel, and the page faults on getting it again
cost more than the copy from the socket.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t
from libc.string cimport memmove

from aionet._codec.wire cimport BULK_BYTES

import math

import numpy as np

cnp.import_array()

cdef enum:
    IDLE_BYTES = 67108864
    IDLE_BLOCKS = 1024

cdef struct Idle:
    PyObject* block
    int64_t size

# Oldest first. Any thread may return a block: the GIL is the lock, and no Python code runs here.
cdef Idle[IDLE_BLOCKS + 1] _idle
cdef int _idle_count = 0
cdef int64_t _idle_bytes = 0


@cython.final
@cython.no_gc
cdef class _Loan:
    """The base of one array and its views."""

    cdef cnp.ndarray block

    def __dealloc__(self):
        if self.block is not None:
            _give_back(self.block)


cdef cnp.ndarray pooled_array(
    object dtype, int ndim, cnp.npy_intp* shape, bint is_fortran, int64_t size
):
    """An uninitialised, contiguous array of `size` bytes."""
    cdef _Loan loan = _Loan.__new__(_Loan)
    loan.block = _borrow(size)
    Py_INCREF(dtype)  # new_array steals it
    cdef cnp.ndarray array = new_array(
        &PyArray_Type, <cnp.PyArray_Descr*>dtype, ndim, shape, NULL, cnp.PyArray_DATA(loan.block),
        cnp.NPY_ARRAY_FARRAY if is_fortran else cnp.NPY_ARRAY_CARRAY, NULL,
    )
    cnp.set_array_base(array, loan)
    return array


def empty_array(tuple shape, dtype):
    """As `numpy.empty`, from the pool if the array is large."""
    size = math.prod(shape) * dtype.itemsize
    if size < BULK_BYTES:
        return np.empty(shape, dtype)
    cdef cnp.npy_intp length = size // dtype.itemsize
    return pooled_array(dtype, 1, &length, False, size).reshape(shape)


cdef cnp.ndarray _borrow(int64_t size):
    # Sizes are rounded up by at most a sixteenth, so that similar ones share blocks.
    cdef int64_t step = 1
    while 32 * step <= size:
        step *= 2
    cdef cnp.npy_intp rounded = (size + step - 1) // step * step
    cdef int index
    for index in range(_idle_count - 1, -1, -1):
        if _idle[index].size == rounded:
            return _remove(index)
    return cnp.PyArray_EMPTY(1, &rounded, cnp.NPY_UINT8, 0)


cdef void _give_back(cnp.ndarray block) noexcept:
    global _idle_bytes, _idle_count
    cdef int64_t size = cnp.PyArray_NBYTES(block)
    if size > IDLE_BYTES:
        return
    while _idle_bytes + size > IDLE_BYTES or _idle_count == IDLE_BLOCKS:
        _remove(0)
    Py_INCREF(block)
    _idle[_idle_count] = Idle(<PyObject*>block, size)
    _idle_count += 1
    _idle_bytes += size


cdef cnp.ndarray _remove(int index):
    global _idle_bytes, _idle_count
    cdef cnp.ndarray block = <cnp.ndarray>_idle[index].block
    Py_DECREF(block)
    _idle_bytes -= _idle[index].size
    _idle_count -= 1
    memmove(&_idle[index], &_idle[index + 1], (_idle_count - index) * sizeof(Idle))
    return block
