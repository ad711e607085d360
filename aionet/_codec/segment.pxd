cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef class Segment:
    cdef char* _base
    # Each half starts with its marks.
    cdef uint8_t* _own
    cdef uint8_t* _peers
    # In units of the own half: how far it has pages, and has been used since the last `trim`.
    cdef Py_ssize_t _populated, _peak
    # In units of the peer's half: how far it has been lent.
    cdef Py_ssize_t _reach
    cdef int64_t _lent_bytes, _pinned_bytes
    cdef bint _is_closed
    cdef char* _for_child
    cdef object __weakref__

    cdef bint is_open(self) noexcept
    cdef bint put(self, list bulk, uint32_t* units) except -1
    cdef object take_array(
        self, uint32_t unit, object dtype, int ndim, cnp.npy_intp* shape, bint is_fortran,
        int64_t size,
    )
    cdef int take_into(self, uint32_t unit, char* target, int64_t size) except -1

    cdef Py_ssize_t _allocate(self, int64_t size, uint8_t mark) noexcept
    cdef char* _checked(self, uint32_t unit, int64_t size) except NULL
    cdef void _remove_pages(self, Py_ssize_t first, Py_ssize_t end) noexcept
    cdef void _copy_for_child(self) noexcept
