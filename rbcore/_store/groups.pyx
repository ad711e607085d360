"""An index of the rows that share a value of one field, and of where their windows start.

Each group is a list of slots in the order added. A deleted row stays in its list until it is
overwritten, so that no window closes over the gap; if a queue drops it sooner, the row before it
gets a break bit. All of this follows from the buffer's state alone: an index that is built afresh
gives the same draws as one that was kept up to date. Only a stride differs, in a group that has
lost its first rows: a fresh index counts from the oldest that is left.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from rbcore._primitives.keymap cimport ABSENT
from rbcore._primitives.slotset cimport contains
from rbcore._samplers.base cimport place_of
from rbcore._store.ledger cimport is_present, slot_from_head
from rbcore._store.storage cimport break_bit

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()

cdef enum:
    MOST_LENGTHS = 8


@cython.final
cdef class WindowStarts:
    """The first rows of the windows of one length, in a selector of the buffer's own kind."""

    def __init__(self, int64_t length, int64_t stride, Selector selector):
        self.length, self.stride = length, stride
        self.selector = selector


@cython.final
cdef class GroupIndex:
    """Callers hold the buffer's lock, and report each change after they have made it."""

    def __init__(self, BufferStorage storage, Py_ssize_t field):
        self.storage, self.ledger, self.field = storage, storage.ledger, field
        capacity = self.ledger.ring.capacity
        self.member_array = allocate((capacity, sizeof(Member)), np.uint8)
        self.group_array = allocate((capacity, sizeof(Group)), np.uint8, sparse=True)
        self.members = <Member*>cnp.PyArray_DATA(self.member_array)
        self.groups = <Group*>cnp.PyArray_DATA(self.group_array)
        self.free_group = NONE
        self.numbers = KeyMap()
        self.starts = []
        self.bit, self.filled = break_bit(field), self.ledger.ring.filled
        storage.number_groups()
        with nogil:
            self.link_all()

    cdef int link_all(self) except -1 nogil:
        """Enter every row, oldest first, while there are no starts to keep up."""
        cdef int64_t back
        cdef int32_t slot, number
        cdef Group* group
        for back in range(self.filled, 0, -1):
            slot = <int32_t>slot_from_head(self.ledger, back)
            number = self.group_of(slot)
            group = &self.groups[number]
            self.members[slot] = Member(group.newest, NONE, number)
            (&group.oldest if group.newest == NONE else &self.members[group.newest].newer)[0] = slot
            group.newest = slot
            if group.first == NONE and is_present(self.ledger, slot):
                group.first = slot
        return 0

    cdef bint has_starts(self, int64_t length, int64_t stride) noexcept:
        cdef WindowStarts starts
        for starts in self.starts:
            if starts.length == length and starts.stride == stride:
                return True
        return False

    cdef WindowStarts starts_for(self, int64_t length, int64_t stride):
        """Return the starts of one length. Those used longest ago make room for new ones."""
        cdef WindowStarts starts
        cdef Py_ssize_t index
        for index in range(len(self.starts)):
            starts = self.starts[index]
            if starts.length == length and starts.stride == stride:
                if index:
                    self.starts.insert(0, self.starts.pop(index))
                return starts
        if stride > 1 and self.ordinals == NULL:
            self.count_rows()
        starts = WindowStarts(length, stride, self.ledger.new_selector())
        self.fill(starts)
        self.starts = [starts, *self.starts[: MOST_LENGTHS - 1]]
        return starts

    cdef int count_rows(self) except -1:
        cdef int64_t back, slot, older
        self.ordinal_array = allocate((self.ledger.ring.capacity,), np.int64)
        self.ordinals = <int64_t*>cnp.PyArray_DATA(self.ordinal_array)
        for back in range(self.filled, 0, -1):
            slot = slot_from_head(self.ledger, back)
            older = self.members[slot].older
            self.ordinals[slot] = 0 if older == NONE else self.ordinals[older] + 1
        return 0

    cdef void follow_hiding(self, int64_t slot) noexcept:
        """Take note that the rows after this one may have been hidden, as they needed it."""
        cdef int64_t _
        for _ in range(self.storage.most_hidden):
            slot = self.members[slot].newer
            if slot == NONE:
                break
            self.follow_presence(slot)

    cdef int fill(self, WindowStarts starts) except -1:
        cdef cnp.ndarray run_array = allocate((self.groups_used,), np.int32)
        cdef int32_t* runs = <int32_t*>cnp.PyArray_DATA(run_array)
        cdef int64_t back, slot, group
        with nogil:
            for back in range(1, self.filled + 1):
                slot = slot_from_head(self.ledger, back)
                group = self.members[slot].group
                if ends_windows(self, slot):
                    runs[group] = 0
                runs[group] = runs[group] + 1 if is_present(self.ledger, slot) else 0
                if starts.length == WHOLE:
                    self.mark(starts, slot, self.groups[group].first == slot)
                else:
                    self.mark(starts, slot, runs[group] >= starts.length)
        return 0

    cdef int add(self, int64_t count) except -1:
        """Enter the newest rows, in place of those that they overwrote."""
        cdef int64_t back, slot
        count = min(count, self.ledger.ring.filled)
        for back in range(count, 0, -1):
            slot = slot_from_head(self.ledger, back)
            if slot < self.filled:
                self.follow_hiding(slot)
                self.unlink(<int32_t>slot)
        self.filled = self.ledger.ring.filled
        for back in range(count, 0, -1):
            self.link(<int32_t>slot_from_head(self.ledger, back))
        return 0

    cdef int regroup(self, int64_t slot) except -1:
        """Move a row whose field may have been updated."""
        cdef int32_t older = self.members[slot].older
        if self.storage.key_of(slot, self.field) != self.groups[self.members[slot].group].key:
            self.unlink(<int32_t>slot)
            if older != NONE:
                self.review_windows(older)
            self.link(<int32_t>slot)
        return 0

    cdef void follow_presence(self, int64_t slot) noexcept:
        """Take note that a row has come or gone. Saying so twice does no harm."""
        cdef Group* group = &self.groups[self.members[slot].group]
        if not is_present(self.ledger, slot):
            if group.first == slot:
                self.set_first(group, self.present_from(<int32_t>slot))
        elif group.first == NONE or (
            place_of(&self.ledger.ring, slot) < place_of(&self.ledger.ring, group.first)
        ):
            self.set_first(group, <int32_t>slot)
        self.review_windows(slot)

    cdef void follow_removals(self, const int64_t* slots, Py_ssize_t count) noexcept:
        """Take note of up to BLOCK rows that have gone, each step for all of them at once."""
        cdef int64_t cursors[BLOCK]
        cdef Py_ssize_t index, size, going
        cdef int64_t back, older
        cdef Group* group
        cdef WindowStarts starts
        for index in range(count):
            group = &self.groups[self.members[slots[index]].group]
            if group.first == slots[index]:
                self.set_first(group, self.present_from(group.first))
        for starts in self.starts:
            memcpy(cursors, slots, count * sizeof(int64_t))
            size = count
            for back in range(0 if starts.length == WHOLE else starts.length):
                starts.selector.withdraw_many(cursors, size)
                going = 0
                for index in range(size):
                    older = self.members[cursors[index]].older
                    if leads_on(self, older):
                        cursors[going] = older
                        going += 1
                size = going
                if not size:
                    break

    cdef void follow_priorities(
        self, const int64_t* slots, const double* priorities, Py_ssize_t count
    ) noexcept:
        """Starts take their priorities a block at a time, so that cache misses overlap."""
        cdef int64_t block_slots[BLOCK]
        cdef double block_priorities[BLOCK]
        cdef Py_ssize_t index, size
        cdef WindowStarts starts
        for starts in self.starts:
            size = 0
            for index in range(count):
                if contains(starts.selector.drawable, slots[index]):
                    block_slots[size], block_priorities[size] = slots[index], priorities[index]
                    size += 1
                else:
                    self.mark(starts, slots[index], self.is_start(starts, slots[index]))
                if size == BLOCK or index == count - 1:
                    starts.selector.prioritize(block_slots, block_priorities, size)
                    size = 0

    cdef bint is_start(self, WindowStarts starts, int64_t slot) noexcept:
        if starts.length == WHOLE:
            return self.groups[self.members[slot].group].first == slot
        return self.run_from(slot, starts.length) == starts.length

    cdef int32_t group_of(self, int64_t slot) except -1 nogil:
        """Return the number of the group in which a row belongs, which may be a new one."""
        cdef int64_t owner = self.storage.owner_of(slot)
        cdef int64_t key = self.storage.key_of(slot, self.field)
        cdef int64_t number = self.numbers.get(owner, key)
        if number != ABSENT:
            return <int32_t>number
        number = self.free_group
        if number == NONE:
            number = self.groups_used
            self.groups_used += 1
        else:
            self.free_group = self.groups[number].key
        self.groups[number] = Group(owner, key, NONE, NONE, NONE)
        self.numbers.put(owner, key, number)
        return <int32_t>number

    cdef int link(self, int32_t slot) except -1:
        cdef int32_t number = self.group_of(slot)
        cdef Group* group = &self.groups[number]
        cdef int32_t older = group.newest, newer = NONE
        cdef int64_t place = place_of(&self.ledger.ring, slot)
        # Only a row whose field was updated belongs anywhere but at the end.
        if older != NONE and place < place_of(&self.ledger.ring, group.oldest):
            older, newer = NONE, group.oldest
        while older != NONE and place < place_of(&self.ledger.ring, older):
            older, newer = self.members[older].older, older
        self.members[slot] = Member(older, newer, number)
        if self.ordinals:
            self.ordinals[slot] = 0 if older == NONE else self.ordinals[older] + 1
        (&group.oldest if older == NONE else &self.members[older].newer)[0] = slot
        (&group.newest if newer == NONE else &self.members[newer].older)[0] = slot
        self.follow_presence(slot)
        return 0

    cdef void unlink(self, int32_t slot) noexcept:
        cdef Member member = self.members[slot]
        cdef Group* group = &self.groups[member.group]
        cdef int32_t older = member.older, newer = member.newer
        cdef WindowStarts starts
        if group.first == slot:
            self.set_first(group, self.present_from(newer))
        for starts in self.starts:
            self.mark(starts, slot, False)
        (&group.oldest if older == NONE else &self.members[older].newer)[0] = newer
        (&group.newest if newer == NONE else &self.members[newer].older)[0] = older
        if group.oldest == NONE:
            self.numbers.remove(group.owner, group.key)
            group.key = self.free_group
            self.free_group = member.group

    cdef void set_first(self, Group* group, int32_t slot) noexcept:
        cdef WindowStarts starts
        for starts in self.starts:
            if starts.length == WHOLE:
                if group.first != NONE:
                    self.mark(starts, group.first, False)
                if slot != NONE:
                    self.mark(starts, slot, True)
        group.first = slot

    cdef int32_t present_from(self, int32_t slot) noexcept:
        """Return this slot or, if its row has gone, the next in its group that is present."""
        while slot != NONE and not is_present(self.ledger, slot):
            slot = self.members[slot].newer
        return slot

    cdef int64_t run_from(self, int64_t slot, int64_t most) noexcept:
        cdef int64_t run = 0
        while run < most and slot != NONE and is_present(self.ledger, slot):
            slot = NONE if ends_windows(self, slot) else self.members[slot].newer
            run += 1
        return run

    cdef void review_windows(self, int64_t slot) noexcept:
        cdef WindowStarts starts
        for starts in self.starts:
            if starts.length != WHOLE:
                self.review(starts, slot)

    cdef void review(self, WindowStarts starts, int64_t slot) noexcept:
        """Decide again on each start whose window would reach this slot."""
        cdef int64_t back, run, length = starts.length
        if length == WHOLE:
            self.mark(starts, slot, self.groups[self.members[slot].group].first == slot)
            return
        run = self.run_from(slot, length)
        for back in range(length):
            self.mark(starts, slot, run + back >= length)
            slot = self.members[slot].older
            if not leads_on(self, slot):
                break

    cdef void mark(self, WindowStarts starts, int64_t slot, bint is_start) noexcept nogil:
        if starts.stride > 1 and self.ordinals[slot] % starts.stride:
            is_start = False
        if is_start and contains(self.ledger.selector.drawable, slot):
            if not contains(starts.selector.drawable, slot):
                starts.selector.restore(
                    slot, self.ledger.selector.masses[slot] if starts.selector.masses else 1
                )
        elif contains(starts.selector.drawable, slot):
            starts.selector.withdraw(slot)


cdef inline bint leads_on(GroupIndex index, int64_t slot) noexcept nogil:
    """Whether a window can pass from this slot to the next of its group."""
    return slot != NONE and is_present(index.ledger, slot) and not ends_windows(index, slot)
