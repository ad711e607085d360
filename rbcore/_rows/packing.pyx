"""Copying between columns and packed rows, and the arrays that columns are copied into.

A packed row keeps its fields side by side, so drawing it misses the cache once or twice, and not
once for each field.
"""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.string cimport memcmp

from rbcore._primitives.kernels cimport copy_bytes, prefetch
from rbcore._rows.schema cimport MAX_DIMS, Column

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* value)

cdef enum:
    ROWS_AHEAD = 16
    BYTES_AHEAD = 512  # the hardware follows longer rows by itself
    SMALLEST_KEPT = 65536
    LARGEST_KEPT = 67108864
    MOST_KEPT = 4


@cython.final
cdef class Packing:
    """Where some of a schema's fields lie in a row of `width` bytes."""

    def __init__(self, Schema schema, names):
        cdef Py_ssize_t index
        self.spans = <Span*>PyMem_Calloc(len(schema.fields), sizeof(Span))
        if self.spans == NULL:
            raise MemoryError
        for index, field in enumerate(schema.fields):
            if field.path[0] in names:
                self.spans[self.count] = Span(index, self.width, schema.columns[index].nbytes)
                self.width += schema.columns[index].nbytes
                self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.spans)

    cdef void pack(
        self, const Cell* cells, Py_ssize_t row, Py_ssize_t count, char* to
    ) noexcept nogil:
        """Write `count` packed rows, one after another."""
        cdef Py_ssize_t index, width = self.width, stop = row + count
        cdef const Span* span
        while row < stop:
            if row + ROWS_AHEAD < stop:
                prefetch_row(to + ROWS_AHEAD * width, width)
            for index in range(self.count):
                span = &self.spans[index]
                copy_bytes(to + span.offset, value_at(cells, span, row), span.nbytes)
            to += width
            row += 1

    cdef void patch(self, const Cell* cells, Py_ssize_t row, char* to) noexcept nogil:
        """Overwrite the fields that were given, in one packed row."""
        cdef const Span* span
        cdef Py_ssize_t index
        for index in range(self.count):
            span = &self.spans[index]
            if cells[span.field].data:
                copy_bytes(to + span.offset, value_at(cells, span, row), span.nbytes)

    cdef bint matches(self, const Cell* cells, Py_ssize_t row, const char* packed) noexcept nogil:
        cdef const Span* span
        cdef Py_ssize_t index
        for index in range(self.count):
            span = &self.spans[index]
            if memcmp(packed + span.offset, value_at(cells, span, row), span.nbytes):
                return False
        return True

    cdef void point(self, Cell* cells, char* packed) noexcept nogil:
        """Make the cells read rows that are packed already."""
        cdef Py_ssize_t index
        for index in range(self.count):
            cells[self.spans[index].field].data = packed + self.spans[index].offset
            cells[self.spans[index].field].stride = self.width

    cdef void gather(
        self, const char** sources, Py_ssize_t count, Cell* cells, Py_ssize_t row, Py_ssize_t step
    ) noexcept nogil:
        """Unpack the sources into rows `row`, `row + step` and so on of the cells."""
        cdef Py_ssize_t source, index, width = self.width
        cdef const Span* span
        for source in range(min(count, <Py_ssize_t>ROWS_AHEAD)):
            prefetch_row(sources[source], width)
        for source in range(count):
            if source + ROWS_AHEAD < count:
                prefetch_row(sources[source + ROWS_AHEAD], width)
            for index in range(self.count):
                span = &self.spans[index]
                copy_bytes(
                    cells[span.field].data + row * span.nbytes,
                    sources[source] + span.offset,
                    span.nbytes,
                )
            row += step


cdef inline const char* value_at(
    const Cell* cells, const Span* span, Py_ssize_t row
) noexcept nogil:
    return cells[span.field].data + row * cells[span.field].stride


cdef inline void prefetch_row(const char* row, Py_ssize_t width) noexcept nogil:
    cdef const char* stop = row + min(width, <Py_ssize_t>BYTES_AHEAD)
    row -= <size_t>row % 64
    while row < stop:
        prefetch(row)
        row += 64


@cython.final
cdef class RowFormat:
    """How a schema's rows are split for storing and sending: frames lie apart from the rest."""

    def __init__(self, Schema schema):
        self.schema = schema
        self.has_frames = schema.has_episodes
        names = {field.path[0] for field in schema.fields}
        if not self.has_frames:
            self.rest = Packing(schema, names)
            return
        names -= {"obs", "next_obs"}
        self.obs = Packing(schema, {"obs"})
        self.next_obs = Packing(schema, {"next_obs"})
        self.rest = Packing(schema, names)
        paths = [field.path for field in schema.fields]
        self.reward = paths.index(("reward",))
        self.has_vector_reward = schema.columns[self.reward].ndim > 0
        apart = {"terminated", "truncated"} | (set() if self.has_vector_reward else {"reward"})
        self.extras = Packing(schema, names - apart)
        self.terminated = paths.index(("terminated",))
        self.truncated = paths.index(("truncated",))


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
