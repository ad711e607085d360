"""What all buffers of arrays share.

Each call checks its input first, and then holds the lock for the change alone. So no code of the
caller's runs under the lock, and a call that fails has changed nothing.
"""

cimport cython
cimport numpy as cnp

from rbcore._primitives.kernels cimport LARGE_COPY
from rbcore._primitives.slotset cimport size_of
from rbcore._rows.chunks cimport read_chunk
from rbcore._rows.schema cimport read_integers, read_priorities
from rbcore._store.ledger cimport HIDDEN

import logging

import numpy as np

from rbcore._batch import Batch
from rbcore._errors import NotEnoughData, SchemaError
from rbcore._rows.casting import as_count
from rbcore._rows.fields import infer_schema
from rbcore._samplers.base import Sampler
from rbcore._samplers.uniform import Uniform

cnp.import_array()

LARGEST_COUNT = 2**31 - 1
LARGEST_ID = 2**62
NO_GROUPS = (
    "a TransitionBuffer draws single transitions. For windows or groups, store the steps in a "
    "ReplayBuffer, with an integer field such as 'episode'."
)
BROKEN_EPISODES = (
    "most steps added to a TransitionBuffer do not follow on: their obs is not their stream's "
    "previous next_obs. Each such step starts an episode, which cuts n-step returns and frame "
    "stacks short. Give each environment its own stream=, and copy an observation before the "
    "environment overwrites it."
)

_log = logging.getLogger("rbcore")


