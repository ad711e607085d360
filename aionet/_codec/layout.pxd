cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from aionet._codec.wire cimport Tag


cdef struct Step:
    Tag tag
    bint is_key
    bint is_fortran
    # A container's items, or an array's dimensions.
    int count
    int64_t size
    cnp.npy_intp* shape
    # A key or a dtype, and a tensor's dtype name. `Layout._constants` keeps them alive.
    PyObject* constant
    PyObject* dtype_name


cdef class Layout:
    cdef Step* steps
    cdef Py_ssize_t count
    cdef Py_ssize_t _capacity
    cdef list _constants
    cdef const char* _next
    cdef const char* _end

    cdef int parse(self, const char* source, Py_ssize_t size) except -1
    cdef const char* _take(self, Py_ssize_t size) except NULL
    cdef PyObject* _keep(self, object constant) except NULL
    cdef int _value(self, int depth, bint is_key) except -1
    cdef int _short_text(self, PyObject** target) except -1
    cdef int _dtype(self, Step* step) except -1
    cdef int _shape(self, Step* step) except -1
