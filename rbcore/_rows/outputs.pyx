"""The arrays that are handed to callers."""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject

from rbcore._rows.schema cimport MAX_DIMS, Column

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* value)

cdef enum:
    SMALLEST_KEPT = 65536
    LARGEST_KEPT = 67108864
    MOST_KEPT = 4


@cython.final
cdef class Recycler:
    """Hands a large array out again once nothing refers to it.

    A fresh one faults on every page, which costs several times the copy that fills it.
    """

    def __cinit__(self, Py_ssize_t most_kept=MOST_KEPT):
        self.kept = []
        self.most_kept = most_kept

    cdef cnp.ndarray take(self, int type_number, int ndim, cnp.npy_intp* shape, double nbytes):
        cdef PyObject* candidate
        cdef Py_ssize_t index
        if not SMALLEST_KEPT <= nbytes <= LARGEST_KEPT:
            return cnp.PyArray_EMPTY(ndim, shape, type_number, 0)
        for index in range(len(self.kept)):
            candidate = PyList_GET_ITEM(self.kept, index)
            if references(candidate) > 1:
                continue
            if fits(<cnp.ndarray>candidate, type_number, ndim, shape):
                return <cnp.ndarray>candidate
        array = cnp.PyArray_EMPTY(ndim, shape, type_number, 0)
        self.kept.append(array)
        if len(self.kept) > self.most_kept:
            del self.kept[0]
        return array


cdef bint fits(cnp.ndarray array, int type_number, int ndim, cnp.npy_intp* shape) noexcept:
    # Its last owner may have changed any of this in place.
    return (
        cnp.PyArray_ISCARRAY(array)
        and cnp.PyArray_TYPE(array) == type_number
        and cnp.PyArray_NDIM(array) == ndim
        and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(array), shape, ndim)
    )


@cython.final
cdef class Outputs:
    """Allocates a batch's columns. `stacks` has each field's frames, or None to leave it out."""

    def __init__(self, Schema schema, list stacks):
        self.schema = schema
        self.stacks = stacks
        self.recyclers = [Recycler() for _ in stacks]
        for index, stack in enumerate(stacks):
            self.row_bytes += (stack or 0) * schema.columns[<Py_ssize_t>index].nbytes

    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length):
        """Return room for `count` rows or, unless `length` is 0, for that many windows."""
        cdef Rows rows = self.schema.new_rows(count * (length or 1))
        cdef cnp.npy_intp shape[MAX_DIMS]
        cdef cnp.ndarray array
        cdef Column* column
        cdef Py_ssize_t field, stack
        cdef int axis, leading
        cdef double nbytes
        shape[0] = count
        for field in range(len(self.stacks)):
            if self.stacks[field] is None:
                rows.arrays.append(None)
                continue
            column = &self.schema.columns[field]
            shape[1] = stack = length or self.stacks[field]
            leading = 2 if length or stack > 1 else 1
            for axis in range(column.ndim):
                shape[leading + axis] = column.shape[axis]
            nbytes = <double>count * stack * column.nbytes
            array = (<Recycler>self.recyclers[field]).take(
                column.type_number, leading + column.ndim, shape, nbytes
            )
            rows.arrays.append(array)
            rows.cells[field].data = cnp.PyArray_BYTES(array)
        return rows
