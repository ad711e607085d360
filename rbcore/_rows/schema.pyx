"""Checking rows against a schema.

Reading gives `Rows`: pointers to values that are known to fit. Nothing is copied until all of
them have passed, so a bad row changes nothing.
"""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_Check
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_TYPE
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.math cimport INFINITY, fabs, fabsf
from libc.stdint cimport int8_t, int16_t, int32_t
from libc.string cimport memcmp

import hashlib
import math
from collections.abc import Mapping

import numpy as np

from rbcore._errors import SchemaError
from rbcore._rows.casting import Caster, as_integers, wrong_fields
from rbcore._rows.excerpts import excerpt
from rbcore._rows.fields import export_schema, not_columns
from rbcore._rows.foreign import as_dict
from rbcore._rows.kinds import KINDS
from rbcore._rows.ragged import Ragged

cnp.import_array()

cdef object INT64 = np.dtype(np.int64)

cdef extern from "numpy/arrayobject.h":
    void scalar_bytes "PyArray_ScalarAsCtype"(object scalar, void* to)

cdef extern from "Python.h":
    bint PyUnicode_CheckExact(PyObject*)
    bint PyUnicode_IS_ASCII(PyObject*)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject*)
    void* PyUnicode_DATA(PyObject*)

cdef type numpy_integer = np.integer, numpy_bool = np.bool_, numpy_float32 = np.float32


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Rows:
    """Rows that fit a schema. They borrow the arrays that they were read from."""

    def __dealloc__(self):
        cdef Py_ssize_t field
        for field in range(self.cell_count):
            Py_XDECREF(self.cells[field].owner)
        if self.cells != &self.inline_cells[0]:
            PyMem_Free(self.cells)

    def __len__(self):
        return self.count

    cdef int set_priorities(self, priorities, bint single, double limit) except -1:
        cdef cnp.ndarray array
        if single and PyFloat_Check(priorities):
            self.priority = PyFloat_AS_DOUBLE(priorities)
            self.priorities = &self.priority
            return check_priority(self.priority, 0, limit)
        array = read_priorities(priorities, self.count, limit)
        self.keep(array)
        self.priorities = <double*>cnp.PyArray_DATA(array)
        return 0

    cdef int set_streams(self, streams, bint single) except -1:
        cdef cnp.ndarray array
        cdef int overflow = 1
        if not self.schema.has_episodes:
            raise TypeError(
                "a ReplayBuffer has no streams. Drop stream=, or use a TransitionBuffer."
            )
        if PyLong_Check(streams):
            self.stream = PyLong_AsLongLongAndOverflow(streams, &overflow)
        if not overflow:
            return 0
        array = read_integers("streams", streams)
        self.stream_step = cnp.PyArray_NDIM(array)
        if self.stream_step and len(array) != self.count:
            raise ValueError(
                f"there are {len(array)} streams for {self.count} rows. "
                "Give one stream, or one for each row."
            )
        self.keep(array)
        self.streams = <int64_t*>cnp.PyArray_DATA(array)
        return 0

    cdef int keep(self, array) except -1:
        if self.arrays is None:
            self.arrays = []
        self.arrays.append(array)
        return 0

    cdef int check_range(self, Schema schema, Py_ssize_t start, Py_ssize_t stop) except -1:
        if not 0 <= start <= stop <= self.count:
            raise ValueError(f"rows {start} to {stop} are not among these {self.count}.")
        if start < stop and (schema is None or self.schema.fingerprint != schema.fingerprint):
            raise SchemaError("these rows were checked against another schema.")
        return 0


@cython.final
cdef class Node:
    """A dict or a field, in the tree of a nested row."""

    def __init__(self, tuple path, spec, dict indices):
        self.path = path
        self.key = path[len(path) - 1] if path else None
        self.field = indices.get(path, -1)
        if self.field < 0:
            self.children = [Node((*path, key), child, indices) for key, child in spec.items()]


