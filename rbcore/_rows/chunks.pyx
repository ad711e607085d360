"""Rows packed for the way from a writer to a buffer.

A chunk is a list of arrays:

    fingerprint  int64 [1]            of the schema
    priorities   float64 [rows]       -inf where none was given
    rows         uint8 [rows, bytes]  all fields but a step's observations
    links        int64 [rows, 3]      steps only: the stream, and the indices of obs and next_obs
    frames       uint8 [frames, bytes]  steps only
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from rbcore._primitives.keymap cimport KeyMap
from rbcore._rows.outputs cimport Recycler
from rbcore._rows.schema cimport Schema, check_priority, next_obs_index, obs_index

import numpy as np

from rbcore._errors import SchemaError

cnp.import_array()

cdef enum:
    # With default settings, a writer has up to nine full chunks on their way.
    KEPT_CHUNKS = 10
    SHORT_CHUNKS_TO_SHRINK = 64


@cython.final
cdef class Pile:
    """Rows of bytes, in an array that grows."""

    cdef Recycler recycler
    cdef cnp.ndarray array
    cdef Py_ssize_t width, count, room, short_chunks

    def __init__(self, Py_ssize_t width):
        self.recycler = Recycler(KEPT_CHUNKS)
        self.width = width
        self.room = 1

    cdef int reserve(self, Py_ssize_t more) except -1:
        cdef cnp.npy_intp shape[2]
        cdef cnp.ndarray larger
        if self.array is not None and self.count + more <= self.room:
            return 0
        shape[0], shape[1] = self.room, self.width
        while shape[0] < self.count + more:
            shape[0] *= 2
        larger = self.recycler.take(cnp.NPY_UINT8, 2, shape, <double>shape[0] * self.width)
        if self.count:
            memcpy(cnp.PyArray_BYTES(larger), self.at(0), self.count * self.width)
        self.array = larger
        self.room = shape[0]
        return 0

    cdef inline char* at(self, Py_ssize_t index) noexcept:
        return cnp.PyArray_BYTES(self.array) + index * self.width

    cdef inline char* push(self, Py_ssize_t count) noexcept:
        self.count += count
        return self.at(self.count - count)

    cdef object take(self):
        self.reserve(0)
        taken = self.array[: self.count]
        # The next chunk is probably as long, but one long chunk must not set the size for ever.
        self.short_chunks = self.short_chunks + 1 if self.room > 4 * max(self.count, 1) else 0
        if self.short_chunks >= SHORT_CHUNKS_TO_SHRINK:
            self.room //= 2
        self.array = None
        self.count = 0
        return taken


@cython.final
cdef class ChunkBuilder:
    """Checks rows as the buffer with this layout would, and packs them. Not thread-safe."""

    cdef Layout layout
    cdef double priority_limit
    cdef Pile priorities, rows, links, frames
    cdef KeyMap last_frames

    def __init__(self, layout):
        self.layout = Layout(Schema(layout["kind"], layout["schema"], layout["inferred"]))
        self.priority_limit = layout["priority_limit"]
        self.priorities = Pile(sizeof(double))
        self.rows = Pile(self.layout.rest.width)
        self.links = Pile(3 * sizeof(int64_t))
        self.frames = Pile(self.layout.obs.width if self.layout.has_frames else 0)
        self.last_frames = KeyMap()

    def __len__(self):
        return self.rows.count

    @property
    def nbytes(self):
        return (
            self.rows.count * (self.rows.width + self.priorities.width)
            + self.links.count * self.links.width
            + self.frames.count * self.frames.width
        )

    def add(self, row, priority=None, stream=None):
        """Check and copy one row, and return how many are waiting."""
        cdef Rows rows = self.layout.schema.read(row, priority, stream, True, self.priority_limit)
        return self.append(rows, 0, 1)

    def prepare(self, columns, priorities=None, stream=None):
        """Check a whole batch, for `extend` to take in parts."""
        return self.layout.schema.read(columns, priorities, stream, False, self.priority_limit)

    def extend(self, Rows rows not None, Py_ssize_t start, Py_ssize_t stop):
        """Copy some prepared rows, and return how many are waiting."""
        rows.check_range(self.layout.schema, start, stop)
        return self.append(rows, start, stop)

    def take(self):
        """Return the waiting rows as a chunk, and start the next."""
        chunk = [
            np.array([self.layout.schema.fingerprint], np.int64),
            self.priorities.take().view(np.float64).ravel(),
            self.rows.take(),
        ]
        if self.layout.has_frames:
            chunk += [self.links.take().view(np.int64), self.frames.take()]
            self.last_frames.reset(())
        return chunk

    cdef Py_ssize_t append(self, Rows rows, Py_ssize_t start, Py_ssize_t stop) except -1:
        cdef Py_ssize_t row, count = stop - start
        cdef double* priorities
        self.priorities.reserve(count)
        self.rows.reserve(count)
        if self.layout.has_frames:
            self.links.reserve(count)
            self.frames.reserve(2 * count)
            for row in range(start, stop):
                self.append_frames(rows, row)
        priorities = <double*>self.priorities.push(count)
        for row in range(start, stop):
            priorities[row - start] = rows.priorities[row] if rows.priorities else -INFINITY
        self.layout.rest.pack(rows.cells, start, count, self.rows.push(count))
        return self.rows.count

    cdef int append_frames(self, Rows rows, Py_ssize_t row) except -1:
        cdef int64_t* link = <int64_t*>self.links.push(1)
        cdef int64_t stream = rows.streams[row * rows.stream_step]
        cdef int64_t frame = self.last_frames.get(0, stream)
        cdef Py_ssize_t obs = obs_index(rows, row)
        if frame < 0 or not self.layout.obs.matches(rows.cells, obs, self.frames.at(frame)):
            frame = self.frames.count
            self.layout.obs.pack(rows.cells, obs, 1, self.frames.push(1))
        link[0], link[1], link[2] = stream, frame, self.frames.count
        self.layout.next_obs.pack(rows.cells, next_obs_index(rows, row), 1, self.frames.push(1))
        return self.last_frames.put(0, stream, link[2])


cdef Rows read_chunk(Layout layout, chunk, double priority_limit):
    """Return the rows of a chunk, trusting nothing about it."""
    cdef Rows rows = layout.schema.new_rows(-1)
    cdef cnp.ndarray array
    cdef Py_ssize_t row
    if not isinstance(chunk, (list, tuple)) or not chunk:
        raise ValueError("the chunk is malformed: it must be a list of arrays.")
    if part(rows, chunk, 0, cnp.NPY_INT64, 1, -1)[0] != layout.schema.fingerprint:
        raise SchemaError(
            f"these rows were packed for another schema than the buffer's, which is "
            f"{layout.schema.export()}. Nothing was changed."
        )
    if len(chunk) != (5 if layout.has_frames else 3):
        raise ValueError(f"the chunk is malformed: it has {len(chunk)} arrays.")
    array = part(rows, chunk, 1, cnp.NPY_DOUBLE, -1, -1)
    rows.count = len(array)
    rows.priorities = <double*>cnp.PyArray_DATA(array)
    for row in range(rows.count):
        if not 0 <= rows.priorities[row] <= priority_limit and rows.priorities[row] != -INFINITY:
            check_priority(rows.priorities[row], row, priority_limit)
    array = part(rows, chunk, 2, cnp.NPY_UINT8, rows.count, layout.rest.width)
    layout.rest.point(rows.cells, cnp.PyArray_BYTES(array))
    if layout.has_frames:
        read_frames(layout, chunk, rows)
    return rows


cdef int read_frames(Layout layout, chunk, Rows rows) except -1:
    cdef cnp.ndarray frames = part(rows, chunk, 4, cnp.NPY_UINT8, -1, layout.obs.width)
    cdef Py_ssize_t row, count = len(frames)
    rows.links = <int64_t*>cnp.PyArray_DATA(part(rows, chunk, 3, cnp.NPY_INT64, rows.count, 3))
    rows.streams = rows.links
    rows.stream_step = 3
    for row in range(rows.count):
        if not (0 <= obs_index(rows, row) < count and 0 <= next_obs_index(rows, row) < count):
            raise ValueError(f"the chunk is malformed: row {row} names a frame that it lacks.")
    layout.obs.point(rows.cells, cnp.PyArray_BYTES(frames))
    layout.next_obs.point(rows.cells, cnp.PyArray_BYTES(frames))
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
