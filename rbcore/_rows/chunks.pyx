"""Rows packed for the way from a writer to a buffer.

A chunk is a list of arrays:

    fingerprint  int64 [1]            of the schema
    priorities   float64 [rows]       -inf where none was given
    rows         uint8 [rows, bytes]  all fields but a step's observations
    links        int64 [rows, 3]      steps only: the stream, and the indices of obs and next_obs
    frames       uint8 [frames, bytes]  steps only
    values       uint8 [bytes]        only with variable fields, whose sizes are in `rows`. It ends
                                      with their bytes, row after row.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from rbcore._primitives.keymap cimport KeyMap
from rbcore._rows.checker cimport Checker
from rbcore._rows.packing cimport Recycler, RowFormat
from rbcore._rows.schema cimport Rows, copy_values, next_obs_index, obs_index, value_bytes

import numpy as np

cnp.import_array()

cdef enum:
    # With default settings, a writer has up to nine full chunks on their way.
    KEPT_CHUNKS = 10
    SHORT_CHUNKS_TO_SHRINK = 64
    DRAFT_BYTES = 32768


@cython.final
cdef class Pile:
    """Rows of bytes, in an array that grows."""

    cdef Recycler recycler
    cdef object draft
    cdef cnp.ndarray array
    cdef Py_ssize_t width, count, room, short_chunks

    def __init__(self, Py_ssize_t width, draft=None):
        self.draft = draft
        self.recycler = Recycler(KEPT_CHUNKS)
        self.width = width
        self.room = 1

    cdef int reserve(self, Py_ssize_t more) except -1:
        cdef cnp.npy_intp shape[2]
        cdef cnp.ndarray larger = None
        if self.array is not None and self.count + more <= self.room:
            return 0
        shape[0], shape[1] = self.room, self.width
        while shape[0] < self.count + more:
            shape[0] *= 2
        if self.draft is not None and shape[0] * self.width >= DRAFT_BYTES:
            larger = self.draft((shape[0], shape[1]))
        if larger is None:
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
    """Checks rows as the buffer of this description would, and packs them. Not thread-safe.

    `draft(shape)` may give an array of bytes to pack into, which can be sent without a copy.
    """

    cdef Checker checker
    cdef RowFormat format
    cdef Pile priorities, rows, links, frames, values
    cdef readonly bint has_variable
    cdef KeyMap last_frames

    def __init__(self, description, draft=None):
        self.checker = Checker(description)
        if self.checker.schema is None:
            raise ValueError("rows can be packed only once their buffer has a schema.")
        self.format = self.checker.format
        self.priorities = Pile(sizeof(double))
        self.rows = Pile(self.format.rest.width, draft)
        self.links = Pile(3 * sizeof(int64_t))
        self.frames = Pile(self.format.obs.width if self.format.has_frames else 0, draft)
        self.values, self.has_variable = Pile(1, draft), self.format.schema.has_variable
        self.last_frames = KeyMap()

    def __len__(self):
        return self.rows.count

    @property
    def row_bytes(self):
        return self.format.schema.row_bytes

    @property
    def nbytes(self):
        return (
            self.rows.count * (self.rows.width + self.priorities.width)
            + self.links.count * self.links.width
            + self.frames.count * self.frames.width
            + self.values.count
        )

    def add(self, row, priority=None, stream=None):
        """Check and copy one row, and return how many are waiting."""
        return self.append(self.checker.read(row, priority, stream, True), 0, 1)

    def prepare(self, columns, priorities=None, stream=None):
        """Check a whole batch, for `extend` to take in parts."""
        return self.checker.read(columns, priorities, stream, False)

    def extend(self, Rows rows not None, Py_ssize_t start, Py_ssize_t stop):
        """Copy some prepared rows, and return how many are waiting."""
        rows.check_range(self.format.schema, start, stop)
        return self.append(rows, start, stop)

    def end_within(self, Rows rows not None, Py_ssize_t start, Py_ssize_t stop, int64_t room):
        """Return where some prepared rows end, if their variable fields have only so much room."""
        rows.check_range(self.format.schema, start, stop)
        cdef Py_ssize_t row
        for row in range(start, stop if self.has_variable else start):
            room -= value_bytes(rows, row)
            if room < 0:
                return row
        return stop

    def take(self):
        """Return the waiting rows as a chunk, and start the next."""
        chunk = [
            np.array([self.format.schema.fingerprint], np.int64),
            self.priorities.take().view(np.float64).ravel(),
            self.rows.take(),
        ]
        if self.format.has_frames:
            chunk += [self.links.take().view(np.int64), self.frames.take()]
            self.last_frames.reset(())
        return [*chunk, self.values.take().reshape(-1)] if self.has_variable else chunk

    cdef Py_ssize_t append(self, Rows rows, Py_ssize_t start, Py_ssize_t stop) except -1:
        cdef Py_ssize_t row, count = stop - start
        cdef double* priorities
        self.priorities.reserve(count)
        self.rows.reserve(count)
        cdef int64_t size = 0
        for row in range(start, stop if self.has_variable else start):
            size += value_bytes(rows, row)
        if size:
            self.values.reserve(size)
        if self.format.has_frames:
            self.links.reserve(count)
            self.frames.reserve(2 * count)
            for row in range(start, stop):
                self.append_frames(rows, row)
        if size:
            copy_values(rows, start, stop, self.values.push(size))
        priorities = <double*>self.priorities.push(count)
        for row in range(start, stop):
            priorities[row - start] = rows.priorities[row] if rows.priorities else -INFINITY
        self.format.rest.pack(rows.cells, start, count, self.rows.push(count))
        return self.rows.count

    cdef int append_frames(self, Rows rows, Py_ssize_t row) except -1:
        cdef int64_t* link = <int64_t*>self.links.push(1)
        cdef int64_t stream = rows.streams[row * rows.stream_step]
        cdef int64_t frame = self.last_frames.get(0, stream)
        cdef Py_ssize_t obs = obs_index(rows, row)
        if frame < 0 or not self.format.obs.matches(rows.cells, obs, self.frames.at(frame)):
            frame = self.frames.count
            self.format.obs.pack(rows.cells, obs, 1, self.frames.push(1))
        link[0], link[1], link[2] = stream, frame, self.frames.count
        self.format.next_obs.pack(rows.cells, next_obs_index(rows, row), 1, self.frames.push(1))
        return self.last_frames.put(0, stream, link[2])
