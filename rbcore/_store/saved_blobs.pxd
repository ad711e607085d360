# A snapshot has every row as its schema packs it, however the buffer stores it. The bytes of
# variable fields follow in a section of their own. `parts` are the packings of one stored record.
cimport numpy as cnp
from libc.stdint cimport int64_t

from rbcore._store.blobs cimport Blobs
from rbcore._store.moment cimport Moment


cdef int write_records(Blobs blobs, tuple parts, Moment moment, blocks, stream) except -1
cdef int64_t count_values(Blobs blobs, tuple parts, Moment moment, int64_t stored) except -1
cdef int write_values(Blobs blobs, tuple parts, Moment moment, int64_t stored, stream) except -1
cdef int read_records(Blobs blobs, tuple parts, cnp.ndarray records, places, stream) except -1
cdef int read_values(Blobs blobs, tuple parts, cnp.ndarray records, sections, total) except -1
