"""The inside of a buffer of arrays: a ledger, a storage and indexes, under one lock.

The public calls, the service and the snapshots all go through it. A call holds the lock for the
change alone. So no code of the caller's runs under the lock, and a call that fails has changed
nothing. No call alters an array that it is given.

While a snapshot is written, a change keeps a copy of what it overwrites. Only with `wait` does it
first wait until those copies fit their budget; the service asks `spare_rows` and `can_spare`.
"""

cimport cython
cimport numpy as cnp
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, pow
from libc.stdint cimport INT32_MAX, INT64_MAX, uint8_t
from libc.string cimport memcpy

from rbcore._primitives.kernels cimport LARGE_COPY
from rbcore._primitives.slotset cimport size_of
from rbcore._rows.packing cimport RowFormat
from rbcore._rows.schema cimport read_integers, read_priorities, value_bytes
from rbcore._store.blobs cimport Blobs
from rbcore._store.gaps cimport close_gaps, find_gap_end
from rbcore._store.groups cimport NONE, WHOLE
from rbcore._store.ledger cimport GONE, HIDDEN, slot_from_head
from rbcore._store.moment cimport CLEAR, INSERT, MARK, REWRITE

import functools
import logging
import os
import time
import warnings

import numpy as np

from aionet._internal import check_count
from rbcore._errors import NotEnoughData, SchemaError, require_integer
from rbcore._forks import watch
from rbcore._primitives.space import Space
from rbcore._rows.kinds import fields_to_compress
from rbcore._samplers.base import Sampler
from rbcore._samplers.uniform import Uniform
from rbcore._store.ledger import generator_state
from rbcore._store.moment import refuse

cnp.import_array()

cdef extern from "Python.h":
    unsigned long this_thread "PyThread_get_thread_ident"()

cdef enum:
    MOST_SCANNED = 4096
    QUICKLY_INDEXED = 50000
    SPARE_BYTES = 1048576

LARGEST_ID = 2**62
REPEATS_PARENT = (
    "this seeded buffer was copied into a child process, so it draws the same batches as its "
    "parent and every other child. Call buffer.reseed(seed) in each, with a seed of its own, or "
    "make the buffer without seed=."
)
NO_GROUPS = (
    "a TransitionBuffer draws single transitions, or windows of one episode, which take no by=. "
    "For groups, store the steps in a ReplayBuffer, with an integer field such as 'episode'."
)
PARENTS_FILES = (
    "this buffer keeps its rows in storage_dir, in files that belong to the process that this one "
    "was forked from. Serve it with a ReplayServer, or give the child a pickled copy."
)


