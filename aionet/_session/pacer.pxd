from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef enum:
    # A task that waits on a timer needs two loop turns, and is promised one run a millisecond.
    TURN_NANOSECONDS = 450_000


cdef inline int64_t now_nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * <int64_t>1_000_000_000 + now.tv_nsec


cdef class Pacer:
    cdef int64_t deadline
