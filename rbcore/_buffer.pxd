cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from rbcore._rows.schema cimport Rows, Schema
from rbcore._store.indexes cimport Indexes
from rbcore._store.ledger cimport Ledger
from rbcore._store.storage cimport Storage


cdef class Buffer:
    cdef object __weakref__
    cdef cython.pymutex lock
    cdef str kind
    cdef Ledger ledger
    cdef Storage storage  # None until the schema is known, and then never replaced
    cdef Indexes indexes  # None until windows or groups are drawn
    cdef readonly object sampler

    cdef int start(self, str kind, capacity, sampler, schema, max_uses, seed) except -1
    cdef Storage new_storage(self, Schema schema)
    cdef int adopt(self, Schema schema) except -1
    cdef Rows read(self, data, priorities, streams, bint single)
    cdef int64_t insert(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1
    cdef object insert_all(self, Rows rows)
    cdef int fetch(self, const int64_t* slots, Rows batch) except -1
    cdef object shortage(self, Py_ssize_t count, bint replace)


cdef inline cnp.ndarray empty(cnp.npy_intp count, int type_number):
    return cnp.PyArray_EMPTY(1, &count, type_number, 0)


cdef inline int64_t* integers(cnp.ndarray array) noexcept nogil:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline double* doubles(cnp.ndarray array) noexcept nogil:
    return <double*>cnp.PyArray_DATA(array)


cdef inline int check_beta(double beta) except -1:
    if not 0 <= beta < INFINITY:
        raise ValueError(f"beta must be finite and not negative, not {beta}.")
    return 0