@cython.final
@cython.auto_pickle(False)
cdef class Core:
    """Questions, draws and changes. `checker` makes the values that the changes take."""

    def __cinit__(self):
        self.lock = Lock()

    def __init__(
        self, BufferStorage storage, capacity, sampler, schema, max_uses, seed, capacity_bytes=None,
        compress=(), storage_dir=None,
    ):
        if capacity_bytes is not None:
            self.capacity_bytes = check_count("capacity_bytes", capacity_bytes, most=LARGEST_ID)
        self.compress = as_paths(compress)
        capacity = as_size("capacity", capacity)
        max_uses = 0 if max_uses is None else as_size("max_uses", max_uses)
        sampler = Uniform() if sampler is None else sampler
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be one such as rbcore.Prioritized(), not {sampler!r}.")
        self.storage = storage
        self.ledger = Ledger(capacity, sampler, max_uses, seed)
        storage.ledger = self.ledger
        storage.space = self.space = Space(storage_dir)
        limit = self.ledger.selector.priority_limit
        self.checker = Checker({"kind": storage.kind, "schema": None, "priority_limit": limit})
        self.checker.capacity_bytes = self.capacity_bytes
        if schema is not None:
            self.adopt(Schema(storage.kind, schema, False))
        watch(self)

    # Questions. Only those about the rows that are held take the lock.

    def description(self):
        """Return, as plain data, what a `Checker` needs in order to stand in for this buffer."""
        cdef Schema schema = self.checker.schema
        limits = {"capacity_bytes": self.capacity_bytes}
        limits["compressed_bytes"] = self.checker.compressed_bytes
        late = {"late": list(self.checker.late)} if self.checker.late else {}
        return (limits if self.capacity_bytes else {}) | late | {
            "kind": self.checker.kind,
            "schema": None if schema is None else schema.export(),
            "inferred": schema is None or schema.inferred,
            "priority_limit": self.checker.priority_limit,
        }

    @property
    def stored_row_bytes(self):
        """About how much memory a row takes; 0 until there is a schema."""
        return self.storage.stored_row_bytes

    @property
    def batch_row_bytes(self):
        """At most how much a row adds to a batch's columns; 0 until there is a schema."""
        return self.storage.batch_row_bytes

    @property
    def draws_at_random(self):
        """Whether a batch that is drawn ahead of time is as good as one drawn when it is needed."""
        return not self.ledger.selector.in_order

    def check_queue(self):
        """Raise `ValueError` unless the buffer gives each row once, in order."""
        if not self.ledger.selector.oldest_first or self.ledger.max_uses != 1:
            raise ValueError(
                f"a Queue gives each row once and in order, but this buffer has "
                f"{self.ledger.sampler!r} and max_uses={self.ledger.max_uses or None}. "
                "Make it with sampler=rbcore.Fifo(), max_uses=1."
            )
        self.storage.check_queue()

    def check_groups(self, by, bint whole=False):
        """Return what `check_key` does, or None for the episodes of steps, which are never `whole`."""
        if self.storage.rows_stand_alone:
            return check_key(by)
        if by is not None or whole:
            raise TypeError(NO_GROUPS)

    def ids(self):
        """Return the ids of the rows that are held, oldest first."""
        cdef cnp.ndarray slots
        with self.lock:
            slots = self.ledger.oldest_slots(self.ledger.ring.filled)
            slots = slots[self.ledger.status_array[slots] != GONE]
            self.ledger.to_ids(integers(slots), len(slots))
        return slots

    def priorities(self, ids):
        """Return these rows' priorities, or raise `KeyError`."""
        cdef cnp.ndarray slots = read_integers("ids", ids).reshape(-1)
        cdef Py_ssize_t index
        with self.lock:
            for index in range(len(slots)):
                row_id, integers(slots)[index] = (
                    integers(slots)[index], self.ledger.slot_of(integers(slots)[index])
                )
                if integers(slots)[index] < 0:
                    raise KeyError(f"row {row_id} is not in the buffer")
            if not self.ledger.selector.masses:
                return np.ones(len(slots))
            return self.ledger.sampler._priorities(self.ledger.selector.mass_array[slots])

    def rows_that_fit(self, Rows rows not None, Py_ssize_t start, Py_ssize_t stop):
        """Return how many of these can go in before any that is held would have to give way."""
        rows.check_range(self.checker.schema, start, stop)
        if self.capacity_bytes is None or self.storage.blobs is None:
            return stop - start
        cdef Py_ssize_t row
        cdef int64_t room = 0
        with self.lock:
            self.tidy()
            room = self.capacity_bytes - self.storage.blobs.heap.held_bytes
        for row in range(start, stop):
            room -= self.checker.compressed_bytes + value_bytes(rows, row)
            if room < 0:
                return row - start
        return stop - start

    cdef int64_t count_held(self) except -1:
        self.lock.acquire()
        cdef int64_t held = self.ledger.held
        self.lock.release()
        return held

    @property
    def drawable(self):
        """How many rows the sampler can choose from."""
        with self.lock:
            return size_of(self.ledger.selector.drawable)

    @property
    def slots_with_data(self):
        """How many of the newest slots have not given way, to newer rows or `capacity_bytes`."""
        with self.lock:
            return self.ledger.ring.filled - self.storage.emptied

    @property
    def total(self):
        """The sum of the drawable rows' masses, or their number if the sampler weighs none."""
        with self.lock:
            return self.ledger.selector.total()

    @property
    def next_id(self):
        """The id that the next row will get."""
        with self.lock:
            return self.ledger.next_id

    def free_slots(self):
        """Return how many rows can go in next, and overwrite none that is held. More may fit."""
        cdef Ledger ledger = self.ledger
        cdef int64_t count = 0, most, slot
        with self.lock:
            if ledger.ring.filled < ledger.ring.capacity:
                return ledger.ring.capacity - ledger.ring.filled
            most, slot = min(ledger.ring.capacity, <int64_t>MOST_SCANNED), ledger.ring.head
            while count < most and ledger.status[slot] == GONE:
                count += 1
                slot = 0 if slot + 1 == ledger.ring.capacity else slot + 1
        return count

    def gap_end(self, wanted):
        """Return how many of a full queue's oldest slots `close_up` needs, to have `wanted` free.

        That is the fewest with so many rows that can be dropped (or with all that can), and any
        such rows that follow directly. It is 0 if closing up would free no more than is free.
        """
        self.check_queue()
        with self.lock:
            return find_gap_end(self.storage, min(wanted, INT32_MAX))

    def is_indexed(self, by, Py_ssize_t length, bint pad, Py_ssize_t stride=1):
        """Whether a draw of windows, or of groups if `length` is 0, would have little to build."""
        by = self.check_groups(by)
        # No lock, which `build_index` may be holding.
        cdef Indexes indexes = self.indexes
        if self.checker.schema is None or self.ledger.ring.filled < QUICKLY_INDEXED:
            return True
        return indexes is not None and indexes.is_built(length, by, pad and length != WHOLE, stride)

    def build_index(self, by, Py_ssize_t length, bint pad, Py_ssize_t stride=1):
        """Build what `is_indexed` asks about. It lets go of the GIL, but holds the lock."""
        by = self.check_groups(by)
        with self.lock:
            self.plan(1, length, by, pad and length != WHOLE, True, stride)

    def can_sample(self, int64_t count, bint replace):
        with self.lock:
            return self.ledger.can_draw(count, replace)

    def can_sample_windows(self, count, length, by, bint pad, bint replace, stride=1, burn_in=0):
        count, length = as_size("batch_size", count), as_size("length", length)
        by = self.check_groups(by)
        with self.lock:
            runs = self.plan(count, length, by, pad, replace, as_size("stride", stride))
            return runs is not None and runs.is_possible()

    def can_sample_groups(self, count, by, bint replace):
        count, by = as_size("count", count), self.check_groups(by, True)
        with self.lock:
            runs = self.plan(count, WHOLE, by, False, replace)
            return runs is not None and runs.is_possible()

    # Draws. They move the generator on, but count no use: `use_up` does. Each gives a `Drawn`.

    # With variable fields of over `most_bytes` in all, each raises `OverflowError` with that size.

    def sample(self, count, bint replace, *, int64_t most_bytes=INT64_MAX):
        return self.draw_rows(as_size("batch_size", count), replace, False, most_bytes)

    def sample_windows(
        self, count, length, by, bint pad, bint replace, stride=1, burn_in=0, *,
        int64_t most_bytes=INT64_MAX,
    ):
        count, length = as_size("batch_size", count), as_size("length", length)
        stride, burn_in = as_size("stride", stride), as_burn_in(burn_in)
        return self.draw_runs(count, length, by, pad, replace, False, None, stride, burn_in, most_bytes)

    def sample_groups(self, count, by, bint replace, most_rows=None, *, int64_t most_bytes=INT64_MAX):
        """Raise `OverflowError`, before any is fetched, for more than `most_rows` rows in all."""
        count = as_size("count", count)
        groups, masses = self.draw_runs(
            count, WHOLE, by, False, replace, False, most_rows, 1, 0, most_bytes
        )
        return [
            (columns, ids, None if masses is None else masses[index : index + 1], None)
            for index, (columns, ids) in enumerate(groups)
        ]

    def as_added(self, ids, int64_t most_bytes=INT64_MAX):
        """Return the columns, the ids and any streams of those of these rows that are held."""
        cdef cnp.ndarray slots = read_integers("ids", ids).reshape(-1)
        cdef Py_ssize_t index
        if self.checker.schema is None:
            return {}, slots[:0], None
        given = slots.copy()
        with self.lock:
            self.check_owner()
            for index in range(len(slots)):
                integers(slots)[index] = self.ledger.slot_of(integers(slots)[index])
            batch, streams = self.storage.fetch_as_added(slots[slots >= 0])
            if self.storage.blobs is not None:
                self.storage.blobs.fill(batch, most_bytes)
        return BufferStorage.arrange(self.storage, batch), given[slots >= 0], streams

    cpdef get(self, ids, int64_t most_bytes=INT64_MAX):
        """Return these rows' columns, or raise `KeyError`."""
        cdef cnp.ndarray slots = read_integers("ids", ids)
        cdef Py_ssize_t index, count = cnp.PyArray_SIZE(slots)
        cdef int64_t row_id, slot
        if self.checker.schema is None:
            if count:
                raise KeyError(f"row {integers(slots)[0]} is not in the buffer")
            return {}
        cdef Rows batch = self.storage.allocate(count, 0)
        with self.lock:
            for index in range(count):
                row_id = integers(slots)[index]
                integers(slots)[index] = slot = self.ledger.slot_of(row_id)
                if slot < 0:
                    raise KeyError(f"row {row_id} is not in the buffer")
                if self.ledger.status[slot] == HIDDEN:
                    raise KeyError(f"row {row_id} needs a frame that has been overwritten")
            self.fetch(integers(slots), batch, most_bytes)
        return self.storage.arrange(batch)

    cdef tuple draw_rows(
        self, Py_ssize_t count, bint replace, bint spend, int64_t most_bytes=INT64_MAX
    ):
        cdef Ledger ledger = self.ledger
        cdef cnp.ndarray ids, masses
        cdef Rows batch
        cdef bint possible = False, may_fail
        if self.repeats_parent:
            self.warn_of_parent()
        if self.checker.schema is not None:
            batch = self.storage.allocate(count, 0)
            ids, masses = empty(count, cnp.NPY_INT64), empty(count, cnp.NPY_DOUBLE)
            with self.lock:
                possible = ledger.can_draw(count, replace)
                if possible:
                    # Fetching blobs can fail, and must then have used no row up.
                    may_fail = self.storage.blobs is not None or self.is_parents
                    ledger.draw(integers(ids), doubles(masses), count, replace, spend and not may_fail)
                    self.fetch(integers(ids), batch, most_bytes)
                    if may_fail and spend and ledger.max_uses:
                        ledger.use(integers(ids), count)
                    if self.indexes is not None and spend and ledger.max_uses:
                        self.indexes.follow_removals(integers(ids), count)
                    ledger.to_ids(integers(ids), count)
        if possible:
            columns = self.storage.arrange(batch)
            return columns, ids, masses if ledger.selector.weighted else None, None
        held, drawable = self.count_held(), self.drawable
        message = f"cannot draw {count} rows{'' if replace else ' without replacement'}: "
        message += f"the buffer holds {held}"
        if drawable < held:
            message += f", of which {held - drawable} have a priority of zero or a lost frame"
        if replace and drawable and ledger.max_uses:
            message += f", and each can be drawn only max_uses={ledger.max_uses} times"
        raise NotEnoughData(f"{message}. Add more rows first.")

    cdef tuple draw_runs(
        self,
        Py_ssize_t count,
        Py_ssize_t length,
        by,
        bint pad,
        bint replace,
        bint spend,
        most_rows=None,
        Py_ssize_t stride=1,
        Py_ssize_t burn_in=0,
        int64_t most_bytes=INT64_MAX,
    ):
        """Return windows as a `Drawn`, or else each group's columns and ids, and all the masses."""
        cdef int64_t available = 0
        by = self.check_groups(by, length == WHOLE)
        drawn = None
        if self.repeats_parent:
            self.warn_of_parent()
        with self.lock:
            runs = self.plan(count, length, by, pad, replace, stride)
            if runs is not None:
                available = size_of(runs.selector.drawable)
                if most_rows is not None:
                    runs.most_rows = min(most_rows, runs.most_rows)
                try:
                    if runs.choose():
                        drawn = self.fetch_runs(runs, burn_in, most_bytes)
                        memcpy(self.ledger.random, runs.random, sizeof(runs.random))
                finally:
                    if spend and drawn is not None:
                        runs.keep()
                        self.indexes.follow_removals(runs.slots, runs.spent)
                    else:
                        runs.undo()
        if drawn is not None:
            return drawn
        what = "groups" if length == WHOLE else f"windows of {length}"
        what += "" if by is None else f" by {by!r}"
        message = f"cannot draw {count} {what}{'' if replace else ' without replacement'}"
        message += f": the buffer holds {self.count_held()} rows, in which {available} can be drawn"
        if available and self.ledger.max_uses:
            message += f", and each row can be drawn only max_uses={self.ledger.max_uses} times"
        hint = "" if pad or length == WHOLE else ", or pass pad=True"
        raise NotEnoughData(f"{message}. Add more rows first{hint}.")

    cdef RunDraw plan(
        self, Py_ssize_t count, Py_ssize_t length, by, bint pad, bint replace, Py_ssize_t stride=1
    ):
        if self.checker.schema is None:
            return None
        if self.indexes is None:
            self.indexes = Indexes(self.storage)
        return self.indexes.plan(count, length, by, pad, replace, stride)

    cdef tuple fetch_runs(self, RunDraw runs, Py_ssize_t burn_in, int64_t most_bytes):
        cdef cnp.npy_intp[2] shape = [runs.count, burn_in + runs.length]
        cdef Py_ssize_t index, size, start = 0
        cdef cnp.ndarray ids, mask, masses = None
        cdef Rows batch
        if self.ledger.selector.weighted:
            masses = empty(runs.count, cnp.NPY_DOUBLE)
            memcpy(doubles(masses), runs.masses, runs.count * sizeof(double))
        if runs.length == WHOLE:
            groups = []
            for index in range(runs.count):
                size = runs.ends[index] - start
                batch, ids = self.storage.allocate(size, 0), empty(size, cnp.NPY_INT64)
                most_bytes -= self.fetch(runs.slots + start, batch, most_bytes)
                memcpy(integers(ids), runs.slots + start, size * sizeof(int64_t))
                self.ledger.to_ids(integers(ids), size)
                groups.append((self.storage.arrange(batch), ids))
                start += size
            return groups, masses
        ids, mask = runs.with_earlier(burn_in), cnp.PyArray_EMPTY(2, shape, cnp.NPY_BOOL, 0)
        cdef uint8_t* is_row = <uint8_t*>cnp.PyArray_DATA(mask)
        cdef int64_t* values = integers(ids)
        if self.storage.rows_stand_alone:
            batch = self.storage.allocate(shape[0], shape[1])
            self.fetch(values, batch, most_bytes)
        else:
            batch = self.fetch_steps(ids, most_bytes)
        size = shape[0] * shape[1]
        for index in range(size):
            is_row[index] = values[index] != NONE
        self.ledger.to_ids(values, size)
        for index in range(size):
            if not is_row[index]:
                values[index] = -1
        return self.storage.arrange(batch), ids, masses, mask

    cdef Rows fetch_steps(self, cnp.ndarray slots, int64_t most_bytes):
        """Fetch windows as single transitions, with a real one in the place of any padding."""
        self.check_owner()
        is_padding = slots == NONE
        cdef cnp.ndarray real = np.where(is_padding, slots.max(), slots)
        cdef Rows batch = self.storage.allocate(real.size, 0)
        self.storage.fetch(integers(real), batch)
        for index, array in enumerate(batch.arrays):
            if array is not None:
                batch.arrays[index] = array = array.reshape(np.shape(slots) + array.shape[1:])
                array[is_padding] = 0
        if self.storage.blobs is not None:
            self.storage.blobs.fill(batch, most_bytes)
        return batch

    cdef int64_t fetch(self, const int64_t* slots, Rows batch, int64_t most_bytes) except -1:
        """Return how many bytes its variable fields have."""
        if self.is_parents:
            self.check_owner()
        if batch.count * self.storage.stored_row_bytes * (1 + self.storage.most_hidden) >= LARGE_COPY:
            with nogil:
                self.storage.fetch(slots, batch)
        else:
            self.storage.fetch(slots, batch)
        return 0 if self.storage.blobs is None else self.storage.blobs.fill(batch, most_bytes)

    # Changes. The same changes in the same order give the same state.

    def set_schema(self, schema):
        """Take the schema that a writer inferred, unless there is one."""
        if self.checker.schema is None:
            self.adopt(Schema(self.checker.kind, schema, True))

    cdef int adopt(self, Schema schema) except -1:
        cdef Blobs blobs = None
        cdef Py_ssize_t index, size = 0
        compressed = fields_to_compress(schema.kind, schema.fields, self.compress)
        for index, field in enumerate(schema.fields):
            if field.path in compressed and not field.is_variable:
                size += schema.columns[index].nbytes
        if size > min(self.capacity_bytes or INT32_MAX, INT32_MAX):
            raise SchemaError(
                f"a row has {size:,} bytes to compress, in {'.'.join(min(compressed))!r} and any "
                "like it, which is over capacity_bytes or 2 GiB. Raise it, or compress less."
            )
        with self.lock:
            # Another thread's first row may have come first.
            if self.checker.schema is None:
                if compressed or schema.has_variable:
                    blobs = Blobs(schema, compressed, self.space)
                    self.ledger.list_gone()
                self.storage.blobs = blobs
                try:
                    self.storage.open(schema if blobs is None else blobs.stored)
                except BaseException:
                    self.storage.blobs = None
                    raise
                # Its own count is of handles.
                self.storage.batch_row_bytes += size * (1 + self.storage.most_hidden)
                self.checker.compressed_bytes = size
                self.checker.adopt(schema)
        return self.warn()

    cdef int check_owner(self) except -1:
        if self.is_parents:
            raise RuntimeError(PARENTS_FILES)
        return 0

    cdef int tidy(self, int64_t written=0) except -1:
        """Around a change: let go of the blobs that are not needed, or that are over the limit."""
        cdef BufferStorage storage = self.storage
        cdef Ledger ledger = self.ledger
        if storage.blobs is None:
            return 0
        self.check_owner()
        cdef int64_t slot, limit = INT64_MAX
        if self.capacity_bytes is not None and written and not self.keeps_rows:
            limit = self.capacity_bytes
        while True:
            while ledger.gone_count:
                ledger.gone_count -= 1
                storage.reclaim(ledger.gone[ledger.gone_count])
            if storage.emptied == ledger.ring.filled:
                break
            slot = slot_from_head(ledger, ledger.ring.filled - storage.emptied)
            if storage.blobs.heap.held_bytes > limit and storage.emptied + 1 < ledger.ring.filled:
                if ledger.status[slot] != GONE:
                    ledger.remove(slot)
            elif not self.keeps_rows or ledger.status[slot] != GONE:
                break
            storage.empty(slot)
            storage.emptied += 1
            if self.indexes is not None:
                self.indexes.follow_emptying(slot)
        heap = storage.blobs.heap
        if self.moment is not None:
            self.moment.kept_bytes = heap.unheld_bytes() - self.moment.values["unheld"]
            return 0
        heap.collect()
        if written and heap.unheld_bytes() > heap.held_bytes + SPARE_BYTES:
            try:
                storage.sweep(4 * written)
            except (OSError, MemoryError):
                pass  # The change has been made, and the blobs can stay where they are.
        return 0

    cdef Rows read(self, data, priorities, streams, bint single):
        """Check a write. The first that has rows sets the schema."""
        cdef Rows rows = self.checker.read(data, priorities, streams, single)
        if rows.schema is self.checker.schema or not rows.count:
            return rows
        self.adopt(rows.schema)
        return self.checker.read(data, priorities, streams, single)

    cpdef int64_t insert(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop, bint wait=False
    ) except -1:
        """Add some of the rows for a writer, and return the first id. Local calls are writer 0."""
        cdef int64_t first_id, written = 0
        if rows is None:
            raise TypeError("only rows from a Checker can be inserted.")
        rows.check_range(self.checker.schema, start, stop)
        self.lock.acquire()  # `with` would take as long as storing a row.
        try:
            if self.moment is not None and wait:
                self.wait_for_room(INSERT, stop - start)
            first_id = self.ledger.next_id
            if self.is_parents:
                self.check_owner()
            if self.storage.blobs is not None and start < stop:
                self.tidy()
                written = self.storage.blobs.heap.used_bytes
                rows = self.storage.stow(rows, owner, start, stop)
                written = self.storage.blobs.heap.used_bytes - written + 1
            if start < stop and (stop - start) * rows.schema.row_bytes >= LARGE_COPY:
                with nogil:
                    self.storage.store(rows, owner, start, stop)
            elif start < stop:
                self.storage.store(rows, owner, start, stop)
            if self.indexes is not None:
                self.indexes.follow_insert(stop - start)
            if written:
                self.tidy(written)
        finally:
            self.lock.release()
        self.warn()
        return first_id

    cdef int warn(self) except -1:
        if self.storage.warning is not None:
            warning, self.storage.warning = self.storage.warning, None
            logging.getLogger("rbcore").warning(warning)
        return 0

    cpdef update(self, ids, columns, bint wait=False):
        """Overwrite some fields of the rows that are still held."""
        cdef cnp.ndarray targets = read_integers("ids", ids)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(targets)
        if self.checker.schema is None:
            with self.lock:
                self.ledger.stale_updates += count
            return
        cdef Rows rows = self.checker.read_patch(columns, count)
        cdef int64_t written = 0
        with self.lock:
            if wait:
                self.wait_for_room(REWRITE, count)
            self.check_owner()
            if self.storage.blobs is not None and count:
                self.tidy()
                written = self.storage.blobs.heap.used_bytes
                rows = self.storage.stow(rows, 0, 0, count)
                written = self.storage.blobs.heap.used_bytes - written + 1
            if count * rows.schema.row_bytes >= LARGE_COPY:
                with nogil:
                    patch(self.storage, integers(targets), rows)
            else:
                patch(self.storage, integers(targets), rows)
            if self.storage.moved_breaks:
                self.storage.moved_breaks, self.indexes = False, None
            if self.indexes is not None:
                self.indexes.follow_update(integers(targets), rows)
            self.tidy(written)

    cpdef set_priorities(self, ids, priorities, bint wait=False):
        """Give new priorities to the rows that are still held."""
        cdef cnp.ndarray slots = read_integers("ids", ids)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(slots)
        cdef cnp.ndarray values = read_priorities(priorities, count, self.checker.priority_limit)
        with self.lock:
            if self.moment is not None and wait:
                self.wait_for_room(MARK, count)
            count = self.ledger.prioritize(integers(slots), doubles(values), count)
            if self.indexes is not None and self.ledger.selector.masses:
                self.indexes.follow_priorities(integers(slots), doubles(values), count)

    cpdef delete(self, ids, bint wait=False):
        """Remove the rows that are still held."""
        cdef cnp.ndarray slots = read_integers("ids", ids)
        cdef Py_ssize_t count
        with self.lock:
            if wait:
                self.wait_for_room(MARK, cnp.PyArray_SIZE(slots))
            count = self.ledger.delete(integers(slots), cnp.PyArray_SIZE(slots))
            if self.indexes is not None:
                self.indexes.follow_removals(integers(slots), count)
            self.tidy()

    def use_up(self, cnp.ndarray ids not None):
        """Count one use for each entry that names a held row, and remove those at `max_uses`."""
        if not self.ledger.max_uses:
            return
        cdef cnp.ndarray slots = read_integers("ids", ids.reshape(-1))
        cdef Py_ssize_t index, count = len(slots)
        with self.lock:
            for index in range(count):
                integers(slots)[index] = self.ledger.slot_of(integers(slots)[index])
            self.ledger.use(integers(slots), count)
            if self.indexes is not None:
                self.indexes.follow_removals(integers(slots), count)

    def take(self, ids):
        """Keep a queue's drawable rows among these from being drawn, until they are released."""
        self.set_taken(ids, True)

    def release(self, ids):
        """Make the taken rows among these drawable again."""
        self.set_taken(ids, False)

    cdef int set_taken(self, ids, bint taken) except -1:
        self.check_queue()
        cdef cnp.ndarray slots = read_integers("ids", np.reshape(ids, -1))
        cdef Py_ssize_t count
        with self.lock:
            count = self.ledger.set_taken(integers(slots), len(slots), taken)
            if self.indexes is not None and taken:
                self.indexes.follow_removals(integers(slots), count)
            elif self.indexes is not None:
                self.indexes.follow_releases(integers(slots), count)
        return 0

    def count_stale(self, ids):
        """Count those of these rows that have gone in `stale_updates`."""
        cdef cnp.ndarray targets = read_integers("ids", ids)
        cdef Py_ssize_t index
        with self.lock:
            for index in range(cnp.PyArray_SIZE(targets)):
                self.ledger.slot_to_change(integers(targets)[index])

    def close_up(self, int64_t length):
        """Slide the rows in a queue's oldest `length` slots together, to free the oldest slots.

        Every row keeps its id, its turn and its batch, and no window closes over a dropped row.
        """
        self.check_queue()
        with self.lock:
            if not 0 <= length <= self.ledger.ring.filled:
                raise ValueError(f"cannot close up {length} of {self.ledger.ring.filled} slots.")
            self.check_owner()
            self.tidy()
            if not self.storage.rows_stand_alone:  # Episodes are cut where steps are dropped.
                self.indexes = None
            close_gaps(self.storage, self.indexes, length)

    def clear(self, bint wait=False):
        """Forget all rows, priorities and open episodes."""
        with self.lock:
            if wait:
                self.wait_for_room(CLEAR, 0)
            self.forget()

    cdef int forget(self) except -1:
        self.indexes = None
        self.ledger.clear()
        self.storage.emptied = 0
        self.storage.clear()
        if self.storage.blobs is not None and not self.is_parents:
            self.storage.blobs.clear()
            self.tidy()
        return 0

    def end_streams(self, int64_t owner):
        """End a writer's open episodes as truncated."""
        with self.lock:
            self.storage.end_streams(owner)

    def skip_ids(self, count):
        """Raise the id of every row, held or still to come, so that earlier ids go stale."""
        with self.lock:
            check_skip(self.ledger, count)
            self.ledger.id_runs.skip(count)
            self.ledger.next_id += count

    def jump_ids(self, count):
        """Raise the ids of the rows still to come. Held rows keep theirs."""
        cdef Ledger ledger = self.ledger
        with self.lock:
            check_skip(ledger, count)
            if count:
                ledger.id_runs.jump(ledger.next_id - ledger.ring.filled, ledger.next_id, count)
                ledger.next_id += count

    # Processes.

    def reseed(self, seed):
        """Start the generator again, as `seed=` does."""
        state = generator_state(seed)
        with self.lock:
            self.ledger.seed(state, seed is not None)
            self.repeats_parent = False

    def before_fork(self):
        self.lock.acquire()

    def after_fork(self):
        self.lock.release()

    def enter_child(self):
        """Give up what was the parent's: a snapshot under way, and its sequence of draws."""
        if self.moment is not None:
            self.thaw(self.moment)
        self.is_parents = self.space.folder is not None and self.space.process != os.getpid()
        if self.ledger.is_seeded:
            self.repeats_parent = self.draws_at_random
        else:
            self.reseed(None)

    cdef int warn_of_parent(self) except -1:
        self.repeats_parent = False
        warnings.warn(REPEATS_PARENT, RuntimeWarning)
        return 0

    # Snapshots. Each part saves and checks its own state: first the ledger, then the selector,
    # then the storage. Indexes have none, as they follow from the rest.

    def settings(self):
        """Return the arguments, but for the sampler, that a snapshot's must match."""
        capacity, max_uses = self.ledger.ring.capacity, self.ledger.max_uses or None
        return {"capacity": capacity, "max_uses": max_uses} | self.storage.settings

    def owners(self):
        """Return the writers that have an open stream."""
        with self.lock:
            return self.storage.owners()

    def measure(self, header):
        """Check the parts' entries in a header, and return how many bytes they announce."""
        schema = self.saved_schema(header)
        format = None if schema is None else RowFormat(schema)
        size = self.ledger.measure(header) + self.storage.measure(header, format)
        has_values = schema is not None and schema.has_variable
        return size + (require_integer(header, "values", 0, LARGEST_ID) if has_values else 0)

    cdef Schema saved_schema(self, header):
        schema, inferred = header["schema"], header["inferred"]
        return None if schema is None else Schema(self.checker.kind, schema, inferred)

    @property
    def is_frozen(self):
        return self.moment is not None

    def spare_rows(self):
        """Return how many rows can be inserted now, within a snapshot's budget of memory."""
        if self.moment is None:
            return PY_SSIZE_T_MAX
        with self.lock:
            return PY_SSIZE_T_MAX if self.moment is None else self.moment.most_inserts()

    def can_spare(self, int64_t rows, bint whole):
        """Whether changing so many scattered rows is within that budget; negative asks of `clear`.

        `whole` says that their data changes, and not only their status and priority.
        """
        cdef Change change = CLEAR if rows < 0 else REWRITE if whole else MARK
        if self.moment is None:
            return True
        with self.lock:
            return self.moment is None or self.moment.allows(change, rows)

    cdef int wait_for_room(self, Change change, int64_t rows) except -1:
        while self.moment is not None and self.moment.thread != this_thread():
            if self.moment.allows(change, rows):
                break
            self.pause()
        return 0

    cdef int wait_for_thaw(self) except -1:
        while self.moment is not None:
            if self.moment.is_being_written and self.moment.thread == this_thread():
                raise RuntimeError("this thread is in the middle of saving this buffer.")
            self.pause()
        return 0

    cdef int pause(self) except -1:
        """Let others have the lock for a moment."""
        self.lock.release()
        try:
            time.sleep(0.001)
        finally:
            self.lock.acquire()
        return 0

    def freeze(self):
        """Return the present state for `save`, once any earlier one has been thawed."""
        cdef Moment moment = Moment()
        moment.locked = functools.partial(self.call_frozen, moment)
        moment.thread = this_thread()
        with self.lock:
            self.wait_for_thaw()
            self.check_owner()
            self.tidy()
            moment.is_on_disk = self.space.folder is not None
            if self.storage.blobs is not None:
                moment.stored_bytes = self.storage.blobs.heap.held_bytes
                moment.values["unheld"] = self.storage.blobs.heap.unheld_bytes()
            description = self.description()
            moment.header = {"schema": description["schema"], "inferred": description["inferred"]}
            try:
                self.ledger.freeze(moment, self.storage.most_hidden)
                if self.checker.schema is not None:
                    self.storage.freeze(moment)
            except BaseException:
                self.drop_moment()
                raise
            self.moment = moment
        return moment

    def call_frozen(self, Moment moment, function, *args):
        with self.lock:
            if moment is not self.moment:
                refuse()
            return function(*args)

    def save(self, Moment moment not None, begin):
        """Give `begin` the header's entries and counts, and write to the stream that it returns."""
        with self.lock:
            if moment is not self.moment:
                refuse()
            moment.thread, moment.is_being_written = this_thread(), True
        counts = self.storage.counts(moment)
        runs = self.ledger.saved_runs(moment, counts["stored"])
        if len(runs):
            counts["runs"] = len(runs)
        stream = begin(moment.header, counts)
        self.ledger.save(moment, stream, counts["stored"], runs)
        if moment.header["schema"] is not None:
            self.storage.save(moment, counts, stream)
        return stream

    def thaw(self, Moment moment not None):
        """End a freeze, unless it has ended."""
        with self.lock:
            if moment is self.moment:
                self.drop_moment()
        moment.end()

    cdef void drop_moment(self) noexcept:
        self.ledger.thaw()
        self.storage.thaw()
        self.moment = None

    def load(self, header, sections):
        """Fill an empty buffer, after `measure`. If the sections are refused, it stays empty."""
        if header["schema"] is not None:
            self.adopt(self.saved_schema(header))
        with self.lock:
            self.wait_for_thaw()
            self.check_owner()
            if self.ledger.held:
                raise ValueError("a snapshot loads only into an empty buffer. Clear it first.")
            if self.ledger.ring.filled:  # or else clearing would only touch unused memory
                self.forget()
            self.indexes = None
            try:
                self.ledger.load(header, sections)
                if self.checker.schema is not None:
                    self.storage.load(header, sections)
            except BaseException:
                self.forget()
                raise
            self.ledger.load_counters(header)
            self.repeats_parent = False


