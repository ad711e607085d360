"""Checks what a buffer's calls are given, apart from any buffer."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from rbcore._primitives.keymap cimport KeyMap
from rbcore._rows.schema cimport (
    FIXED,
    MOST_VALUE_BYTES,
    Column,
    Piece,
    check_priority,
    copy_values,
    next_obs_index,
    obs_index,
    piece_of,
    read_integers,
    read_priorities,
    value_bytes,
)

import numpy as np

from rbcore._errors import SchemaError
from rbcore._rows.excerpts import excerpt
from rbcore._rows.fields import label
from rbcore._rows.foreign import as_dict
from rbcore._rows.kinds import KINDS
from rbcore._rows.late import with_blanks
from rbcore._rows.ragged import Ragged, offsets_of

cnp.import_array()


@cython.final
@cython.auto_pickle(False)
cdef class Checker:
    """Refuses what the buffer of this `Core.description()` would, and in the same words.

    It takes no lock and changes nothing. `Rows` may borrow the caller's arrays, and every other
    result is a copy.
    """

    def __init__(self, description):
        self.kind = description["kind"]
        self.priority_limit = description["priority_limit"]
        self.capacity_bytes = description.get("capacity_bytes")
        self.message_bytes = description.get("message_bytes")
        self.compressed_bytes = description.get("compressed_bytes", 0)
        self.late = tuple(description.get("late", ()))
        if description["schema"] is not None:
            self.adopt(Schema(self.kind, description["schema"], description["inferred"]))

    cdef int adopt(self, Schema schema) except -1:
        self.format = RowFormat(schema)
        self.schema = schema
        return 0

    cdef Rows read(self, data, priorities, streams, bint single):
        cdef Schema schema = self.schema if self.schema is not None else self.propose(data, single)
        if self.late:
            data = with_blanks(data, schema.fields, self.late, single)
        cdef Rows rows = schema.read(data, priorities, streams, single, self.priority_limit)
        return self.check_sizes(rows) if schema.has_variable else rows

    cdef Rows check_sizes(self, Rows rows):
        cdef Py_ssize_t row, field
        cdef int64_t size, most = MOST_VALUE_BYTES
        limit = "a buffer"
        for name, room, taken in (
            ("capacity_bytes", self.capacity_bytes, self.compressed_bytes),
            ("max_message_bytes", self.message_bytes, rows.schema.row_bytes),
        ) if self.capacity_bytes is not None or self.message_bytes is not None else ():
            if room is not None and room - taken < most:
                most, limit = room - taken, name
        for row in range(rows.count):
            if (size := value_bytes(rows, row)) > most:
                sizes = {
                    rows.schema.fields[field].path: piece_of(rows, field, row).size
                    for field in range(rows.cell_count)
                    if rows.schema.columns[field].form != FIXED and rows.cells[field].data
                }
                raise SchemaError(
                    f"row {row} has {size:,} bytes that vary, most of them in "
                    f"{label(max(sizes, key=sizes.get))}, but {limit} leaves room for {most:,}. "
                    "Split the row, or raise that limit. Nothing was changed."
                )
        return rows

    cdef Schema propose(self, data, bint single):
        data = as_dict(data, None)
        return Schema(self.kind, KINDS[self.kind].infer(data, columns=not single), True)

    cdef Rows read_patch(self, columns, Py_ssize_t count):
        cdef Rows rows = self.schema.read_some(columns, count)
        cdef Py_ssize_t index
        fixed = self.schema.kind.fixed
        for index, field in enumerate(self.schema.fields if fixed else ()):
            if rows.cells[index].data and field.path[0] in fixed:
                raise SchemaError(
                    f"field {field.path[0]!r} links steps into episodes, so it cannot be updated. "
                    "Add the steps again instead. Nothing was changed."
                )
        return self.check_sizes(rows) if self.schema.has_variable else rows

    @property
    def is_plain(self):
        """Whether the first release could read such rows, or there is no schema yet."""
        return self.schema is None or self.schema.is_plain

    @property
    def has_schema(self):
        return self.schema is not None

    def infer(self, data, priorities, stream, bint single):
        """Check a first write, and return the schema that it would set: None if it has no rows."""
        schema = self.propose(data, single)
        rows = self.check_sizes(schema.read(data, priorities, stream, single, self.priority_limit))
        return schema.export() if rows.count else None

    def row(self, row, priority=None, stream=None):
        """Check one row. While there is no schema, it is checked against the one it would set."""
        return self.read(row, priority, stream, True)

    def rows(self, columns, priorities=None, stream=None):
        """As `row`, for a batch of columns."""
        return self.read(columns, priorities, stream, False)

    def chunk(self, arrays):
        """Return the rows that a `ChunkBuilder` packed, trusting nothing about the arrays."""
        if self.schema is None:
            raise SchemaError("the buffer has no schema yet, so it cannot read packed rows.")
        cdef Rows rows = read_chunk(self.format, arrays, self.priority_limit)
        return self.check_sizes(rows) if self.schema.has_variable else rows

    def pack(self, Rows rows not None, Py_ssize_t start, Py_ssize_t stop):
        """Return the arrays that `chunk` reads as these rows. A chunk's rows are not copied."""
        if self.schema is None:
            raise SchemaError("the buffer has no schema yet, so it cannot pack rows.")
        rows.check_range(self.schema, start, stop)
        if rows.is_chunk:
            chunk = slice_chunk(rows, start, stop)
        else:
            chunk = pack_chunk(self.format, rows, start, stop)
        return [*chunk, pack_values(rows, start, stop)] if self.schema.has_variable else chunk

    def values(self, Rows rows not None, str name, Py_ssize_t start, Py_ssize_t stop):
        """Return as a list some rows' values of a field that is a scalar or text."""
        cdef Py_ssize_t row, index = self.index_of(rows, name, start, stop)
        field = self.schema.fields[index]
        if field.text:
            return [
                piece_of(rows, index, row).data[: piece_of(rows, index, row).size].decode("utf-8", "replace")
                for row in range(start, stop)
            ]
        cdef cnp.ndarray array = np.empty((stop - start, *field.shape), field.dtype)
        cdef Py_ssize_t size = self.schema.columns[index].nbytes
        for row in range(start, stop):
            memcpy(
                cnp.PyArray_BYTES(array) + (row - start) * size,
                rows.cells[index].data + row * rows.cells[index].stride,
                size,
            )
        return array.tolist()

    def lengths(self, Rows rows not None, str name, Py_ssize_t start, Py_ssize_t stop):
        """As `values`, for the lengths of a field that has an axis."""
        cdef Py_ssize_t row, index = self.index_of(rows, name, start, stop)
        cdef Column* column = &self.schema.columns[index]
        if column.form == FIXED:
            return [column.shape[0]] * (stop - start)
        return [piece_of(rows, index, row).size // column.item_bytes for row in range(start, stop)]

    cdef Py_ssize_t index_of(self, Rows rows, str name, Py_ssize_t start, Py_ssize_t stop) except -1:
        rows.check_range(self.schema, start, stop)
        return [field.path for field in self.schema.fields].index((name,))

    def ids(self, ids):
        """Return int64 ids along one axis."""
        return read_integers("ids", ids).reshape(-1)

    def priorities(self, priorities, Py_ssize_t count):
        """Return one float64 priority for each of `count` rows."""
        return read_priorities(priorities, count, self.priority_limit)

    def columns(self, columns, Py_ssize_t count):
        """Return new values for some fields of `count` rows, in the fields' own dtypes."""
        cdef Py_ssize_t index
        cdef cnp.ndarray array
        if self.schema is None:
            return {}
        cdef Rows rows = self.read_patch(columns, count)
        arrays = [None] * len(self.schema.fields)
        for index, field in enumerate(self.schema.fields):
            if rows.cells[index].data and field.is_variable:
                arrays[index] = copy_column(rows, index)
            elif rows.cells[index].data:
                arrays[index] = array = np.empty((count, *field.shape), field.dtype)
                memcpy(cnp.PyArray_DATA(array), rows.cells[index].data, cnp.PyArray_NBYTES(array))
        return self.schema.nest(self.schema.root, arrays)


cdef Rows read_chunk(RowFormat format, chunk, double priority_limit):
    cdef Rows rows = format.schema.new_rows(-1)
    cdef cnp.ndarray array
    cdef Py_ssize_t row
    if not isinstance(chunk, (list, tuple)) or not chunk:
        raise ValueError("the chunk is malformed: it must be a list of arrays.")
    if part(rows, chunk, 0, cnp.NPY_INT64, 1, -1)[0] != format.schema.fingerprint:
        raise SchemaError(
            f"these rows were packed for another schema than the buffer's, which is "
            f"{excerpt(format.schema.export(), 1000)}. Nothing was changed."
        )
    if len(chunk) != (5 if format.has_frames else 3) + format.schema.has_variable:
        raise ValueError(f"the chunk is malformed: it has {len(chunk)} arrays.")
    array = part(rows, chunk, 1, cnp.NPY_DOUBLE, -1, -1)
    rows.count = len(array)
    rows.priorities = <double*>cnp.PyArray_DATA(array)
    for row in range(rows.count):
        if not 0 <= rows.priorities[row] <= priority_limit and rows.priorities[row] != -INFINITY:
            check_priority(rows.priorities[row], row, priority_limit)
    array = part(rows, chunk, 2, cnp.NPY_UINT8, rows.count, format.rest.width)
    format.rest.point(rows.cells, cnp.PyArray_BYTES(array))
    if format.has_frames:
        read_frames(format, chunk, rows)
    if format.schema.has_variable:
        read_values(rows, part(rows, chunk, len(chunk) - 1, cnp.NPY_UINT8, -1, -1))
    rows.is_chunk = True
    return rows


cdef int read_values(Rows rows, cnp.ndarray values) except -1:
    """Point the variable fields at their bytes, from the last row backwards."""
    cdef Py_ssize_t field, row, fields = rows.cell_count
    cdef int64_t size = 0, left = len(values)
    cdef cnp.ndarray piece_array = np.empty((fields, rows.count + 1, 2), np.int64)
    cdef Piece* pieces = <Piece*>cnp.PyArray_DATA(piece_array)
    cdef const Column* columns = rows.schema.columns
    rows.arrays.append(piece_array)
    for row in range(rows.count - 1, -1, -1):
        for field in range(fields - 1, -1, -1):
            if columns[field].form != FIXED:
                memcpy(&size, rows.cells[field].data + row * rows.cells[field].stride, sizeof(size))
                if not 0 <= size <= left or size % columns[field].item_bytes:
                    raise ValueError(f"the chunk is malformed: row {row} has a value of {size} bytes.")
                left -= size
                pieces[field * rows.count + row] = Piece(size, cnp.PyArray_BYTES(values) + left)
    for field in range(fields):
        if columns[field].form != FIXED:
            rows.cells[field].data = <char*>(pieces + field * rows.count)
            rows.cells[field].stride = sizeof(Piece)
    return 0


cdef cnp.ndarray pack_values(Rows rows, Py_ssize_t start, Py_ssize_t stop):
    cdef Py_ssize_t row
    cdef int64_t size = 0
    for row in range(start, stop):
        size += value_bytes(rows, row)
    cdef cnp.ndarray values = np.empty(size, np.uint8)
    copy_values(rows, start, stop, cnp.PyArray_BYTES(values))
    return values


cdef object copy_column(Rows rows, Py_ssize_t index):
    field, parts = rows.schema.fields[index], []
    cdef Py_ssize_t row
    for row in range(rows.count):
        parts.append(piece_of(rows, index, row).data[: piece_of(rows, index, row).size])
    if field.text:
        return [each.decode() for each in parts] if field.text == "str" else parts
    lengths = [len(each) // rows.schema.columns[index].item_bytes for each in parts]
    values = np.frombuffer(b"".join(parts), field.dtype).reshape(-1, *field.shape[1:])
    return Ragged(values, offsets_of(lengths))


cdef int read_frames(RowFormat format, chunk, Rows rows) except -1:
    cdef cnp.ndarray frames = part(rows, chunk, 4, cnp.NPY_UINT8, -1, format.obs.width)
    cdef Py_ssize_t row, count = len(frames)
    rows.links = <int64_t*>cnp.PyArray_DATA(part(rows, chunk, 3, cnp.NPY_INT64, rows.count, 3))
    rows.streams = rows.links
    rows.stream_step = 3
    for row in range(rows.count):
        if not (0 <= obs_index(rows, row) < count and 0 <= next_obs_index(rows, row) < count):
            raise ValueError(f"the chunk is malformed: row {row} names a frame that it lacks.")
    format.obs.point(rows.cells, cnp.PyArray_BYTES(frames))
    format.next_obs.point(rows.cells, cnp.PyArray_BYTES(frames))
    return 0


cdef cnp.ndarray part(
    Rows rows, chunk, Py_ssize_t index, int type_number, Py_ssize_t length, Py_ssize_t width
):
    """Return an array of the chunk, which `rows` keeps. -1 means any length, or no second axis."""
    cdef cnp.ndarray array
    if cnp.PyArray_CheckExact(chunk[index]):
        array = chunk[index]
        if (
            cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
            and cnp.PyArray_ISNOTSWAPPED(array)
            and cnp.PyArray_NDIM(array) == (1 if width < 0 else 2)
            and (length < 0 or cnp.PyArray_DIM(array, 0) == length)
            and (width < 0 or cnp.PyArray_DIM(array, 1) == width)
        ):
            if not cnp.PyArray_ISCARRAY_RO(array):
                array = array.copy()
            rows.arrays.append(array)
            return array
    raise ValueError(f"the chunk is malformed: array {index} has the wrong dtype or shape.")


cdef list slice_chunk(Rows rows, Py_ssize_t start, Py_ssize_t stop):
    chunk = [rows.arrays[0], rows.arrays[1][start:stop], rows.arrays[2][start:stop]]
    if not rows.schema.has_episodes:
        return chunk
    frames, links = rows.arrays[3], rows.arrays[4]
    if stop - start == rows.count:
        return [*chunk, links, frames]
    links = links[start:stop].copy()
    used = np.unique(links[:, 1:])
    links[:, 1:] = np.searchsorted(used, links[:, 1:])
    if len(used) and used[len(used) - 1] - used[0] < len(used):
        return [*chunk, links, frames[used[0] : used[0] + len(used)]]
    return [*chunk, links, frames[used]]


cdef list pack_chunk(RowFormat format, Rows rows, Py_ssize_t start, Py_ssize_t stop):
    cdef Py_ssize_t row, count = stop - start
    cdef cnp.ndarray priorities = np.empty(count, np.float64)
    cdef cnp.ndarray records = np.empty((count, format.rest.width), np.uint8)
    cdef double* values = <double*>cnp.PyArray_DATA(priorities)
    for row in range(count):
        values[row] = rows.priorities[start + row] if rows.priorities else -INFINITY
    format.rest.pack(rows.cells, start, count, cnp.PyArray_BYTES(records))
    chunk = [np.array([format.schema.fingerprint], np.int64), priorities, records]
    return chunk + pack_frames(format, rows, start, stop) if format.has_frames else chunk


cdef list pack_frames(RowFormat format, Rows rows, Py_ssize_t start, Py_ssize_t stop):
    """Return the links and the frames. An `obs` shares its stream's last `next_obs` if it can."""
    cdef Py_ssize_t row, count = 0, width = format.obs.width
    cdef cnp.ndarray links = np.empty((stop - start, 3), np.int64)
    cdef cnp.ndarray frames = np.empty((2 * (stop - start), width), np.uint8)
    cdef int64_t* link = <int64_t*>cnp.PyArray_DATA(links)
    cdef char* packed = cnp.PyArray_BYTES(frames)
    cdef KeyMap last_frames = KeyMap()
    for row in range(start, stop):
        link[0] = rows.streams[row * rows.stream_step]
        link[1] = last_frames.get(0, link[0])
        if link[1] < 0 or not format.obs.matches(rows.cells, row, packed + link[1] * width):
            format.obs.pack(rows.cells, row, 1, packed + count * width)
            link[1] = count
            count += 1
        format.next_obs.pack(rows.cells, row, 1, packed + count * width)
        link[2] = count
        last_frames.put(0, link[0], count)
        count += 1
        link += 3
    return [links, frames[:count]]