@cython.auto_pickle(False)
cdef class Buffer:
    cdef int start(self, str kind, capacity, sampler, schema, max_uses, seed) except -1:
        if self.ledger is not None:
            raise TypeError("a buffer cannot be initialised twice. Make a new one.")
        capacity = as_count("capacity", capacity, LARGEST_COUNT)
        max_uses = 0 if max_uses is None else as_count("max_uses", max_uses, LARGEST_COUNT)
        self.kind = kind
        self.sampler = Uniform() if sampler is None else sampler
        if not isinstance(self.sampler, Sampler):
            raise TypeError(f"sampler must be one such as rbcore.Prioritized(), not {sampler!r}.")
        self.ledger = Ledger(capacity, self.sampler._selector(capacity), max_uses, seed)
        if schema is not None:
            self.adopt(Schema(kind, schema, False))
        return 0

    cdef Storage new_storage(self, Schema schema):
        raise NotImplementedError

    cdef int adopt(self, Schema schema) except -1:
        cdef Storage storage = self.new_storage(schema)
        with self.lock:
            # Another thread's first row may have come first.
            if self.storage is None:
                self.storage = storage
        return 0

    cdef Rows read(self, data, priorities, streams, bint single):
        cdef double limit = self.ledger.selector.priority_limit
        cdef Schema schema
        cdef Rows rows
        if self.storage is None:
            schema = Schema(self.kind, infer_schema(self.kind, data, columns=not single), True)
            rows = schema.read(data, priorities, streams, single, limit)
            if rows.count == 0:
                return rows
            self.adopt(schema)
        return self.storage.schema.read(data, priorities, streams, single, limit)

    cdef int64_t insert(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop
    ) except -1:
        cdef int64_t first_id
        cdef bint broken = False
        with self.lock:
            first_id = self.ledger.next_id
            if (stop - start) * rows.schema.row_bytes >= LARGE_COPY:
                with nogil:
                    broken = self.storage.store(rows, owner, start, stop)
            elif start < stop:
                broken = self.storage.store(rows, owner, start, stop)
            if self.indexes is not None:
                self.indexes.follow_insert(stop - start)
        if broken:
            _log.warning(BROKEN_EPISODES)
        return first_id

    cdef object insert_all(self, Rows rows):
        cdef cnp.ndarray ids = empty(rows.count, cnp.NPY_INT64)
        cdef int64_t* values = integers(ids)
        cdef int64_t index, count = rows.count, first_id = self.insert(rows, 0, 0, count)
        for index in range(count):
            values[index] = first_id + index
        return ids

    cdef int fetch(self, const int64_t* slots, Rows batch) except -1:
        if batch.count * self.storage.outputs.row_bytes >= LARGE_COPY:
            with nogil:
                self.storage.fetch(slots, batch)
        else:
            self.storage.fetch(slots, batch)
        return 0

    def __len__(self):
        with self.lock:
            return self.ledger.held

    def __repr__(self):
        return f"<{type(self).__name__}: {len(self):,} of {self.capacity:,} rows, {self.sampler!r}>"

    def __reduce__(self):
        raise TypeError("a buffer cannot be pickled or copied. Share it through rbcore.service.")

    @property
    def capacity(self):
        return self.ledger.ring.capacity

    @property
    def max_uses(self):
        return self.ledger.max_uses or None

    @property
    def stale_updates(self):
        """How many updates and deletions named a row that had gone."""
        return self.ledger.stale_updates

    @property
    def schema(self):
        """The fields, in the form that `schema=` takes; None until they are known."""
        return None if self.storage is None else self.storage.schema.export()

    def sample(self, batch_size, *, double beta=0.4, bint replace=True):
        """Draw a batch. Its weights are `(N * P) ** -beta`, divided by the largest.

        With replacement, one row is enough for any batch, unless `max_uses` would be passed.

        Raises:
            NotEnoughData: too few rows can be drawn.
        """
        cdef Py_ssize_t count = as_count("batch_size", batch_size, LARGEST_COUNT)
        cdef bint possible
        check_beta(beta)
        if self.storage is None:
            raise self.shortage(count, replace)
        cdef Rows batch = self.storage.allocate(count)
        cdef cnp.ndarray ids = empty(count, cnp.NPY_INT64)
        cdef cnp.ndarray masses = empty(count, cnp.NPY_DOUBLE)
        cdef cnp.ndarray weights = empty(count, cnp.NPY_FLOAT)
        with self.lock:
            possible = self.ledger.can_draw(count, replace)
            if possible:
                self.ledger.draw(integers(ids), doubles(masses), count, replace)
                self.fetch(integers(ids), batch)
                if self.indexes is not None and self.ledger.max_uses:
                    self.indexes.follow_removals(integers(ids), count)
                self.ledger.to_ids(integers(ids), count)
        if not possible:
            raise self.shortage(count, replace)
        self.ledger.weigh(doubles(masses), <float*>cnp.PyArray_DATA(weights), count, beta)
        return Batch(self.storage.arrange(batch), ids, weights)

    cdef object shortage(self, Py_ssize_t count, bint replace):
        held, drawable = len(self), self._drawable
        message = f"cannot draw {count} rows{'' if replace else ' without replacement'}: "
        message += f"the buffer holds {held}"
        if drawable < held:
            message += f", of which {held - drawable} have a priority of zero or a lost frame"
        if replace and drawable and self.max_uses:
            message += f", and each can be drawn only max_uses={self.max_uses} times"
        return NotEnoughData(f"{message}. Add more rows first.")

    def sample_windows(self, batch_size, **options):
        """Raise `TypeError`: only a `ReplayBuffer` has windows."""
        raise TypeError(NO_GROUPS)

    def sample_groups(self, count, **options):
        """Raise `TypeError`: only a `ReplayBuffer` has groups."""
        raise TypeError(NO_GROUPS)

    def update_priorities(self, ids, priorities):
        """Give rows new priorities. Ids that have gone are counted in `stale_updates`.

        Raises:
            ValueError: a priority is negative, NaN or infinite. Nothing is changed.
        """
        cdef cnp.ndarray rows = read_integers("ids", ids)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(rows)
        cdef double limit = self.ledger.selector.priority_limit
        cdef cnp.ndarray values = read_priorities(priorities, count, limit)
        with self.lock:
            count = self.ledger.prioritize(integers(rows), doubles(values), count)
            if self.indexes is not None and self.ledger.selector.weighted:
                self.indexes.follow_priorities(integers(rows), doubles(values), count)

    def get(self, ids):
        """Return these rows as `sample` would, with weights of 1. This does not count as a use.

        Raises:
            KeyError: a row has gone, or a frame of its stack has.
        """
        cdef cnp.ndarray wanted = read_integers("ids", ids).reshape(-1)
        cdef Py_ssize_t index, count = len(wanted)
        cdef cnp.ndarray slots = empty(count, cnp.NPY_INT64)
        cdef int64_t slot
        weights = np.ones(count, np.float32)
        if self.storage is None:
            if count:
                raise KeyError(f"row {wanted[0]} is not in the buffer")
            return Batch({}, wanted, weights)
        cdef Rows batch = self.storage.allocate(count)
        with self.lock:
            for index in range(count):
                integers(slots)[index] = slot = self.ledger.slot_of(integers(wanted)[index])
                if slot < 0:
                    raise KeyError(f"row {wanted[index]} is not in the buffer")
                if self.ledger.status[slot] == HIDDEN:
                    raise KeyError(f"row {wanted[index]} needs a frame that has been overwritten")
            self.fetch(integers(slots), batch)
        return Batch(self.storage.arrange(batch), wanted, weights)

    def update(self, ids, columns):
        """Overwrite some or all fields of these rows. Ids that have gone count as stale.

        Raises:
            SchemaError: a column does not fit. Nothing is changed.
        """
        cdef cnp.ndarray targets = read_integers("ids", ids)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(targets)
        cdef Storage storage = self.storage
        cdef Rows rows
        if storage is None:
            with self.lock:
                self.ledger.stale_updates += count
            return
        rows = storage.schema.read_some(columns, count)
        storage.check_patch(rows)
        with self.lock:
            if count * storage.schema.row_bytes >= LARGE_COPY:
                with nogil:
                    patch(storage, integers(targets), rows)
            else:
                patch(storage, integers(targets), rows)
            if self.indexes is not None:
                self.indexes.follow_update(integers(targets), rows)

    def delete(self, ids):
        """Remove these rows. Ids that have gone are counted in `stale_updates`."""
        cdef cnp.ndarray targets = read_integers("ids", ids)
        cdef Py_ssize_t count
        with self.lock:
            count = self.ledger.delete(integers(targets), cnp.PyArray_SIZE(targets))
            if self.indexes is not None:
                self.indexes.follow_removals(integers(targets), count)

    def clear(self):
        """Forget all rows, priorities and open episodes. The schema stays, and ids go on rising."""
        with self.lock:
            self.indexes = None
            self.ledger.clear()
            if self.storage is not None:
                self.storage.clear()

    def save(self, path):
        """Write a snapshot for `rbcore.load`, into a folder that exists.

        Raises:
            OSError: it cannot be written. An earlier snapshot at `path` is still whole.
        """
        from rbcore._snapshot import save  # which imports the buffers

        save(self, path)

    # The rest is for the service and for snapshots.

    @property
    def _drawable(self):
        with self.lock:
            return size_of(self.ledger.selector.drawable)

    @property
    def _next_id(self):
        with self.lock:
            return self.ledger.next_id

    def _can_sample(self, int64_t batch_size, bint replace):
        with self.lock:
            return self.ledger.can_draw(batch_size, replace)

    def _can_sample_windows(self, batch_size, length, by, pad, replace):
        raise TypeError(NO_GROUPS)

    def _can_sample_groups(self, count, by, replace):
        raise TypeError(NO_GROUPS)

    def _layout(self):
        """Return, as plain data, what a `ChunkBuilder` needs in order to write to this buffer."""
        cdef Storage storage = self.storage
        return {
            "kind": self.kind,
            "schema": None if storage is None else storage.schema.export(),
            "inferred": storage is None or storage.schema.inferred,
            "priority_limit": self.ledger.selector.priority_limit,
        }

    def _adopt(self, schema):
        """Take the schema that a writer inferred, unless there is one, and return the layout."""
        if self.storage is None:
            self.adopt(Schema(self.kind, schema, True))
        return self._layout()

    def _prepare(self, columns, priorities=None, stream=None):
        return self.read(columns, priorities, stream, False)

    def _read_chunk(self, chunk):
        if self.storage is None:
            raise SchemaError("the buffer has no schema yet, so it cannot read packed rows.")
        return read_chunk(self.storage.layout, chunk, self.ledger.selector.priority_limit)

    def _insert(self, Rows rows not None, int64_t owner, Py_ssize_t start, Py_ssize_t stop):
        """Add some checked rows for a writer, and return the first id. Local calls are writer 0."""
        rows.check_range(None if self.storage is None else self.storage.schema, start, stop)
        return self.insert(rows, owner, start, stop)

    def _close_owner(self, int64_t owner):
        """End a writer's open episodes as truncated."""
        with self.lock:
            if self.storage is not None:
                self.storage.close_owner(owner)

    def _skip_ids(self, count):
        """Raise the id of every row, held or still to come, so that earlier ids go stale."""
        with self.lock:
            if not 0 <= count <= LARGEST_ID - self.ledger.next_id:
                raise ValueError(f"cannot skip {count} ids: they must rise, and stay below 2**62.")
            self.ledger.next_id += count

    def _with_state(self, visit):
        """Call `visit` with the whole state, as numbers and live arrays, while nothing changes."""
        with self.lock:
            stored = {} if self.storage is None else self.storage.state()
            return visit(self.ledger.state() | stored)

    def _load(self, fill):
        """Let `fill` write into an empty buffer's arrays, and take on the state that it returns.

        The state is trusted. If `fill` raises, the buffer stays empty.
        """
        with self.lock:
            if self.ledger.held:
                raise ValueError("a snapshot loads only into an empty buffer. Clear it first.")
            self.indexes = None
            if self.ledger.ring.filled:
                self.ledger.clear()
                self.storage.clear()
            state = fill({} if self.storage is None else self.storage.room())
            self.ledger.restore(state)
            if self.storage is not None:
                self.storage.restore(state)  # NumPy skips copying an array onto itself


cdef void patch(Storage storage, const int64_t* ids, Rows rows) noexcept nogil:
    cdef Py_ssize_t row
    cdef int64_t slot
    for row in range(rows.count):
        slot = storage.ledger.slot_to_change(ids[row])
        if slot >= 0:
            storage.patch(slot, rows, row)