@cython.final
cdef class Schema:
    """The fields of a buffer of one of the `KINDS`."""

    def __init__(self, str kind, schema, bint inferred):
        self.kind, self.kind_name = KINDS[kind], kind
        self.has_episodes = self.kind.has_episodes
        self.inferred = inferred
        self.given_order = self.kind.parse(schema)
        # Sorted, so that writers whose dicts differ only in order pack the same bytes.
        self.fields = sorted(self.given_order)
        self.caster = Caster(self.kind, self.given_order, inferred)
        self.root = Node((), self.export(), {f.path: i for i, f in enumerate(self.fields)})
        described = repr((kind, [(f.path, f.text or f.dtype.str, f.shape) for f in self.fields]))
        digest = hashlib.blake2b(described.encode(), digest_size=8).digest()
        self.fingerprint = int.from_bytes(digest, "little", signed=True)
        extent = sum([f.dtype.itemsize * math.prod([n or 1 for n in f.shape]) for f in self.fields])
        if extent >= 2**40:
            raise SchemaError(
                f"one row of this schema would need {excerpt(f'{extent:,}')} bytes. Make it smaller."
            )
        self.columns = <Column*>PyMem_Calloc(len(self.fields), sizeof(Column))
        if self.columns == NULL:
            raise MemoryError
        for index, field in enumerate(self.fields):
            describe(&self.columns[<Py_ssize_t>index], field)
            self.has_variable |= field.is_variable
            self.row_bytes += self.columns[<Py_ssize_t>index].nbytes
        self.is_plain = not self.has_variable and all([self.kind.is_plain(f) for f in self.fields])

    def __dealloc__(self):
        PyMem_Free(self.columns)

    def export(self):
        return export_schema(self.given_order)

    cdef Rows new_rows(self, Py_ssize_t count, bint single=False):
        cdef Rows rows = Rows.__new__(Rows)
        cdef Py_ssize_t field, fields = len(self.fields)
        rows.cells = rows.inline_cells
        if fields > INLINE_CELLS:
            rows.cells = <Cell*>PyMem_Calloc(fields, sizeof(Cell))
            if rows.cells == NULL:
                raise MemoryError
        rows.schema, rows.count, rows.cell_count = self, count, fields
        if not single:
            rows.arrays = []
            for field in range(fields):
                rows.cells[field].stride = self.columns[field].nbytes
        rows.streams = &rows.stream
        return rows

    cdef Rows read(self, data, priorities, streams, bint single, double limit):
        """Check one row, or a batch of columns."""
        cdef Rows rows = self.new_rows(1 if single else -1, single)
        self.read_node(self.root, data, rows, single, False)
        if priorities is not None:
            rows.set_priorities(priorities, single, limit)
        if streams is not None:
            rows.set_streams(streams, single)
        return rows

    cdef Rows read_some(self, columns, Py_ssize_t count):
        """Check columns of `count` rows for any of the fields."""
        cdef Rows rows = self.new_rows(count)
        self.read_node(self.root, columns, rows, False, True)
        return rows

    cdef int read_node(self, Node node, data, Rows rows, bint single, bint partial) except -1:
        cdef Node child
        cdef PyObject* key
        cdef PyObject* value
        cdef Py_ssize_t found = 0, position = 0
        if type(data) is not dict:
            data = as_dict(data, self.fields) if not node.path else data
        if type(data) is not dict and isinstance(data, Mapping):
            data = dict(data.items())
        if type(data) is dict:
            for item in node.children:
                child = <Node>item
                # Rows mostly come in the order of the first, which saves looking each key up.
                if not (PyDict_Next(data, &position, &key, &value) and is_key(key, child.key)):
                    value = PyDict_GetItemWithError(data, child.key)
                if value == NULL:
                    continue
                found += 1
                held = <object>value
                if child.field < 0:
                    self.read_node(child, held, rows, single, partial)
                else:
                    self.read_value(child.field, held, rows, single)
            if found == len(<dict>data) and (partial or found == len(node.children)):
                return 0
        elif not single and not node.path:
            raise not_columns(data)
        raise wrong_fields(node.path, [child.key for child in node.children], data, partial)

    cdef int read_value(self, Py_ssize_t field, value, Rows rows, bint single) except -1:
        cdef Column* column = &self.columns[field]
        cdef Cell* cell = &rows.cells[field]
        if column.form != FIXED:
            return self.read_pieces(field, value, rows, single)
        array = None
        if cnp.PyArray_CheckExact(value):
            if has_shape(column, <cnp.ndarray>value, single, rows.count):
                array = with_dtype(column, <cnp.ndarray>value)
        elif single and column.ndim == 0 and store_scalar(column, value, cell.scalar):
            cell.data = <char*>cell.scalar
            return 0
        if array is None:
            array = self.caster.cast(self.fields[field], value, None if single else rows.count)
        if not single:
            rows.count = cnp.PyArray_DIM(<cnp.ndarray>array, 0)
        Py_INCREF(array)
        cell.owner = <PyObject*>array
        cell.data = cnp.PyArray_BYTES(<cnp.ndarray>array)
        return 0

    cdef int read_pieces(self, Py_ssize_t field, value, Rows rows, bint single) except -1:
        cdef Cell* cell = &rows.cells[field]
        cdef Py_ssize_t row, item_bytes = self.columns[field].item_bytes
        cdef const int64_t* offsets
        cell.stride = sizeof(Piece)
        if single:
            owner = self.read_piece(field, value, <Piece*>cell.scalar)
            Py_INCREF(owner)
            cell.owner, cell.data = <PyObject*>owner, <char*>cell.scalar
            return 0
        column = exact_ragged(&self.columns[field], value, rows.count)
        if column is None:
            column = self.caster.many_values(self.fields[field], value, rows.count)
        rows.count = len(column) if type(column) is list else len(column[1]) - 1
        cdef cnp.npy_intp size = (rows.count + 1) * sizeof(Piece)
        cdef cnp.ndarray piece_array = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
        cdef Piece* pieces = <Piece*>cnp.PyArray_DATA(piece_array)
        rows.arrays += [column, piece_array]
        if type(column) is list:
            for row in range(rows.count):
                column[row] = self.read_piece(field, column[row], pieces + row)
        else:
            offsets = <int64_t*>cnp.PyArray_DATA(<cnp.ndarray>column[1])
            pieces[0].data = cnp.PyArray_BYTES(<cnp.ndarray>column[0])
            for row in range(rows.count):
                pieces[row].size = (offsets[row + 1] - offsets[row]) * item_bytes
                pieces[row + 1].data = pieces[row].data + pieces[row].size
        cell.data = <char*>pieces
        return 0

    cdef object read_piece(self, Py_ssize_t field, value, Piece* piece):
        """Point `piece` at one value, and return what owns those bytes."""
        cdef Column* column = &self.columns[field]
        owner = None
        if column.form == ARRAY and cnp.PyArray_CheckExact(value):
            if has_shape(column, <cnp.ndarray>value, False, -1):
                owner = with_dtype(column, <cnp.ndarray>value)
        if owner is None:
            owner = self.caster.one_value(self.fields[field], value)
        if type(owner) is bytes:
            piece.size, piece.data = len(<bytes>owner), <bytes>owner
        else:
            piece.size = cnp.PyArray_NBYTES(<cnp.ndarray>owner)
            piece.data = cnp.PyArray_BYTES(<cnp.ndarray>owner)
        return owner

    cdef dict nest(self, Node node, list arrays):
        """Arrange one array for each field as a row is arranged, leaving out each None."""
        cdef Node child
        cdef dict result = {}
        for child in node.children:
            value = (self.nest(child, arrays) or None) if child.field < 0 else arrays[child.field]
            if value is not None:
                result[child.key] = value
        return result


