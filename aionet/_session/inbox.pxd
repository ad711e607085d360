from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from aionet._session.pacer cimport Pacer


cdef struct Entry:
    PyObject* data
    int64_t cost


cdef class InboxLine


cdef class Inbox:
    cdef public str name
    cdef public object on_room
    cdef readonly int64_t limit
    cdef readonly int64_t held_bytes
    cdef readonly Py_ssize_t count
    cdef readonly object ending
    cdef Entry* _ring
    cdef Py_ssize_t _capacity
    cdef Py_ssize_t _first
    cdef InboxLine _line
    cdef bint _in_line

    cpdef bint has_room(self, int64_t size) noexcept
    cpdef int push(self, object data, int64_t cost) except -1
    cpdef object pop(self)
    cdef int _resize(self, Py_ssize_t capacity) except -1
    cdef int _line_up(self) except -1


cdef class InboxLine(Pacer):
    cdef object _inboxes
    cdef Inbox _front

    cdef Inbox _next(self)
    cdef object _serve(self, Inbox inbox)
