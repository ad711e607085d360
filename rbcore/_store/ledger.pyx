"""Which row is in which slot, and which can be drawn. The ledger never sees a row's data.

Rows take the slots of a ring in turn, so an id follows from a slot and the position of the head.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memset

from rbcore._primitives.slotset cimport contains, size_of

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()

cdef enum:
    BLOCK = 256


@cython.final
cdef class Ledger:
    def __init__(self, int64_t capacity, Selector selector not None, int32_t max_uses, seed):
        self.ring = Ring(capacity, 0, 0)
        self.selector = selector
        self.max_uses = max_uses
        self.own_arrays = {
            "status": allocate((capacity,), np.uint8),
            "uses": allocate((capacity if max_uses else 0,), np.int32),
            "random": np.random.SeedSequence(seed).generate_state(4, np.uint64),
        }
        self.status = <uint8_t*>cnp.PyArray_DATA(self.own_arrays["status"])
        self.uses = <int32_t*>cnp.PyArray_DATA(self.own_arrays["uses"])
        self.random = <uint64_t*>cnp.PyArray_DATA(self.own_arrays["random"])

    cdef void append(self, int64_t count, const double* priorities) noexcept nogil:
        """Enter rows at the head. They must not run past the end of the ring."""
        cdef int64_t index, gone = 0, slot = self.ring.head
        cdef uint8_t* status = self.status + slot
        for index in range(count):
            gone += status[index] == GONE
            status[index] = OPEN
        if self.max_uses:
            memset(self.uses + slot, 0, count * sizeof(int32_t))
        if self.selector.weighted:
            self.admit_weighted(count, priorities)
        else:
            self.selector.admit(slot, count, NULL)
        self.held += gone
        self.next_id += count
        self.ring.filled = max(self.ring.filled, slot + count)
        self.ring.head = 0 if slot + count == self.ring.capacity else slot + count

    cdef void admit_weighted(self, int64_t count, const double* priorities) noexcept nogil:
        cdef double block[BLOCK]
        cdef int64_t index, size, done = 0
        while done < count:
            size = min(count - done, <int64_t>BLOCK)
            for index in range(size):
                if priorities and priorities[done + index] >= 0:
                    block[index] = priorities[done + index]
                else:
                    block[index] = self.top_priority if self.top_priority > 0 else 1
                self.top_priority = max(self.top_priority, block[index])
            self.selector.admit(self.ring.head + done, size, block)
            done += size

    cdef void hide(self, int64_t slot) noexcept nogil:
        if self.status[slot] == OPEN:
            self.status[slot] = HIDDEN
            self.selector.withdraw(slot)

    cdef void remove(self, int64_t slot) noexcept nogil:
        self.hide(slot)
        self.status[slot] = GONE
        self.held -= 1

    cdef Py_ssize_t delete(self, int64_t* ids, Py_ssize_t count) noexcept nogil:
        """Remove the rows that are still held, and return how many. `ids` gets their slots."""
        cdef Py_ssize_t index, removed = 0
        cdef int64_t slot
        for index in range(count):
            slot = self.slot_to_change(ids[index])
            if slot >= 0:
                self.status[slot] = GONE
                ids[removed] = slot
                removed += 1
        self.held -= removed
        self.selector.withdraw_many(ids, removed)
        return removed

    cdef int64_t slot_of(self, int64_t row_id) noexcept nogil:
        """Return the row's slot, or -1 if it is not held."""
        cdef int64_t slot
        if not self.next_id - self.ring.filled <= row_id < self.next_id:
            return -1
        slot = slot_from_head(self, self.next_id - row_id)
        return -1 if self.status[slot] == GONE else slot

    cdef int64_t slot_to_change(self, int64_t row_id) noexcept nogil:
        cdef int64_t slot = self.slot_of(row_id)
        self.stale_updates += slot < 0
        return slot

    cdef void to_ids(self, int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef int64_t head = self.ring.head, capacity = self.ring.capacity
        cdef int64_t start = self.next_id - head
        cdef Py_ssize_t index
        for index in range(count):
            slots[index] += start - capacity * (slots[index] >= head)

    cdef Py_ssize_t prioritize(
        self, int64_t* ids, double* priorities, Py_ssize_t count
    ) noexcept nogil:
        """Set the priorities of the rows that are still held, and return how many those are.

        Overwrites both arrays: `ids` then begins with those rows' slots.
        """
        cdef Py_ssize_t index, kept = 0
        cdef int64_t slot
        for index in range(count):
            slot = self.slot_to_change(ids[index])
            if slot >= 0 and self.status[slot] == OPEN:
                self.top_priority = max(self.top_priority, priorities[index])
                ids[kept] = slot
                priorities[kept] = priorities[index]
                kept += 1
        self.selector.prioritize(ids, priorities, kept)
        return kept

    cdef bint can_draw(self, int64_t count, bint replace) noexcept nogil:
        cdef int64_t rank, draws = 0, size = size_of(self.selector.drawable)
        if size >= count or not replace:
            return size >= count
        if not self.max_uses:
            return size > 0
        for rank in range(size):
            draws += self.max_uses - self.uses[self.selector.drawable.select(rank)]
        return draws >= count

    cdef void draw(
        self, int64_t* slots, double* masses, Py_ssize_t count, bint replace, bint spend
    ) noexcept nogil:
        cdef Py_ssize_t index
        cdef int64_t slot
        cdef bint never_repeats = self.selector.in_order and count <= size_of(self.selector.drawable)
        self.selector.cursor = self.ring.head
        if never_repeats or (replace and not self.max_uses):
            self.selector.draw(&self.ring, self.random, slots, masses, count)
            if spend and self.max_uses:
                self.use(slots, count)
            return
        # Each choice narrows the next, so uses are counted even if they are then taken back.
        for index in range(count):
            self.selector.draw(&self.ring, self.random, slots + index, masses + index, 1)
            slot = slots[index]
            if self.max_uses:
                self.uses[slot] += 1
            if not replace or not is_present(self, slot):
                self.selector.withdraw(slot)
        for index in range(count):
            slot = slots[index]
            if self.max_uses and not spend:
                self.uses[slot] -= 1
            if not is_present(self, slot):
                self.held -= self.status[slot] != GONE
                self.status[slot] = GONE
            elif not contains(self.selector.drawable, slot):
                self.selector.restore(slot, masses[index])

    cdef void use(self, const int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t index
        cdef int64_t slot
        for index in range(count):
            slot = slots[index]
            if slot >= 0 and self.status[slot] != GONE:
                self.uses[slot] += 1
                if self.uses[slot] == self.max_uses:
                    self.remove(slot)

    cdef int clear(self) except -1:
        for array in self.selector.arrays().values():
            array.fill(0)
        memset(self.status, GONE, self.ring.filled)
        self.ring.filled = self.ring.head = self.held = 0
        self.top_priority = 0
        return 0

    cdef dict state(self):
        filled = self.ring.filled
        return {
            "status": self.own_arrays["status"][:filled],
            "uses": self.own_arrays["uses"][:filled],
            "random": self.own_arrays["random"],
            "masses": self.selector.arrays().get("sum_tree", np.empty(0))[:filled],
            "filled": filled,
            "head": self.ring.head,
            "next_id": self.next_id,
            "held": self.held,
            "stale_updates": self.stale_updates,
            "top_priority": self.top_priority,
        }

    cdef int restore(self, state) except -1:
        """Fill an empty ledger from a state, and rebuild the selector from it."""
        cdef const double[::1] masses = state["masses"]
        cdef int64_t slot
        for name, array in self.own_arrays.items():
            array[: len(state[name])] = state[name]
        self.ring.filled = state["filled"]
        self.ring.head = state["head"]
        self.next_id = state["next_id"]
        self.held = state["held"]
        self.stale_updates = state["stale_updates"]
        self.top_priority = state["top_priority"]
        for slot in range(self.ring.filled):
            if self.status[slot] == OPEN and (not self.selector.weighted or masses[slot] > 0):
                self.selector.restore(slot, masses[slot] if self.selector.weighted else 1)
        return 0