cdef tuple as_paths(compress):
    if isinstance(compress, str) or not isinstance(compress, (list, tuple, set, frozenset)):
        raise TypeError(f"compress must be a list of fields, such as ['obs'], not {compress!r:.100}.")
    paths = [(name,) if isinstance(name, str) else name for name in compress]
    for path in paths:
        if not (isinstance(path, (list, tuple)) and path and all([isinstance(k, str) for k in path])):
            raise TypeError(f"compress names a field, or a tuple of nested keys, not {path!r:.100}.")
    return tuple(sorted({tuple(path) for path in paths}))


cdef Py_ssize_t as_burn_in(value) except -1:
    if type(value) is int and value == 0:
        return 0
    return check_count("burn_in", value, least=0, most=INT32_MAX)


def check_key(by):
    """Return a field's name or path as plain strings, whose hashing runs no caller's code."""
    if isinstance(by, str):
        return by if type(by) is str else str.__str__(by)
    if isinstance(by, (tuple, list)) and by and all([isinstance(key, str) for key in by]):
        return tuple([str.__str__(key) for key in by])
    raise TypeError(
        f"by must be a field's name, or a tuple of keys for a nested one, not {by!r:.100}."
    )


def weigh(masses, double beta):
    """Return the importance weights of a batch whose rows were drawn with these masses."""
    cdef cnp.ndarray values = np.ascontiguousarray(masses, np.float64)
    return weights_of(values, values.size, beta).reshape(np.shape(masses))


