cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy

cdef enum:
    MAX_DIMS = 32
    INLINE_CELLS = 8
    MOST_VALUE_BYTES = 2147483647

cdef enum Form:
    FIXED
    ARRAY  # of any length
    TEXT
    BYTES

# One value of a variable field, whose cell points at these. A packed row keeps only the size.
cdef struct Piece:
    int64_t size
    char* data

cdef struct Column:
    PyObject* dtype
    PyObject* scalar_type
    int type_number
    Form form
    int ndim  # without a variable axis, as is `shape`
    Py_ssize_t nbytes, item_bytes  # in a packed row; and for each step along a variable axis
    int64_t lowest, highest  # the integers that it holds exactly
    cnp.npy_intp shape[MAX_DIMS]

cdef struct Cell:
    char* data  # NULL for a field that was left out
    Py_ssize_t stride
    PyObject* owner  # the array that `data` was read from, if any
    double scalar[2]


@cython.final
cdef class Rows:
    cdef Schema schema
    cdef Py_ssize_t count
    cdef Cell* cells
    cdef Py_ssize_t cell_count
    cdef Cell[INLINE_CELLS] inline_cells
    cdef list arrays  # what else it needs, such as a batch's columns; may be None for one row
    cdef bint is_chunk  # then `arrays` are the chunk's, with the frames before the links
    cdef const double* priorities  # NULL, or negative for one row, where none was given
    cdef const int64_t* streams
    cdef Py_ssize_t stream_step
    cdef const int64_t* links  # from a chunk: each step's stream, and its two frames' indices
    cdef double priority
    cdef int64_t stream

    cdef int set_priorities(self, priorities, bint single, double limit) except -1
    cdef int set_streams(self, streams, bint single) except -1
    cdef int keep(self, array) except -1
    cdef int check_range(self, Schema schema, Py_ssize_t start, Py_ssize_t stop) except -1


@cython.final
cdef class Node:
    cdef tuple path
    cdef object key
    cdef Py_ssize_t field  # -1 for a dict
    cdef list children


@cython.final
cdef class Schema:
    cdef readonly object kind
    cdef str kind_name
    cdef readonly bint has_variable
    cdef readonly bint is_plain  # the first release can read such rows
    cdef bint has_episodes  # the kind's
    cdef readonly list fields
    cdef readonly bint inferred
    cdef readonly int64_t fingerprint
    cdef readonly Py_ssize_t row_bytes
    cdef list given_order
    cdef Column* columns
    cdef Node root
    cdef object caster

    cdef Rows new_rows(self, Py_ssize_t count, bint single=*)
    cdef Rows read(self, data, priorities, streams, bint single, double limit)
    cdef Rows read_some(self, columns, Py_ssize_t count)
    cdef int read_node(self, Node node, data, Rows rows, bint single, bint partial) except -1
    cdef int read_value(self, Py_ssize_t field, value, Rows rows, bint single) except -1
    cdef int read_pieces(self, Py_ssize_t field, value, Rows rows, bint single) except -1
    cdef object read_piece(self, Py_ssize_t field, value, Piece* piece)
    cdef dict nest(self, Node node, list arrays)


cdef cnp.ndarray read_priorities(priorities, Py_ssize_t count, double limit)
cdef int check_priority(double priority, Py_ssize_t row, double limit) except -1
cdef cnp.ndarray read_integers(str what, values)


cdef inline Py_ssize_t obs_index(Rows rows, Py_ssize_t row) noexcept nogil:
    return rows.links[3 * row + 1] if rows.links else row


cdef inline Py_ssize_t next_obs_index(Rows rows, Py_ssize_t row) noexcept nogil:
    return rows.links[3 * row + 2] if rows.links else row


cdef inline Piece* piece_of(Rows rows, Py_ssize_t field, Py_ssize_t row) noexcept nogil:
    return <Piece*>rows.cells[field].data + row


cdef inline int64_t value_bytes(Rows rows, Py_ssize_t row) noexcept:
    """How many bytes a row's variable fields have."""
    cdef Py_ssize_t field
    cdef int64_t size = 0
    for field in range(rows.cell_count):
        if rows.schema.columns[field].form != FIXED and rows.cells[field].data:
            size += piece_of(rows, field, row).size
    return size


cdef inline void copy_values(Rows rows, Py_ssize_t start, Py_ssize_t stop, char* to) noexcept:
    """Write the bytes of these rows' variable fields, row after row."""
    cdef Py_ssize_t row, field
    for row in range(start, stop):
        for field in range(rows.cell_count):
            if rows.schema.columns[field].form != FIXED:
                memcpy(to, piece_of(rows, field, row).data, piece_of(rows, field, row).size)
                to += piece_of(rows, field, row).size