cdef inline bint is_key(PyObject* given, object key) noexcept:
    """False may also mean that only a lookup can tell."""
    if given == <PyObject*>key:
        return True
    if not (is_ascii(given) and is_ascii(<PyObject*>key)):
        return False
    cdef Py_ssize_t size = PyUnicode_GET_LENGTH(given)
    return size == PyUnicode_GET_LENGTH(<PyObject*>key) and not memcmp(
        PyUnicode_DATA(given), PyUnicode_DATA(<PyObject*>key), size
    )


cdef inline bint is_ascii(PyObject* value) noexcept:
    return PyUnicode_CheckExact(value) and PyUnicode_IS_ASCII(value)


cdef int describe(Column* column, field) except -1:
    dtype, shape = field.dtype, field.shape[field.is_variable :]
    scalar_type = dtype.type
    column.dtype = <PyObject*>dtype
    column.scalar_type = NULL if dtype.kind == "V" else <PyObject*>scalar_type
    column.type_number = dtype.num
    column.ndim = len(shape)
    column.nbytes = column.item_bytes = dtype.itemsize * math.prod(shape)
    if field.is_variable:
        column.form = {"": ARRAY, "str": TEXT, "bytes": BYTES}[field.text]
        column.nbytes = sizeof(int64_t)
    for axis in range(column.ndim):
        column.shape[axis] = shape[axis]
    if dtype.kind in "iu":
        column.lowest = np.iinfo(dtype).min
        column.highest = min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
    elif dtype.kind == "b":
        column.highest = 1
    elif dtype.char in "fd":
        column.highest = 2 << np.finfo(dtype).nmant
        column.lowest = -column.highest
    else:
        column.lowest = 1  # an empty range: the caster takes these
    return 0


