cimport numpy as cnp

from rbcore._rows.schema cimport Cell, Rows, Schema

cdef struct Span:
    Py_ssize_t field, offset, nbytes


cdef class Packing:
    cdef Span* spans
    cdef Py_ssize_t count
    cdef Py_ssize_t width

    cdef void pack(
        self, const Cell* cells, Py_ssize_t row, Py_ssize_t count, char* to
    ) noexcept nogil
    cdef void patch(self, const Cell* cells, Py_ssize_t row, char* to) noexcept nogil
    cdef bint matches(self, const Cell* cells, Py_ssize_t row, const char* packed) noexcept nogil
    cdef void point(self, Cell* cells, char* packed) noexcept nogil
    cdef void gather(
        self, const char** sources, Py_ssize_t count, Cell* cells, Py_ssize_t row, Py_ssize_t step
    ) noexcept nogil


cdef class RowFormat:
    cdef Schema schema
    cdef bint has_frames
    cdef Packing obs, next_obs
    cdef Packing rest  # all but the observations
    cdef Packing extras  # the rest, less the flags and a reward that is one number
    cdef bint has_vector_reward
    cdef Py_ssize_t reward, terminated, truncated


cdef class Recycler:
    cdef list kept
    cdef Py_ssize_t most_kept

    cdef cnp.ndarray take(self, int type_number, int ndim, cnp.npy_intp* shape, double nbytes)


cdef class Outputs:
    cdef Schema schema
    cdef list stacks, recyclers

    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length)
