"""Frees the slots of a queue's rows that left out of turn, by sliding older rows over them."""

from rbcore._store.ledger cimport GONE, Ledger

import numpy as np

cdef enum:
    FIRST_WINDOW = 256


cdef int64_t find_gap_end(BufferStorage storage, int64_t wanted) except -1:
    cdef Ledger ledger = storage.ledger
    cdef int64_t end, size, filled = ledger.ring.filled, gone = filled - ledger.held
    if filled < ledger.ring.capacity or not gone or not ledger.held or wanted < 1:
        return 0
    wanted = min(wanted, gone)
    size = max(FIRST_WINDOW, 2 * wanted)
    while True:
        size = min(size, filled)
        slots = ledger.oldest_slots(size)
        kept = storage.needed(slots)
        free = np.flatnonzero(~kept)[:wanted]
        end = free[len(free) - 1] + 1 if len(free) else 0
        is_last = np.count_nonzero(ledger.status_array[slots] == GONE) == gone
        if end and kept[end:].any():
            end += kept[end:].argmax()
        elif end:
            end = size
        if is_last or (len(free) == wanted and end < size):
            return end if kept[:end].any() else 0
        size *= 2


cdef int close_gaps(BufferStorage storage, Indexes indexes, int64_t length) except -1:
    slots = storage.ledger.oldest_slots(length)
    kept = storage.needed(slots)
    if kept.all() or not kept.any():
        return 0
    # Whatever can run out of memory comes before the first change.
    ids = storage.ledger.prepare_slide(slots[kept])
    plan = storage.prepare_slide(slots, kept)
    storage.emptied = 0
    if indexes is not None:
        indexes.drop_strides()
        indexes.unlink_oldest(length)
    storage.slide(slots, kept, plan)
    storage.ledger.slide(slots, kept, ids)
    if indexes is not None:
        indexes.link_oldest(length)
    return 0