cdef inline bint has_shape(
    Column* column, cnp.ndarray array, bint single, Py_ssize_t count
) noexcept:
    cdef int axis, leading = not single
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(array)
    if cnp.PyArray_NDIM(array) != column.ndim + leading:
        return False
    for axis in range(column.ndim):
        if shape[axis + leading] != column.shape[axis]:
            return False
    return single or count < 0 or shape[0] == count


cdef inline object with_dtype(Column* column, cnp.ndarray array):
    """Return the array's values as the column stores them, or None if that needs the caster."""
    cdef int type_number = cnp.PyArray_TYPE(array)
    if type_number == column.type_number and cnp.PyArray_ISNOTSWAPPED(array):
        return cnp.PyArray_GETCONTIGUOUS(array)
    if type_number == cnp.NPY_DOUBLE and column.type_number == cnp.NPY_FLOAT:
        return rounded(array) if cnp.PyArray_ISCARRAY_RO(array) else None
    return None


cdef tuple exact_ragged(Column* column, ragged, Py_ssize_t count):
    """Return its values and a copy of its offsets, or None to leave the decision to the caster."""
    if column.form != ARRAY or type(ragged) is not Ragged:
        return None
    values, given = ragged.values, ragged.offsets
    if not (cnp.PyArray_CheckExact(values) and cnp.PyArray_CheckExact(given)):
        return None
    cdef cnp.ndarray edges = cnp.PyArray_NewCopy(given, cnp.NPY_CORDER)
    cdef Py_ssize_t row, rows = cnp.PyArray_SIZE(edges) - 1
    if edges.dtype != INT64 or edges.ndim != 1 or rows < 0 or 0 <= count != rows:
        return None
    cdef const int64_t* offsets = <int64_t*>cnp.PyArray_DATA(edges)
    for row in range(rows):
        if offsets[row] > offsets[row + 1]:
            return None
    if offsets[0] or not has_shape(column, values, False, offsets[rows]):
        return None
    values = with_dtype(column, values)
    return None if values is None else (values, edges)


