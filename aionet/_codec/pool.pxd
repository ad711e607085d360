cimport numpy as cnp
from cpython.ref cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    object new_array "PyArray_NewFromDescr"(
        PyTypeObject*, cnp.PyArray_Descr*, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef cnp.ndarray pooled_array(
    object dtype, int ndim, cnp.npy_intp* shape, bint is_fortran, int64_t size
)
