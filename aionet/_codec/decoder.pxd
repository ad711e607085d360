cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t

from aionet._codec.segment cimport Segment
from aionet._codec.wire cimport Tag


cdef struct Node:
    Tag tag
    bint is_key
    bint is_fortran
    # A container's items, or an array's dimensions.
    int count
    int64_t size
    cnp.npy_intp* shape
    # A key or a dtype, and a tensor's dtype name. `DecodePlan._constants` keeps them alive.
    PyObject* constant
    PyObject* dtype_name


cdef class DecodePlan:
    cdef Node* nodes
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
    cdef int _dtype(self, Node* node) except -1
    cdef int _shape(self, Node* node) except -1


cdef class Decoder:
    # Left by `decode`: the message's number of values, and the buffers still to be filled.
    cdef Py_ssize_t value_count
    cdef list bulk
    cdef Segment segment

    cdef list _plans
    cdef Node* _node
    cdef const char* _next
    cdef const char* _end
    cdef int64_t _bulk_left
    cdef bint _is_shared
    cdef const char* _next_unit
    cdef Py_ssize_t _units_left

    cdef object decode(self, const char* head, Py_ssize_t size, Py_ssize_t units)
    cdef uint32_t _take_unit(self) except? 0
    cdef DecodePlan _plan(self, int slot, Py_ssize_t size)
    cdef int _check_bulk(self, DecodePlan plan, int64_t announced) except -1
    cdef const char* _take(self, int64_t size) except NULL
    cdef object _value(self)
    cdef object _sized(self, Node* node)
    cdef object _array(self, Node* node)
