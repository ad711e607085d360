# Callers hold the buffer's lock. `Core.gap_end` and `Core.close_up` explain these.
from libc.stdint cimport int64_t

from rbcore._store.indexes cimport Indexes
from rbcore._store.storage cimport BufferStorage


cdef int64_t find_gap_end(BufferStorage storage, int64_t wanted) except -1
cdef int close_gaps(BufferStorage storage, Indexes indexes, int64_t length) except -1
