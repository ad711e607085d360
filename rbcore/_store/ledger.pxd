cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from rbcore._primitives.shadow cimport Shadow
from rbcore._samplers.base cimport Ring, Selector
from rbcore._store.id_runs cimport IdRuns
from rbcore._store.moment cimport Moment

cdef enum:
    GONE = 0
    OPEN = 1
    HIDDEN = 2  # held, but it cannot be put together any more
    TAKEN = 3  # held in a queue, but not to be drawn until it is released


# Callers hold the buffer's lock.
cdef class Ledger:
    cdef Ring ring
    cdef object sampler
    cdef Selector selector
    cdef IdRuns id_runs
    cdef int64_t next_id, held, stale_updates
    cdef int32_t max_uses  # 0 for no limit
    cdef double top_priority  # 0 until a row has had a positive one
    cdef cnp.ndarray status_array, use_array, random_array
    cdef uint8_t* status  # of each slot
    cdef int32_t* uses  # of each slot, but only with `max_uses`
    cdef uint64_t* random  # the generator's four words
    cdef bint is_seeded
    # The slots whose rows have gone since the storage last looked. NULL unless it has asked.
    cdef cnp.ndarray gone_array
    cdef int32_t* gone
    cdef int64_t gone_count
    cdef Shadow old_status, old_uses, old_masses  # None unless a snapshot is being written

    # Take a state from `generator_state`.
    cdef void seed(self, cnp.ndarray state, bint is_seeded) noexcept

    # Return an empty selector of the buffer's kind, over its ring.
    cdef Selector new_selector(self)

    # Enter rows at the head. They must not run past the end of the ring.
    cdef void append(self, int64_t count, const double* priorities) noexcept nogil
    cdef void admit_prioritized(
        self, int64_t slot, int64_t count, const double* priorities
    ) noexcept nogil
    cdef void hide(self, int64_t slot) noexcept nogil
    cdef void remove(self, int64_t slot) noexcept nogil
    cdef int list_gone(self) except -1

    # These three pass over rows that they cannot change, and return how many others there were.
    # They overwrite their arrays, so that `ids` then begins with those rows' slots.
    cdef Py_ssize_t delete(self, int64_t* ids, Py_ssize_t count) noexcept nogil
    cdef Py_ssize_t set_taken(self, int64_t* ids, Py_ssize_t count, bint taken) noexcept nogil
    cdef Py_ssize_t prioritize(
        self, int64_t* ids, double* priorities, Py_ssize_t count
    ) noexcept nogil

    # Return a row's slot, or -1 if it is not held, which `slot_to_change` counts as stale.
    cdef int64_t slot_of(self, int64_t row_id) noexcept nogil
    cdef int64_t slot_to_change(self, int64_t row_id) noexcept nogil
    cdef void to_ids(self, int64_t* slots, Py_ssize_t count) noexcept nogil

    # `draw` chooses a batch that `can_draw` allows, and with `spend` does what `use` does.
    cdef bint can_draw(self, int64_t count, bint replace) noexcept nogil
    cdef void draw(
        self, int64_t* slots, double* masses, Py_ssize_t count, bint replace, bint spend
    ) noexcept nogil
    # Under `max_uses`, count a use of each held row. One that is used up keeps its data for now.
    cdef void use(self, const int64_t* slots, Py_ssize_t count) noexcept nogil

    # For queues. `slide` moves those of the oldest `slots` that are `kept` to the newest of them.
    # It cannot fail, and takes the ids that `prepare_slide` returned for the kept slots.
    cdef cnp.ndarray oldest_slots(self, int64_t count)
    cdef cnp.ndarray prepare_slide(self, cnp.ndarray kept_slots)
    cdef int slide(self, cnp.ndarray slots, cnp.ndarray kept, cnp.ndarray ids) except -1

    cdef int clear(self) except -1

    # Its part of a snapshot and the selector's, with calls like those in storage.pxd.
    # `load_counters` comes once every part has loaded, so that a refusal moves no id.
    # `strays` is how many older rows an insert may hide. `saved_runs` gives what `save` takes.
    cdef int freeze(self, Moment moment, int64_t strays) except -1
    cdef void thaw(self) noexcept
    cdef void keep(self, int64_t slot, int64_t count) noexcept nogil
    cdef object saved_runs(self, Moment moment, int64_t stored)
    cdef object measure(self, header)
    cdef int save(self, Moment moment, stream, int64_t stored, runs) except -1
    cdef int load(self, header, sections) except -1
    cdef int load_counters(self, header) except -1
    cdef int load_runs(self, header, sections) except -1


cdef inline void touch_slots(Ledger ledger, int64_t slot, int64_t count) noexcept nogil:
    """Call this before a lasting change to these slots' status, uses or masses."""
    if ledger.old_status is not None:
        ledger.keep(slot, count)


cdef inline bint is_present(Ledger ledger, int64_t slot) noexcept nogil:
    """Whether a row is held, and a draw that is under way has not used it up."""
    return ledger.status[slot] == OPEN and (
        not ledger.max_uses or ledger.uses[slot] < ledger.max_uses
    )


cdef inline int64_t slot_from_head(Ledger ledger, int64_t back) noexcept nogil:
    return ledger.ring.head - back + (ledger.ring.capacity if back > ledger.ring.head else 0)


cdef inline void set_gone(Ledger ledger, int64_t slot) noexcept nogil:
    if ledger.gone != NULL and ledger.status[slot] != GONE:
        ledger.gone[ledger.gone_count] = <int32_t>slot
        ledger.gone_count += 1
    ledger.status[slot] = GONE
