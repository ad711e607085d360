# A blob is a value that lies in the heap, because its size varies or it is compressed. A storage
# sees such a field as a fixed one that holds a `Handle`, and need only say who holds each.
# Callers hold the buffer's lock.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t

from rbcore._primitives.zstd cimport Zstd
from rbcore._rows.packing cimport Packing
from rbcore._rows.schema cimport Piece, Rows, Schema
from rbcore._store.heap cimport Handle, Heap

# One for each field of the schema.
cdef struct Treatment:
    bint is_blob, is_compressed, is_frame
    Py_ssize_t next_obs  # for a part of `obs`, the same part of `next_obs`
    Py_ssize_t obs  # for a part of `next_obs`, the same part of `obs`; or else the field itself
    # What values are compressed against: an earlier one, which is renewed now and then.
    uint32_t reference
    void* dictionary
    int64_t uses_left


@cython.final
cdef class Blobs:
    cdef Schema schema, stored  # the user's, and the storage's
    cdef Treatment* fields
    cdef Py_ssize_t field_count
    cdef Heap heap
    cdef Zstd zstd
    cdef void* compressor
    cdef void* decompressor
    cdef list recyclers
    cdef cnp.ndarray scratch  # room for one whole observation

    # Return rows of the stored schema, of which only this range is valid. Nothing holds their blobs
    # yet. `stow_frames` must follow for steps: `last` is the stream's newest frame, or NULL.
    cdef Rows stow(self, Rows rows, Py_ssize_t start, Py_ssize_t stop)
    cdef int stow_frames(
        self, Rows rows, Rows stowed, Py_ssize_t row, Py_ssize_t earlier, Packing obs,
        const char* last,
    ) except -1 nogil
    # Turn the handles in a fetched batch into columns, and return the bytes of the variable ones.
    # More than `most_bytes` is an `OverflowError`.
    cdef int64_t fill(self, Rows batch, int64_t most_bytes) except -1

    # Count a packed record as one holder more or fewer of its blobs; `release` also empties it.
    cdef void hold(self, Packing packing, const char* record, int change) noexcept nogil
    cdef void release(self, Packing packing, char* record) noexcept nogil
    cdef void blank(self, Packing packing, char* record) noexcept nogil
    # Copy a record's blobs out of blocks that are mostly empty, and return their bytes.
    cdef int64_t gather_strays(self, Packing packing, char* record) except -1
    cdef int clear(self) except -1

    # A record as the user's schema would pack it, and back. Variable values are left out.
    cdef void unpack(self, Packing stored, const char* record, char* plain) noexcept nogil
    cdef int repack(self, Packing stored, const char* plain, char* record) except -1 nogil

    cdef Handle put(self, Py_ssize_t field, Piece value) except * nogil
    cdef int64_t size_of(self, Py_ssize_t field, Handle handle) noexcept nogil
    cdef void get(self, Py_ssize_t field, Handle handle, char* target) noexcept nogil
    cdef int renew(self, Treatment* field, Piece value) except -1
    cdef object fixed_column(self, Py_ssize_t field, cnp.ndarray handles, object seen)
    cdef object variable_column(self, Py_ssize_t field, cnp.ndarray handles)
