"""Which row is in which slot, and which can be drawn. The ledger never sees a row's data.

Rows take the slots of a ring in turn, so an id follows from a slot and the position of the head.
`IdRuns` has the exceptions to that.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from rbcore._primitives.kernels cimport prefetch
from rbcore._primitives.shadow cimport touch
from rbcore._primitives.slotset cimport contains, size_of
from rbcore._store.id_runs cimport Run
from rbcore._store.moment cimport MARKS, USES, Role

import numpy as np

from rbcore._errors import SnapshotError, require, require_integer
from rbcore._primitives.memory import allocate

cnp.import_array()

cdef enum:
    BLOCK = 256

LARGEST_COUNTER = 2**62 + 2**61  # leaves int64 room to count on


@cython.final
cdef class Ledger:
    def __init__(self, int64_t capacity, sampler, int32_t max_uses, seed):
        self.ring = Ring(capacity, 0, 0)
        self.sampler, self.max_uses = sampler, max_uses
        self.selector = self.new_selector()
        self.id_runs = IdRuns()
        self.status_array = allocate((capacity,), np.uint8)
        self.use_array = allocate((capacity if max_uses else 0,), np.int32)
        self.random_array = generator_state(seed)
        self.is_seeded = seed is not None
        self.status = <uint8_t*>cnp.PyArray_DATA(self.status_array)
        self.uses = <int32_t*>cnp.PyArray_DATA(self.use_array)
        self.random = <uint64_t*>cnp.PyArray_DATA(self.random_array)

    cdef void seed(self, cnp.ndarray state, bint is_seeded) noexcept:
        memcpy(self.random, cnp.PyArray_DATA(state), 4 * sizeof(uint64_t))
        self.is_seeded = is_seeded

    cdef Selector new_selector(self):
        cdef Selector selector = <Selector?>self.sampler._selector(self.ring.capacity)
        selector.ring = &self.ring
        return selector

    cdef void append(self, int64_t count, const double* priorities) noexcept nogil:
        cdef int64_t index, gone = 0, slot = self.ring.head
        cdef uint8_t* status = self.status + slot
        touch_slots(self, slot, count)
        for index in range(count):
            gone += status[index] == GONE
            status[index] = OPEN
        if self.max_uses:
            memset(self.uses + slot, 0, count * sizeof(int32_t))
        self.held += gone
        self.next_id += count
        self.ring.filled = max(self.ring.filled, slot + count)
        self.ring.head = 0 if slot + count == self.ring.capacity else slot + count
        if self.selector.masses:
            self.admit_prioritized(slot, count, priorities)
        else:
            self.selector.admit(slot, count, NULL)

    cdef void admit_prioritized(
        self, int64_t slot, int64_t count, const double* priorities
    ) noexcept nogil:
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
            self.selector.admit(slot + done, size, block)
            done += size

    cdef void hide(self, int64_t slot) noexcept nogil:
        if self.status[slot] == OPEN:
            touch_slots(self, slot, 1)
            self.status[slot] = HIDDEN
            self.selector.withdraw(slot)

    cdef void remove(self, int64_t slot) noexcept nogil:
        touch_slots(self, slot, 1)
        self.hide(slot)
        set_gone(self, slot)
        self.held -= 1

    cdef int list_gone(self) except -1:
        self.gone_array = allocate((self.ring.capacity,), np.int32, sparse=True)
        self.gone = <int32_t*>cnp.PyArray_DATA(self.gone_array)
        return 0

    cdef Py_ssize_t delete(self, int64_t* ids, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t index, removed = 0
        cdef int64_t slot, oldest = self.next_id - self.ring.filled
        for index in range(count):  # so that the cache misses overlap
            if oldest <= ids[index] < self.next_id:
                prefetch(self.status + slot_from_head(self, self.next_id - ids[index]))
        for index in range(count):
            slot = self.slot_to_change(ids[index])
            if slot >= 0:
                touch_slots(self, slot, 1)
                set_gone(self, slot)
                ids[removed] = slot
                removed += 1
        self.held -= removed
        self.selector.withdraw_many(ids, removed)
        return removed

    cdef Py_ssize_t set_taken(self, int64_t* ids, Py_ssize_t count, bint taken) noexcept nogil:
        cdef Py_ssize_t index, changed = 0
        cdef int64_t slot
        for index in range(count):
            slot = self.slot_of(ids[index])
            if slot < 0 or self.status[slot] != (OPEN if taken else TAKEN):
                continue
            # No touch: a snapshot does not tell the two apart.
            self.status[slot] = TAKEN if taken else OPEN
            if taken:
                self.selector.withdraw(slot)
            else:
                self.selector.restore(slot, 1)
            ids[changed] = slot
            changed += 1
        return changed

    cdef int64_t slot_of(self, int64_t row_id) noexcept nogil:
        cdef int64_t slot, place = row_id
        if row_id < self.id_runs.regular_from:
            place = self.id_runs.place_of(row_id)
        if not self.next_id - self.ring.filled <= place < self.next_id:
            return -1
        slot = slot_from_head(self, self.next_id - place)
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
        if self.id_runs.regular_from > self.next_id - self.ring.filled:
            for index in range(count):
                if slots[index] < self.id_runs.regular_from:
                    slots[index] = self.id_runs.id_at(slots[index])

    cdef Py_ssize_t prioritize(
        self, int64_t* ids, double* priorities, Py_ssize_t count
    ) noexcept nogil:
        cdef Py_ssize_t index, kept = 0
        cdef int64_t slot
        for index in range(count):
            slot = -1 if ids[index] == -1 else self.slot_to_change(ids[index])
            if slot >= 0 and self.status[slot] != HIDDEN:
                self.top_priority = max(self.top_priority, priorities[index])
                ids[kept] = slot
                priorities[kept] = priorities[index]
                kept += 1
        if self.old_masses is not None:
            for index in range(kept):
                self.old_masses.keep(ids[index], 1)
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
        cdef bint are_enough = count <= size_of(self.selector.drawable)
        self.selector.begin()
        if (self.selector.in_order and are_enough) or (replace and not self.max_uses):
            self.selector.draw(self.random, slots, masses, count)
            if spend and self.max_uses:
                self.use(slots, count)
            return
        # Each choice narrows the next, so uses are counted even if they are then taken back.
        for index in range(count):
            self.selector.draw(self.random, slots + index, masses + index, 1)
            slot = slots[index]
            if self.max_uses:
                touch_slots(self, slot, spend)
                self.uses[slot] += 1
            if not replace or not is_present(self, slot):
                self.selector.withdraw(slot)
        for index in range(count):
            slot = slots[index]
            if self.max_uses and not spend:
                self.uses[slot] -= 1
            if not is_present(self, slot):
                self.held -= self.status[slot] != GONE
                set_gone(self, slot)
            elif not contains(self.selector.drawable, slot):
                self.selector.restore(slot, masses[index])

    cdef void use(self, const int64_t* slots, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t index
        cdef int64_t slot
        for index in range(count):
            slot = slots[index]
            if slot >= 0 and self.status[slot] != GONE:
                touch_slots(self, slot, 1)
                self.uses[slot] += 1
                if self.uses[slot] == self.max_uses:
                    self.remove(slot)

    cdef cnp.ndarray oldest_slots(self, int64_t count):
        cdef int64_t first = slot_from_head(self, self.ring.filled)
        slots = np.arange(first, first + count, dtype=np.int64)
        slots[self.ring.capacity - first :] -= self.ring.capacity
        return slots

    cdef cnp.ndarray prepare_slide(self, cnp.ndarray kept_slots):
        cdef cnp.ndarray ids = kept_slots.copy()
        self.to_ids(<int64_t*>cnp.PyArray_DATA(ids), len(ids))
        self.id_runs.reserve(len(ids))
        return ids

    cdef int slide(self, cnp.ndarray slots, cnp.ndarray kept, cnp.ndarray ids) except -1:
        cdef const int64_t* slot_at = <int64_t*>cnp.PyArray_DATA(slots)
        cdef int64_t position, slot, target, end = len(slots)
        cdef uint8_t status
        self.id_runs.replace_before(self.next_id - self.ring.filled + end, ids)
        for position in range(len(slots) - 1, -1, -1):
            if cnp.PyArray_BYTES(kept)[position]:
                end -= 1
                slot, target = slot_at[position], slot_at[end]
                touch_slots(self, slot, 1)
                touch_slots(self, target, 1)
                status = self.status[slot]
                self.status[slot] = GONE
                self.status[target] = status
                self.uses[target] = self.uses[slot]
                if status == OPEN:
                    self.selector.withdraw(slot)
                    self.selector.restore(target, 1)
        return 0

    cdef int clear(self) except -1:
        touch_slots(self, 0, self.ring.filled)
        memset(self.status, GONE, self.ring.filled)
        self.ring.filled = self.ring.head = self.held = self.gone_count = 0
        self.top_priority = 0
        self.id_runs = IdRuns()
        return self.selector.clear()

    cdef void keep(self, int64_t slot, int64_t count) noexcept nogil:
        self.old_status.keep(slot, count)
        touch(self.old_uses, slot, count)
        touch(self.old_masses, slot, count)

    cdef void thaw(self) noexcept:
        self.old_status = self.old_uses = self.old_masses = None
        self.id_runs.is_shared = False

    cdef int freeze(self, Moment moment, int64_t strays) except -1:
        cdef Role role = USES if self.max_uses else MARKS
        moment.ring = self.ring
        self.old_status = moment.add("status", self.status_array, role, strays)
        if self.max_uses:
            self.old_uses = moment.add("uses", self.use_array, role, strays)
        if self.selector.masses:
            self.old_masses = moment.add("masses", self.selector.mass_array, role, strays)
        moment.values["runs"], self.id_runs.is_shared = self.id_runs.items(), True
        moment.header |= {
            "random": self.random_array.tolist(),
            "next_id": self.next_id,
            "filled": self.ring.filled,
            "head": self.ring.head,
            "stale_updates": self.stale_updates,
            "top_priority": self.top_priority,
        }
        if not self.is_seeded:
            moment.header["unseeded"] = True
        return 0

    cdef object measure(self, header):
        random, top_priority = header["random"], header["top_priority"]
        most = 0 if header["schema"] is None else self.ring.capacity
        filled = require_integer(header, "filled", 0, most)
        full = filled == self.ring.capacity
        require_integer(header, "head", 0 if full else filled, filled - full)
        require_integer(header, "next_id", filled, LARGEST_COUNTER)
        require_integer(header, "stale_updates", 0, LARGEST_COUNTER)
        require(
            [type(word) for word in random] == [int] * 4 and np.array(random, np.uint64).any(),
            "its generator's state is not four integers, or is all zeros",
        )
        require(
            0 <= top_priority <= self.selector.priority_limit, f"its top priority is {top_priority}"
        )
        require(header.get("unseeded", True) is True, "its 'unseeded' is not true")
        row_bytes = 1 + (sizeof(int32_t) if has_uses(header) else 0) + self.selector.saved_row_bytes()
        stored = require_integer(header, "stored", 0, filled)
        runs = require_integer(header, "runs", 2, stored + 1) if "runs" in header else 0
        return stored * row_bytes + runs * sizeof(Run)

    cdef object saved_runs(self, Moment moment, int64_t stored):
        """Return the runs from the oldest held row on, by position: none if one would do."""
        runs, next_id = moment.values["runs"], moment.header["next_id"]
        if len(runs) > 1:
            first = next_id - moment.count_from_oldest_held()
            runs = runs[np.searchsorted(runs[:, 0], first, "right") - 1 :].copy()
            runs[0] += first - runs[0, 0]
            runs[:, 0] -= next_id - stored
        return runs if len(runs) > 1 else runs[:0]

    cdef int save(self, Moment moment, stream, int64_t stored, runs) except -1:
        for status in moment.blocks("status", stored):
            status[status == TAKEN] = OPEN
            stream.write(status)
        for name in "uses", "masses":
            if name in moment:
                moment.write(name, stream, stored)
        stream.write(runs)
        return 0

    cdef int load(self, header, sections) except -1:
        self.ring.filled, self.ring.head = header["filled"], header["head"]
        status, uses = self.status_array[: self.ring.filled], self.use_array[: self.ring.filled]
        sections.read_slots(status)
        require(status.max(initial=0) <= HIDDEN, "a row has an unknown status")
        uses.fill(0)
        if has_uses(header):
            uses = uses if self.max_uses else np.zeros(self.ring.filled, np.int32)
            sections.read_slots(uses)
            least, most = uses.min(initial=0), uses.max(initial=0, where=status != GONE)
            require(least >= 0 and most < has_uses(header), "a use count is out of range")
            if most >= self.max_uses > 0:
                raise SnapshotError(
                    f"some of its rows have been drawn {most} times, and max_uses={self.max_uses} "
                    "would lose them. Raise it, or start without this snapshot."
                )
        self.held = np.count_nonzero(status)
        self.selector.load(sections, status == OPEN)
        return self.load_runs(header, sections)

    cdef int load_runs(self, header, sections) except -1:
        if "runs" not in header:
            return self.id_runs.reset([(0, 0)])
        runs = sections.stream.read(np.int64, header["runs"], 2)
        positions, ids, stored = runs[:, 0], runs[:, 1], header["stored"]
        in_range = runs.min() >= 0 and positions.max() <= stored and ids.max() <= header["next_id"]
        require(in_range, "a run of ids is out of range")
        lags = positions + (header["next_id"] - stored) - ids
        is_rising = np.diff(positions).min() > 0 and np.diff(lags).max() < 0
        require(is_rising and lags.min() == 0, "its ids do not rise to the next one")
        unnamed = self.oldest_slots(self.ring.filled - stored + positions[0])
        require(not self.status_array[unnamed].any(), "a row has no id")
        positions += header["next_id"] - stored
        return self.id_runs.reset(runs)

    cdef int load_counters(self, header) except -1:
        self.random_array[:] = np.array(header["random"], np.uint64)
        self.next_id, self.stale_updates = header["next_id"], header["stale_updates"]
        self.top_priority, self.is_seeded = header["top_priority"], "unseeded" not in header
        return 0


cdef int64_t has_uses(header) except -1:
    """Return the `max_uses` of the buffer that was saved, or 0."""
    return header["settings"]["max_uses"] or 0


def generator_state(seed):
    """Return the generator's four words. None takes them from the system."""
    return np.random.SeedSequence(seed).generate_state(4, np.uint64)
