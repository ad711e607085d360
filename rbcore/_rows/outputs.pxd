cimport numpy as cnp

from rbcore._rows.schema cimport Rows, Schema


cdef class Recycler:
    cdef list kept
    cdef Py_ssize_t most_kept

    cdef cnp.ndarray take(self, int type_number, int ndim, cnp.npy_intp* shape, double nbytes)


cdef class Outputs:
    cdef Schema schema
    cdef list stacks, recyclers
    cdef double row_bytes

    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length)
