cimport numpy as cnp
from libc.stdint cimport int64_t

from rbcore._primitives.shadow cimport Shadow
from rbcore._samplers.base cimport Ring

# What changes an array.
cdef enum Role:
    DATA  # only changes of whole rows
    MARKS  # deletions and priorities too
    USES  # draws too, which never wait, so room is set aside for all of it

cdef enum Change:
    INSERT  # rows in a row, at the head
    REWRITE  # scattered rows, with their data
    MARK  # the status or priority of scattered rows
    CLEAR


cdef class Moment:
    cdef Ring ring
    cdef readonly dict header  # the entries that are known at once
    cdef dict values  # whatever else a part needs in order to save itself
    cdef dict shadows
    cdef list costs
    cdef int64_t stored_bytes
    cdef int64_t kept_bytes  # of blobs that only this moment still needs
    cdef bint is_on_disk  # then the rows may be far larger than memory
    cdef object locked  # calls a function under the buffer's lock, unless the moment has ended
    cdef unsigned long thread  # the one that is to write it, and so must never wait for it
    cdef bint is_being_written

    # Parts call these as they freeze, and must `touch` what they return before each write. `add`
    # is for an array with an entry for each slot. Apart from its own entry, a row that is inserted
    # or rewritten may touch `strays` others anywhere.
    cdef Shadow add(self, str name, cnp.ndarray array, Role role, int64_t strays)
    cdef Shadow adopt(self, str name, Shadow shadow, Role role, int64_t strays)

    # Whether the copies that a change of so many rows could cause stay within the budget.
    cdef bint allows(self, Change change, int64_t rows) except -1
    cdef int64_t most_inserts(self) except -1
    # Free the copies, once the buffer has let go of them. It needs no lock.
    cdef int end(self) except -1