cdef object rounded(cnp.ndarray array):
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(
        cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), cnp.NPY_FLOAT, 0
    )
    cdef const double* source = <double*>cnp.PyArray_DATA(array)
    cdef float* target = <float*>cnp.PyArray_DATA(result)
    cdef int infinite = 0
    cdef Py_ssize_t index, size = cnp.PyArray_SIZE(array)
    for index in range(size):
        target[index] = <float>source[index]
        infinite |= fabsf(target[index]) == INFINITY
    return None if infinite else result


cdef inline bint store_scalar(Column* column, value, void* to) except -1:
    """Convert the usual scalars; False leaves the decision to the caster."""
    if <PyObject*>Py_TYPE(value) == column.scalar_type:
        scalar_bytes(value, to)
        return True
    if PyLong_Check(value):
        return store_integer(column, value, to)
    if PyFloat_Check(value):
        return store_float(column, PyFloat_AS_DOUBLE(value), to)
    if type(value) is numpy_float32:
        return store_float(column, value, to)
    if type(value) is numpy_bool or (isinstance(value, numpy_integer) and value.dtype.kind != "m"):
        return store_integer(column, int(value), to)
    return False


cdef inline bint store_float(Column* column, double value, void* to) noexcept:
    if column.type_number == cnp.NPY_FLOAT:
        (<float*>to)[0] = <float>value
        return fabsf(<float>value) != INFINITY or fabs(value) == INFINITY
    (<double*>to)[0] = value
    return column.type_number == cnp.NPY_DOUBLE


cdef inline bint store_integer(Column* column, number, void* to) except -1:
    cdef int overflow
    cdef int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow)
    if overflow or not column.lowest <= value <= column.highest:
        return False
    if column.type_number == cnp.NPY_FLOAT or column.type_number == cnp.NPY_DOUBLE:
        return store_float(column, <double>value, to)
    if column.nbytes == 8:
        (<int64_t*>to)[0] = value
    elif column.nbytes == 4:
        (<int32_t*>to)[0] = <int32_t>value
    elif column.nbytes == 2:
        (<int16_t*>to)[0] = <int16_t>value
    else:
        (<int8_t*>to)[0] = <int8_t>value
    return True


cdef cnp.ndarray read_priorities(priorities, Py_ssize_t count, double limit):
    """Return a checked float64 copy, with one priority for each row."""
    cdef cnp.ndarray array = (
        priorities if cnp.PyArray_CheckExact(priorities) else np.asarray(priorities)
    )
    cdef const double* values
    cdef Py_ssize_t row
    if not cnp.PyArray_ISNUMBER(array) or cnp.PyArray_ISCOMPLEX(array):
        raise TypeError(f"priorities must be real numbers, not {excerpt((<object>array).dtype)}.")
    if cnp.PyArray_NDIM(array) == 0:
        array = np.full(count, array)
    if cnp.PyArray_NDIM(array) != 1 or cnp.PyArray_DIM(array, 0) != count:
        raise ValueError(
            f"priorities have the shape {(<object>array).shape}, but {count} rows need "
            f"({count},). Nothing was changed."
        )
    array = cnp.PyArray_Cast(array, cnp.NPY_DOUBLE)
    values = <double*>cnp.PyArray_DATA(array)
    for row in range(count):
        if not 0 <= values[row] <= limit:
            check_priority(values[row], row, limit)
    return array


cdef int check_priority(double priority, Py_ssize_t row, double limit) except -1:
    if 0 <= priority <= limit:
        return 0
    rule = f"at most {limit:.3g}" if limit < priority < INFINITY else "finite and not negative"
    raise ValueError(
        f"the priority in row {row} is {priority}, but priorities must be {rule}. "
        "Nothing was changed."
    )


cdef cnp.ndarray read_integers(str what, values):
    """Return an int64 copy, with one axis or none."""
    if (
        cnp.PyArray_CheckExact(values)
        and cnp.PyArray_NDIM(<cnp.ndarray>values) == 1
        and cnp.PyArray_ISSIGNED(<cnp.ndarray>values)
    ):
        return cnp.PyArray_Cast(<cnp.ndarray>values, cnp.NPY_INT64)
    return as_integers(what, values)
