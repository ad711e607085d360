"""Steps, linked into episodes, with each frame stored once.

A slot holds its step's `obs`. Its `next_obs` is the `obs` of the step that it links to. Only the
newest step of an episode has none to link to, and keeps its `next_obs` in a *tail*, which passes
on to the next step as the episode grows. Returns and stacks follow the links when they are drawn.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from rbcore._primitives.kernels cimport mix, prefetch
from rbcore._primitives.keymap cimport ABSENT, Entry, KeyMap
from rbcore._primitives.shadow cimport Shadow, touch
from rbcore._rows.packing cimport Outputs, Packing, RowFormat
from rbcore._rows.schema cimport Cell, Rows, Schema, next_obs_index, obs_index
from rbcore._store.ledger cimport GONE, slot_from_head
from rbcore._store.moment cimport DATA, Moment
from rbcore._store.saved_blobs cimport read_records, write_records
from rbcore._store.storage cimport BufferStorage

import base64
import zlib

import numpy as np

from rbcore._errors import invalid, require, require_integer
from rbcore._primitives.memory import allocate

cnp.import_array()

BROKEN_EPISODES = (
    "most steps added to a TransitionBuffer do not follow on: their obs is not their stream's "
    "previous next_obs. Each such step starts an episode, which cuts n-step returns and frame "
    "stacks short. Give each environment its own stream=, and copy an observation before the "
    "environment overwrites it."
)

cdef enum:
    FIRST = -1  # no step came before
    LOST = -2  # the step before has been overwritten
    BLOCK = 256
    BLOCK_BYTES = 32768
    LARGE_FRAME = 1024
    MOST_BREAKS = 100
    LEAST_GENERATION = 4096

cdef struct Link:
    int32_t next  # a slot, or the complement of a tail's index
    int32_t previous  # a slot, FIRST or LOST; kept true only for stacks
    float reward
    int32_t terminated

cdef packed struct SavedLink:  # a link in a snapshot
    uint32_t ahead  # how far on the next step lies, or 0
    float reward
    uint8_t terminated
    uint8_t orphan  # the step before is LOST

cdef struct Tail:  # its frame follows
    int64_t owner  # in a free tail, the next free one
    int64_t stream


@cython.final
cdef class StepStorage(BufferStorage):
    cdef Py_ssize_t n_step, stack, width, tail_width, block
    cdef double gamma
    cdef cnp.ndarray link_array, tail_array
    # Each slot's episode, by number. NULL until windows are drawn.
    cdef cnp.ndarray episode_array
    cdef int64_t* episodes
    cdef int64_t episode_count
    cdef cnp.ndarray plain_frame  # room for a frame that is stored compressed
    cdef char* rows
    cdef Link* links
    cdef char* tails
    cdef int64_t tails_used, tails_held, free_tail
    cdef Shadow old_rows, old_links, old_tails
    # Each open stream is in one of these. `streams` has its newest slot. Once that is overwritten,
    # `fresh` has its last frame's negative digest, which in time is `aged`, and then forgotten.
    cdef KeyMap streams, fresh, aged
    # Rises with each step that breaks off an open episode, and falls with each that goes on.
    cdef int64_t breaks
    cdef bint reports_breaks

    def __init__(self, n_step, gamma, stack):
        self.kind = "steps"
        self.settings = {"n_step": n_step, "gamma": gamma, "frame_stack": stack}
        self.n_step, self.gamma, self.stack = n_step, gamma, stack
        self.most_hidden = stack - 1
        self.reports_breaks = n_step > 1 or stack > 1
        self.clear()

    cdef int check_queue(self) except -1:
        if self.stack > 1:
            raise ValueError(
                "a Queue reuses the room of drawn rows, whose frames later stacks would need. "
                "Pass frame_stack=1, and stack the frames before adding them."
            )
        return 0

    cdef int open(self, Schema schema) except -1:
        cdef Py_ssize_t stack = self.stack
        frames = {"obs": stack, "next_obs": stack, "terminated": None, "truncated": None}
        BufferStorage.open(self, schema)
        self.outputs = Outputs(schema, [frames.get(field.path[0], 1) for field in schema.fields])
        self.width = self.format.obs.width + self.format.extras.width
        self.tail_width = sizeof(Tail) + (self.format.obs.width + 7) // 8 * 8
        # Few enough rows that frames which `obs` and `next_obs` share are still in the cache.
        self.block = max(1, min(BLOCK, BLOCK_BYTES // (1 + stack * self.format.obs.width)))
        capacity = self.ledger.ring.capacity
        self.row_array = self.space.allocate((capacity, self.width))
        self.parts = (self.format.obs, self.format.extras)
        self.link_array = allocate((capacity, sizeof(Link)), np.uint8)
        self.tail_array = self.space.allocate((capacity, self.tail_width), sparse=True)
        if self.blobs is not None:
            self.plain_frame = np.empty(RowFormat(self.blobs.schema).obs.width, np.uint8)
        self.rows = cnp.PyArray_BYTES(self.row_array)
        self.links = <Link*>cnp.PyArray_DATA(self.link_array)
        self.tails = cnp.PyArray_BYTES(self.tail_array)
        self.stored_row_bytes = schema.row_bytes - self.format.obs.width
        self.batch_row_bytes = schema.row_bytes + 2 * (stack - 1) * self.format.obs.width + 4
        for name in "done", "dones":
            if self.n_step > 1 and name in schema.export():
                self.warning = (
                    f"field {name!r} describes only the first of n_step={self.n_step} steps, so a "
                    "target that uses it passes an episode's end. The target is reward + discount "
                    "* value(next_obs). Drop the field, or give it another name."
                )
        return 0

    cdef inline char* row(self, int64_t slot) noexcept nogil:
        return self.rows + slot * self.width

    cdef inline Tail* tail(self, int64_t index) noexcept nogil:
        return <Tail*>(self.tails + index * self.tail_width)

    cdef inline char* next_frame(self, int64_t slot) noexcept nogil:
        cdef int32_t following = self.links[slot].next
        return self.row(following) if following >= 0 else <char*>(self.tail(~following) + 1)

    cdef inline char* tail_to_write(self, int64_t slot) noexcept nogil:
        touch(self.old_tails, ~self.links[slot].next, 1)
        return self.next_frame(slot)

    cdef inline void touch(self, int64_t slot) noexcept nogil:
        if self.old_rows is not None:
            self.old_rows.keep(slot, 1)
            self.old_links.keep(slot, 1)

    cdef int store(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1 nogil:
        cdef Py_ssize_t row
        cdef int64_t slot
        for row in range(start, stop):
            slot = self.ledger.ring.head
            if slot < self.ledger.ring.filled:
                self.evict(slot)
            self.touch(slot)
            if self.blobs is not None and slot < self.ledger.ring.filled:
                self.hold(slot, -1)
                self.emptied -= self.emptied > 0
            self.write(slot, rows, row)
            self.hold(slot, 1)
            self.ledger.append(1, rows.priorities + row if rows.priorities else NULL)
            self.link(slot, rows, row, owner)
        if self.breaks >= MOST_BREAKS and self.reports_breaks:
            self.reports_breaks = False
            with gil:
                self.warning = BROKEN_EPISODES
        return 0

    cdef inline void hold(self, int64_t slot, int change) noexcept nogil:
        if self.blobs is not None:
            self.blobs.hold(self.format.obs, self.row(slot), change)
            self.blobs.hold(self.format.extras, self.row(slot) + self.format.obs.width, change)

    cdef inline void hold_tail(self, int64_t slot, int change) noexcept nogil:
        if self.blobs is not None:
            self.blobs.hold(self.format.obs, self.next_frame(slot), change)

    cdef inline void blank(self, int64_t slot) noexcept nogil:
        if self.blobs is not None:
            self.blobs.blank(self.format.obs, self.row(slot))
            self.blobs.blank(self.format.extras, self.row(slot) + self.format.obs.width)

    cdef Rows stow(self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop):
        cdef Rows stowed = self.blobs.stow(rows, start, stop)
        cdef KeyMap newest = None if stop - start == 1 else KeyMap()  # each stream's row
        if rows.cells[self.format.terminated].data == NULL:  # an update, which has no frames
            return stowed
        if newest is None:
            self.stow_frames(rows, stowed, owner, start, stop, newest)
        else:
            with nogil:
                self.stow_frames(rows, stowed, owner, start, stop, newest)
        return stowed

    cdef int stow_frames(
        self, Rows rows, Rows stowed, int64_t owner, Py_ssize_t start, Py_ssize_t stop, KeyMap newest
    ) except -1 nogil:
        cdef int64_t row, stream, last, earlier = -1
        for row in range(start, stop):
            stream = rows.streams[row * rows.stream_step]
            if newest is not None:
                earlier = newest.get(0, stream)
                newest.put(0, stream, row)
            last = self.streams.get(owner, stream)
            self.blobs.stow_frames(
                rows, stowed, row, earlier, self.format.obs,
                self.next_frame(last) if last >= 0 else NULL,
            )
        return 0

    cdef void reclaim(self, int64_t slot) noexcept nogil:
        self.touch(slot)
        self.blobs.release(self.format.extras, self.row(slot) + self.format.obs.width)

    cdef int empty(self, int64_t slot) except -1:
        """Every slot must lead somewhere. As one episode, the emptied ones need only one tail."""
        cdef int64_t before = (slot or self.ledger.ring.capacity) - 1
        self.touch(slot)
        self.evict(slot)
        self.hold(slot, -1)
        self.blank(slot)
        if self.emptied:
            self.touch(before)
            self.links[slot] = Link(self.links[before].next, FIRST, 0, False)
            self.links[before].next = <int32_t>slot
        else:
            self.links[slot] = Link(~self.new_tail(0, 0), FIRST, 0, False)
            memset(self.tail_to_write(slot), 0, self.format.obs.width)
        return 0

    cdef inline void write(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        self.format.obs.pack(rows.cells, obs_index(rows, row), 1, self.row(slot))
        self.format.extras.pack(rows.cells, row, 1, self.row(slot) + self.format.obs.width)
        memcpy(&self.links[slot].reward, value(rows, self.format.reward, row), sizeof(float))
        self.links[slot].terminated = value(rows, self.format.terminated, row)[0] != 0

    cdef inline int link(
        self, int64_t slot, Rows rows, Py_ssize_t row, int64_t owner
    ) except -1 nogil:
        """Join a step to its stream's episode, or begin a new one."""
        cdef int64_t stream = rows.streams[row * rows.stream_step]
        cdef int64_t last = self.streams.get(owner, stream)
        cdef Link* link = &self.links[slot]
        cdef Py_ssize_t obs = obs_index(rows, row)
        if last >= 0 and self.format.obs.matches(rows.cells, obs, self.next_frame(last)):
            self.hold_tail(last, -1)
            if self.episodes:
                self.episodes[slot] = self.episodes[last]
            link.previous = <int32_t>last
            link.next = self.links[last].next
            touch(self.old_links, last, 1)
            self.links[last].next = <int32_t>slot
            self.breaks -= self.breaks > 0
        else:
            self.breaks += last >= 0
            if self.episodes:
                self.episodes[slot] = self.episode_count
                self.episode_count += 1
            link.previous = LOST if last < 0 and self.resumes(slot, owner, stream) else FIRST
            link.next = ~self.new_tail(owner, stream)
        cdef char* frame = self.tail_to_write(slot)
        self.format.next_obs.pack(rows.cells, next_obs_index(rows, row), 1, frame)
        self.hold_tail(slot, 1)
        if not self.has_whole_stack(slot):
            self.ledger.hide(slot)
        if link.terminated or value(rows, self.format.truncated, row)[0]:
            self.streams.remove(owner, stream)
            return 0
        return self.streams.put(owner, stream, slot)

    cdef bint resumes(self, int64_t slot, int64_t owner, int64_t stream) noexcept nogil:
        """Take out any digest of a stream, and say whether this step goes on from it."""
        if not self.fresh.count and not self.aged.count:
            return False
        cdef int64_t digest = max(self.fresh.get(owner, stream), self.aged.get(owner, stream))
        if digest == ABSENT:
            return False
        self.fresh.remove(owner, stream)
        self.aged.remove(owner, stream)
        return digest == self.digest(self.row(slot))

    cdef int remember(self, int64_t owner, int64_t stream, int64_t digest) except -1 nogil:
        self.fresh.put(owner, stream, digest)
        if self.fresh.count >= max(self.ledger.ring.capacity, <int64_t>LEAST_GENERATION):
            with gil:
                self.aged, self.fresh = self.fresh, KeyMap()
        return 0

    cdef int32_t new_tail(self, int64_t owner, int64_t stream) noexcept nogil:
        cdef int64_t index = self.free_tail
        if index < 0:
            index = self.tails_used
            self.tails_used += 1
        else:
            self.free_tail = self.tail(index).owner
        self.tails_held += 1
        touch(self.old_tails, index, 1)
        self.tail(index)[0] = Tail(owner, stream)
        return <int32_t>index

    cdef bint has_whole_stack(self, int64_t slot) noexcept nogil:
        cdef Py_ssize_t _
        for _ in range(self.stack - 1):
            slot = self.links[slot].previous
            if slot < 0:
                break
        return slot != LOST

    cdef int evict(self, int64_t slot) except -1 nogil:
        cdef int32_t following = self.links[slot].next
        cdef Py_ssize_t _
        if following < 0:
            return self.drop_tail(slot)
        if self.stack > 1:
            touch(self.old_links, following, 1)
            self.links[following].previous = LOST
        for _ in range(self.stack - 1):
            self.ledger.hide(following)
            following = self.links[following].next
            if following < 0:
                break
        return 0

    cdef int drop_tail(self, int64_t slot) except -1 nogil:
        cdef int64_t index = ~self.links[slot].next
        cdef Tail* tail = self.tail(index)
        if self.streams.get(tail.owner, tail.stream) == slot:
            if self.stack > 1:
                # If the stream goes on, its next stacks must not pass for an episode's start.
                self.remember(tail.owner, tail.stream, self.digest(self.next_frame(slot)))
            self.streams.remove(tail.owner, tail.stream)
        self.hold_tail(slot, -1)
        touch(self.old_tails, index, 1)
        tail.owner = self.free_tail
        self.free_tail = index
        self.tails_held -= 1
        return 0

    cdef int64_t digest(self, const char* frame) noexcept nogil:
        cdef uint64_t word, result = 1
        cdef Py_ssize_t done, size = self.format.obs.width
        if self.blobs is not None:
            self.blobs.unpack(self.format.obs, frame, cnp.PyArray_BYTES(self.plain_frame))
            frame, size = cnp.PyArray_BYTES(self.plain_frame), cnp.PyArray_DIM(self.plain_frame, 0)
        for done in range(0, size, 8):
            word = 0
            memcpy(&word, frame + done, min(8, size - done))
            result = mix(result + word) + 1
        return ~<int64_t>(result >> 2)

    cdef Rows allocate(self, Py_ssize_t count, Py_ssize_t length):
        cdef Rows batch = self.outputs.allocate(count, 0)
        cdef cnp.npy_intp size = count
        cdef cnp.ndarray discount = cnp.PyArray_EMPTY(1, &size, cnp.NPY_FLOAT, 0)
        batch.arrays.append(discount)
        # A batch has no flags, and the discount takes their place.
        batch.cells[self.format.terminated].data = cnp.PyArray_BYTES(discount)
        return batch

    cdef dict arrange(self, Rows batch):
        cdef dict columns = BufferStorage.arrange(self, batch)
        columns["discount"] = batch.arrays[len(batch.arrays) - 1]
        return columns

    cdef int fetch(self, const int64_t* slots, Rows batch) except -1 nogil:
        cdef Py_ssize_t count, done = 0
        while done < batch.count:
            count = min(batch.count - done, self.block)
            self.fetch_block(slots + done, count, batch.cells, done)
            done += count
        return 0

    cdef void fetch_block(
        self, const int64_t* slots, Py_ssize_t count, Cell* cells, Py_ssize_t first
    ) noexcept nogil:
        cdef const char* sources[BLOCK]
        cdef int64_t cursors[BLOCK]
        cdef Py_ssize_t index, newest = self.stack - 1
        for index in range(count):
            cursors[index] = slots[index]
            sources[index] = self.row(slots[index]) + self.format.obs.width
            prefetch(&self.links[slots[index]])
        self.fetch_frames(self.format.obs, cursors, count, cells, first, self.stack)
        self.format.extras.gather(sources, count, cells, first, 1)
        memcpy(cursors, slots, count * sizeof(int64_t))
        cdef float[BLOCK] unused
        cdef bint is_vector = self.format.has_vector_reward
        for index in range(count if is_vector else 0):
            self.sum_vectors(slots[index], &cells[self.format.reward], first + index)
        self.sum_rewards(
            cursors,
            count,
            &unused[0] if is_vector else <float*>cells[self.format.reward].data + first,
            <float*>cells[self.format.terminated].data + first,
        )
        for index in range(count):
            sources[index] = self.next_frame(cursors[index])
        self.fetch_frames(self.format.next_obs, cursors, count, cells, first, newest)
        self.format.next_obs.gather(sources, count, cells, first * self.stack + newest, self.stack)

    cdef void fetch_frames(
        self,
        Packing packing,
        int64_t* cursors,
        Py_ssize_t count,
        Cell* cells,
        Py_ssize_t first,
        Py_ssize_t depth,
    ) noexcept nogil:
        """Fill the first `depth` frames of each stack, walking the cursors back in time."""
        cdef const char* sources[BLOCK]
        cdef Py_ssize_t index, position
        if packing.width >= LARGE_FRAME and depth <= BLOCK:
            # One stack at a time, oldest frame first: the hardware prefetches rising addresses.
            for index in range(count):
                for position in range(depth - 1, -1, -1):
                    sources[position] = self.step_back(&cursors[index])
                packing.gather(sources, depth, cells, (first + index) * self.stack, 1)
            return
        for position in range(depth - 1, -1, -1):
            for index in range(count):
                sources[index] = self.step_back(&cursors[index])
            packing.gather(sources, count, cells, first * self.stack + position, self.stack)

    cdef inline const char* step_back(self, int64_t* cursor) noexcept nogil:
        """Return the cursor's frame, and move it to the step before, if its episode has one."""
        cdef const char* frame = self.row(cursor[0])
        if self.links[cursor[0]].previous >= 0:
            cursor[0] = self.links[cursor[0]].previous
        return frame

    cdef void sum_vectors(self, int64_t slot, Cell* cell, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t element, _, index = 0
        cdef int64_t step
        cdef double total, scale
        cdef float reward = 0
        while self.format.extras.spans[index].field != self.format.reward:
            index += 1
        cdef Py_ssize_t offset = self.format.obs.width + self.format.extras.spans[index].offset
        for element in range(cell.stride // <Py_ssize_t>sizeof(float)):
            total, scale, step = 0, 1, slot
            for _ in range(self.n_step):
                memcpy(&reward, self.row(step) + offset + element * sizeof(float), sizeof(float))
                total, scale, step = total + scale * reward, scale * self.gamma, self.links[step].next
                if step < 0:
                    break
            (<float*>(cell.data + row * cell.stride))[element] = <float>total

    cdef tuple fetch_as_added(self, cnp.ndarray slots):
        cdef Py_ssize_t index, count = len(slots)
        cdef Rows batch = Outputs(self.schema, [1] * len(self.schema.fields)).allocate(count, 0)
        cdef cnp.ndarray streams = np.empty(count, np.int64)
        cdef KeyMap ends = KeyMap()  # of the episodes of the later steps, by slot
        cdef RowFormat format = self.format
        cdef const char* source
        cdef const Tail* tail
        cdef int64_t slot, end
        for index in range(count - 1, -1, -1):
            end = slot = (<int64_t*>cnp.PyArray_DATA(slots))[index]
            while self.links[end].next >= 0 and ends.get(0, end) == ABSENT:
                end = self.links[end].next
            end = ends.get(0, end) if self.links[end].next >= 0 else end
            ends.put(0, slot, end)
            tail = self.tail(~self.links[end].next)
            # Two writers may use one number.
            (<int64_t*>cnp.PyArray_DATA(streams))[index] = tail.stream + (tail.owner << 32)
            source = self.row(slot)
            format.obs.gather(&source, 1, batch.cells, index, 1)
            source += format.obs.width
            format.extras.gather(&source, 1, batch.cells, index, 1)
            source = self.next_frame(slot)
            format.next_obs.gather(&source, 1, batch.cells, index, 1)
            if not format.has_vector_reward:
                (<float*>batch.cells[format.reward].data)[index] = self.links[slot].reward
            batch.cells[format.terminated].data[index] = self.links[slot].terminated
            batch.cells[format.truncated].data[index] = (
                slot == end
                and not self.links[slot].terminated
                and self.streams.get(tail.owner, tail.stream) != slot
            )
        return batch, streams

    cdef int number_groups(self) except -1:
        cdef int64_t back, slot
        self.episode_array = allocate((self.ledger.ring.capacity,), np.int64)
        self.episodes, self.episode_count = <int64_t*>cnp.PyArray_DATA(self.episode_array), 1
        for back in range(self.ledger.ring.filled, 0, -1):
            slot = slot_from_head(self.ledger, back)
            if not self.episodes[slot]:
                self.episodes[slot] = self.episode_count
                self.episode_count += 1
            if self.links[slot].next >= 0:
                self.episodes[self.links[slot].next] = self.episodes[slot]
        return 0

    cdef int64_t key_of(self, int64_t slot, Py_ssize_t field) noexcept nogil:
        return self.episodes[slot]

    cdef void sum_rewards(
        self, int64_t* cursors, Py_ssize_t count, float* rewards, float* discounts
    ) noexcept nogil:
        """Compute returns, moving each cursor to the last step that was summed.

        All rows take one step before any takes the next, so that their cache misses overlap.
        """
        cdef double sums[BLOCK]
        cdef Py_ssize_t active[BLOCK]
        cdef Py_ssize_t index, position, going, steps_left = self.n_step
        cdef double scale = 1
        cdef Link* link
        for index in range(count):
            active[index] = index
            sums[index] = 0
        while count:
            going = 0
            steps_left -= 1
            for position in range(count):
                index = active[position]
                link = &self.links[cursors[index]]
                sums[index] += scale * link.reward
                if steps_left and link.next >= 0:
                    cursors[index] = link.next
                    prefetch(&self.links[link.next])
                    active[going] = index
                    going += 1
                else:
                    rewards[index] = <float>sums[index]
                    discounts[index] = 0 if link.terminated else <float>(scale * self.gamma)
            count = going
            scale *= self.gamma

    cdef void patch(self, int64_t slot, Rows rows, Py_ssize_t row) noexcept nogil:
        self.touch(slot)
        self.hold(slot, -1)
        self.format.extras.patch(rows.cells, row, self.row(slot) + self.format.obs.width)
        self.hold(slot, 1)
        if rows.cells[self.format.reward].data:
            memcpy(&self.links[slot].reward, value(rows, self.format.reward, row), sizeof(float))

    cdef set owners(self):
        items = np.concatenate([self.streams.items(), self.fresh.items(), self.aged.items()])
        return set(items[:, 0].tolist())

    cdef int end_streams(self, int64_t owner) except -1:
        self.fresh.remove_owner(owner)
        self.aged.remove_owner(owner)
        return self.streams.remove_owner(owner)

    cdef int clear(self) except -1:
        self.streams, self.fresh, self.aged = KeyMap(), KeyMap(), KeyMap()
        self.tails_used = self.tails_held = 0
        self.free_tail = -1
        return 0

    # A queue has no stacks, so nothing below needs `previous`.

    cdef inline int64_t position_of(self, int64_t slot) noexcept:
        """Return how many slots of the ring are older."""
        cdef int64_t position = slot - slot_from_head(self.ledger, self.ledger.ring.filled)
        return position + self.ledger.ring.capacity if position < 0 else position

    cdef cnp.ndarray needed(self, cnp.ndarray slots):
        cdef cnp.ndarray left_array = np.zeros(len(slots), np.int32)
        cdef int32_t* left = <int32_t*>cnp.PyArray_DATA(left_array)  # of a held step's sum
        cdef int64_t position, slot, following, length = len(slots)
        for position in range(length):
            slot = (<int64_t*>cnp.PyArray_DATA(slots))[position]
            if self.ledger.status[slot] != GONE:
                left[position] = <int32_t>self.n_step
            if left[position] > 1 and self.links[slot].next >= 0:
                following = self.position_of(self.links[slot].next)
                if following < length:
                    left[following] = left[position] - 1
        return left_array > 0

    cdef object prepare_slide(self, cnp.ndarray slots, cnp.ndarray kept):
        """Return the slot to which each step goes, or -1."""
        targets = np.full(len(slots), -1, np.int64)
        targets[kept] = slots[len(slots) - np.count_nonzero(kept) :]
        return targets

    cdef int slide(self, cnp.ndarray slots, cnp.ndarray kept, plan) except -1:
        cdef const int64_t* slot_at = <int64_t*>cnp.PyArray_DATA(slots)
        cdef const int64_t* targets = <int64_t*>cnp.PyArray_DATA(plan)
        cdef int64_t position, slot, freed = 0, length = len(slots)
        for position in range(length):
            slot = slot_at[position]
            self.touch(slot)
            if targets[position] >= 0:
                self.relink(slot, targets, length)
            else:
                freed += 1
                self.evict(slot)
                self.hold(slot, -1)
                self.blank(slot)
        for position in range(length - 1, -1, -1):
            if targets[position] >= 0:
                self.move(slot_at[position], targets[position])
        # Every slot must lead somewhere. As one episode, the freed ones need only one tail.
        for position in range(freed):
            slot = slot_at[position]
            if position + 1 < freed:
                self.links[slot] = Link(<int32_t>slot_at[position + 1], FIRST, 0, False)
            else:
                self.links[slot] = Link(~self.new_tail(0, 0), FIRST, 0, False)
                memset(self.tail_to_write(slot), 0, self.format.obs.width)
        return 0

    cdef void relink(self, int64_t slot, const int64_t* targets, int64_t length) noexcept:
        """Lead a step to where the next is going or, if that is dropped, to a copy of its frame."""
        cdef int64_t following = self.links[slot].next
        if following < 0 or self.position_of(following) >= length:
            return
        if targets[self.position_of(following)] >= 0:
            self.links[slot].next = <int32_t>targets[self.position_of(following)]
        else:
            self.links[slot].next = ~self.new_tail(0, 0)
            memcpy(self.tail_to_write(slot), self.row(following), self.format.obs.width)
            self.hold_tail(slot, 1)

    cdef int move(self, int64_t slot, int64_t target) except -1:
        cdef Tail* tail
        memmove(self.row(target), self.row(slot), self.width)
        if slot != target:
            self.blank(slot)
        self.links[target] = self.links[slot]
        if self.links[slot].next < 0:
            tail = self.tail(~self.links[slot].next)
            if self.streams.get(tail.owner, tail.stream) == slot:
                self.streams.put(tail.owner, tail.stream, target)
        return 0

    # Snapshots name a step by its position among the stored ones, and leave out what follows.

    cdef int freeze(self, Moment moment) except -1:
        self.old_rows = moment.add("rows", self.row_array, DATA, 0)
        self.old_links = moment.add("links", self.link_array, DATA, 2)
        self.old_tails = moment.adopt("tails", Shadow(self.tail_array, self.tails_used, 0), DATA, 1)
        moment.adopt("streams", self.streams.freeze(), DATA, 4)
        moment.adopt("fresh", self.fresh.freeze(), DATA, 4)
        moment.adopt("aged", self.aged.freeze(), DATA, 2)
        counts = {"ends": self.tails_held, "streams": self.streams.count + self.fresh.count}
        moment.values["counts"] = counts | ({"aged": self.aged.count} if self.aged.count else {})
        return 0

    cdef void thaw(self) noexcept:
        self.old_rows = self.old_links = self.old_tails = None
        self.streams.shadow = self.fresh.shadow = self.aged.shadow = None

    cdef dict counts(self, Moment moment):
        # A deleted step still serves its neighbours, so all are stored.
        counts = {"stored": moment.ring.filled, "ends": 0, "streams": 0}
        counts |= moment.values.get("counts", {}) | self.count_records(moment, moment.ring.filled)
        origins = [tails[:, : sizeof(Tail)].copy() for tails in self.saved_tails(moment, True)]
        if any([each.any() for each in origins]):
            counts["origins"] = base64.b64encode(zlib.compress(np.concatenate(origins), 1)).decode()
        return counts

    def saved_tails(self, Moment moment, bint again):
        for links in moment.blocks("links", again=again) if "links" in moment else ():
            following = links.view(np.int32)[:, 0]  # each link's `next`
            yield from moment.picks("tails", ~following[following < 0])

    cdef int load_origins(self, header) except -1:
        """Give each episode's tail its writer and stream, which only `scan` needs."""
        size = self.tails_used * sizeof(Tail)
        try:
            origins = zlib.decompressobj().decompress(base64.b64decode(header["origins"]), size + 1)
        except (TypeError, ValueError, zlib.error):
            raise invalid("its episodes' streams cannot be read") from None
        require(len(origins) == size, "its episodes' streams are miscounted")
        origins = np.frombuffer(origins, np.uint8).reshape(-1, sizeof(Tail))
        self.tail_array[: self.tails_used, : sizeof(Tail)] = origins
        return 0

    cdef object measure(self, header, RowFormat format):
        stored = require_integer(header, "stored", header["filled"], header["filled"])
        ends = require_integer(header, "ends", 0, stored)
        most = 0 if format is None else 2**40
        streams = require_integer(header, "streams", 0, most)
        streams += require_integer(header, "aged", 1, most) if "aged" in header else 0
        if format is None:
            return 0
        step_bytes = format.obs.width + format.extras.width + sizeof(SavedLink)
        return stored * step_bytes + ends * format.obs.width + streams * sizeof(Entry)

    cdef object frames_of(self, tails):
        return tails[:, sizeof(Tail) : sizeof(Tail) + self.format.obs.width]

    cdef int save(self, Moment moment, dict counts, stream) except -1:
        self.save_records(moment, counts["stored"], stream)
        self.save_links(moment, stream)
        for tails in self.saved_tails(moment, False):
            if self.blobs is None:
                stream.write(self.frames_of(tails))
            else:
                write_records(self.blobs, self.parts[:1], moment, [self.frames_of(tails)], stream)
        streams = saved_streams(moment, ["streams", "fresh"])
        held, oldest = streams[:, 2] >= 0, moment.ring.head - moment.ring.filled
        streams[held, 2] = (streams[held, 2] - oldest) % moment.ring.capacity
        stream.write(streams)
        stream.write(saved_streams(moment, ["aged"]))
        return 0

    cdef int save_links(self, Moment moment, stream) except -1:
        cdef int64_t ahead, capacity = moment.ring.capacity
        cdef int64_t slot = moment.ring.head if moment.ring.filled == capacity else 0
        cdef cnp.ndarray links, block
        cdef Py_ssize_t index
        cdef Link link
        for links in moment.blocks("links", again=True):
            block = np.empty((len(links), sizeof(SavedLink)), np.uint8)
            for index in range(len(links)):
                link = (<Link*>cnp.PyArray_DATA(links))[index]
                ahead = link.next - slot + (capacity if link.next < slot else 0)
                (<SavedLink*>cnp.PyArray_DATA(block))[index] = SavedLink(
                    0 if link.next < 0 else ahead,
                    link.reward,
                    link.terminated,
                    link.previous == LOST,
                )
                slot = 0 if slot + 1 == capacity else slot + 1
            stream.write(block)
        return 0

    cdef int load(self, header, sections) except -1:
        cdef cnp.ndarray block
        cdef int64_t index, back = self.ledger.ring.filled
        self.clear()
        self.load_records(header, sections)
        for index in range(back):
            self.links[index].previous = FIRST
        for slots in sections.blocks():
            block = sections.stream.read(np.uint8, len(slots), sizeof(SavedLink))
            for index in range(len(block)):
                self.load_link(back, <SavedLink*>cnp.PyArray_DATA(block) + index)
                back -= 1
        require(self.tails_used == header["ends"], "its episodes are miscounted")
        frames = self.frames_of(self.tail_array[: self.tails_used])
        if self.blobs is None:
            sections.stream.read_into(frames)
        else:
            read_records(self.blobs, self.parts[:1], frames, [np.arange(len(frames))], sections.stream)
        if "origins" in header:
            self.load_origins(header)
        ends = set()
        for owner, stream, newest in sections.stream.read(np.int64, header["streams"], 3).tolist():
            self.load_stream(owner, stream, newest, ends)
        aged = sections.stream.read(np.int64, header.get("aged", 0), 3)
        for owner, stream, digest in aged.tolist():
            require(-(2**62) <= digest < 0, "an aged stream has no digest")
            self.check_unlisted(owner, stream)
            self.aged.put(owner, stream, digest)
        return 0

    cdef int load_link(self, int64_t back, const SavedLink* saved) except -1:
        """Enter the step that lies `back` slots before the head. All older ones are in."""
        cdef int64_t slot = slot_from_head(self.ledger, back)
        cdef Link* link = &self.links[slot]
        link.reward, link.terminated = saved.reward, saved.terminated != 0
        if saved.orphan:
            if link.previous != FIRST:
                raise invalid("a step has a predecessor, and has lost it too")
            link.previous = LOST
        if not saved.ahead:
            link.next = ~self.new_tail(0, 0)
            return 0
        if saved.ahead >= back:
            raise invalid("a step leads to one that is not there")
        if saved.terminated:
            raise invalid("an episode goes on after it has terminated")
        link.next = <int32_t>slot_from_head(self.ledger, back - saved.ahead)
        if self.links[link.next].previous != FIRST:
            raise invalid("two steps lead to the same one")
        self.links[link.next].previous = <int32_t>slot
        return 0

    cdef int load_stream(self, int64_t owner, int64_t stream, int64_t newest, set ends) except -1:
        cdef int64_t filled = self.ledger.ring.filled
        require(-(<int64_t>1 << 62) <= newest < filled, "a stream ends at a step that is not there")
        self.check_unlisted(owner, stream)
        if newest < 0:
            return self.fresh.put(owner, stream, newest)
        newest = slot_from_head(self.ledger, filled - newest)
        is_open = self.links[newest].next < 0 and not self.links[newest].terminated
        require(is_open, "a stream ends at a step that cannot go on")
        require(newest not in ends, "two streams end at the same step")
        ends.add(newest)
        self.tail(~self.links[newest].next)[0] = Tail(owner, stream)
        return self.streams.put(owner, stream, newest)

    cdef int check_unlisted(self, int64_t owner, int64_t stream) except -1:
        cdef int64_t digest = max(self.fresh.get(owner, stream), self.aged.get(owner, stream))
        require(self.streams.get(owner, stream) == digest == ABSENT, "a stream is listed twice")
        return 0


cdef object saved_streams(Moment moment, list names):
    """Return the entries of some frozen maps, sorted by owner and stream."""
    parts = [block[block[:, 2] != ABSENT] for name in names for block in moment.blocks(name)]
    streams = np.concatenate(parts)
    return streams[np.lexsort((streams[:, 1], streams[:, 0]))]


cdef inline const char* value(Rows rows, Py_ssize_t field, Py_ssize_t row) noexcept nogil:
    return rows.cells[field].data + row * rows.cells[field].stride