cdef cnp.ndarray weights_of(cnp.ndarray masses, Py_ssize_t count, double beta):
    cdef cnp.ndarray result = empty(count, cnp.NPY_FLOAT)
    cdef float* weights = <float*>cnp.PyArray_DATA(result)
    cdef double least = INFINITY
    cdef Py_ssize_t index
    if masses is None:
        for index in range(count):
            weights[index] = 1
        return result
    cdef const double* values = doubles(masses)
    # Dividing (N * P) ** -beta by the batch's largest cancels N and the total mass.
    for index in range(count):
        least = min(least, values[index])
    for index in range(count):
        weights[index] = 0 if values[index] == INFINITY else <float>pow(least / values[index], beta)
    return result


cdef Py_ssize_t as_size(str what, value) except -1:
    """`check_count` for a number of rows, without the call when it is plainly fine."""
    if type(value) is int and 1 <= value <= INT32_MAX:
        return value
    return check_count(what, value, most=INT32_MAX)


cdef int check_skip(Ledger ledger, count) except -1:
    if not 0 <= count <= LARGEST_ID - ledger.next_id:
        raise ValueError(f"cannot skip {count} ids: they must rise, and stay below 2**62.")
    return 0


cdef void patch(BufferStorage storage, const int64_t* ids, Rows rows) noexcept nogil:
    cdef Py_ssize_t row
    cdef int64_t slot
    for row in range(rows.count):
        slot = -1 if ids[row] == -1 else storage.ledger.slot_to_change(ids[row])
        if slot >= 0:
            storage.patch(slot, rows, row)
