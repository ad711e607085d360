"""The buffer of independent rows."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from rbcore._buffer cimport Buffer, check_beta, empty, integers
from rbcore._primitives.slotset cimport size_of
from rbcore._rows.schema cimport Rows, Schema
from rbcore._store.groups cimport NONE, WHOLE
from rbcore._store.indexes cimport Indexes
from rbcore._store.ledger cimport GONE, Ledger
from rbcore._store.runs cimport Runs
from rbcore._store.storage cimport RowStorage, Storage

import numpy as np

from rbcore._batch import Batch
from rbcore._buffer import LARGEST_COUNT
from rbcore._errors import NotEnoughData
from rbcore._rows.casting import as_count

cnp.import_array()


@cython.auto_pickle(False)
cdef class ReplayBuffer(Buffer):
    # A compiled class has no signature for help(), unless its docstring starts in this form.
    """ReplayBuffer(capacity, *, sampler=None, schema=None, max_uses=None, seed=None)\n--\n
    Holds the newest `capacity` rows, less those deleted. Threads may share it.

    A row is a dict of numbers, arrays and more such dicts.

    Args:
        capacity: the most rows that it holds.
        sampler: how rows are drawn; `Uniform()` by default.
        schema: each field's dtype, or its dtype and shape, as in
            `{"obs": ("float32", (4,)), "done": "bool"}`. By default the first row sets it.
        max_uses: remove a row once it has been drawn this often.
        seed: the same seed and calls give the same batches.
    """

    def __init__(self, capacity, *, sampler=None, schema=None, max_uses=None, seed=None):
        self.start("rows", capacity, sampler, schema, max_uses, seed)

    cdef Storage new_storage(self, Schema schema):
        return RowStorage(schema, self.ledger)

    def add(self, row, *, priority=None):
        """Copy one row in, and return its id.

        Raises:
            SchemaError: the row does not fit the schema.
            ValueError: the priority is negative, NaN or infinite.
        """
        return self.insert(self.read(row, priority, None, True), 0, 0, 1)

    def extend(self, columns, *, priorities=None):
        """Copy in a batch, whose fields have a leading axis of rows, and return its ids.

        It goes in whole or not at all, and raises what `add` does.
        """
        return self.insert_all(self.read(columns, priorities, None, False))

    def sample_windows(
        self, batch_size, *, length, by, bint pad=False, double beta=0.4, bint replace=True
    ):
        """Draw runs of consecutive rows of one group, as arrays of `[batch_size, length, ...]`.

        A window never spans a deleted row, and the sampler draws it as it would its first row.
        `ids` and `mask` are `[batch_size, length]`, and `weights` is `[batch_size]`. Under
        `max_uses`, each of its rows counts as used. The first call builds an index.

        Args:
            batch_size: how many windows.
            length: the rows in each.
            by: the integer field whose value a group shares; a tuple of keys if it is nested.
            pad: let a window start at any row. If it runs out, it ends in zeros, where `mask` is
                false and `ids` are -1.
            beta: as for `sample`.
            replace: if false, no two windows start at the same row. They may still overlap.

        Raises:
            NotEnoughData: too few windows can be drawn. Nothing is changed.
            SchemaError: `by` is not an integer field.
        """
        batch_size = as_count("batch_size", batch_size, LARGEST_COUNT)
        length = as_count("length", length, LARGEST_COUNT)
        return self.draw_runs(batch_size, length, as_key(by), pad, beta, replace)

    def sample_groups(self, count, *, by, double beta=0.4, bint replace=True):
        """Draw a list of batches, each with the rows that one group holds now, in the order added.

        The sampler draws a group as it would the oldest of those rows, whatever the group's size.
        The arguments and errors are those of `sample_windows`.
        """
        count = as_count("count", count, LARGEST_COUNT)
        return self.draw_runs(count, WHOLE, as_key(by), False, beta, replace)

    def _can_sample_windows(self, batch_size, length, by, bint pad, bint replace):
        batch_size = as_count("batch_size", batch_size, LARGEST_COUNT)
        length = as_count("length", length, LARGEST_COUNT)
        return self.can_draw_runs(batch_size, length, as_key(by), pad, replace)

    def _can_sample_groups(self, count, by, bint replace):
        count = as_count("count", count, LARGEST_COUNT)
        return self.can_draw_runs(count, WHOLE, as_key(by), False, replace)

    cdef Runs plan(self, Py_ssize_t count, Py_ssize_t length, by, bint pad, bint replace):
        if self.indexes is None:
            self.indexes = Indexes(self.storage, self.sampler)
        return Runs(self.indexes.groups_by(by), count, length, pad, replace)

    cdef bint can_draw_runs(self, count, length, by, bint pad, bint replace) except -1:
        with self.lock:
            if self.storage is None:
                return False
            return self.plan(count, length, by, pad, replace).is_possible()

    cdef object draw_runs(self, count, length, by, bint pad, double beta, bint replace):
        cdef Runs runs
        cdef int64_t available = 0
        drawn = None
        check_beta(beta)
        with self.lock:
            if self.storage is not None:
                runs = self.plan(count, length, by, pad, replace)
                available = size_of(runs.selector.drawable)
                drawn = self.try_runs(runs, beta)
        if drawn is not None:
            return drawn
        what = "groups" if length == WHOLE else f"windows of {length}"
        message = f"cannot draw {count} {what} by {by!r}{'' if replace else ' without replacement'}"
        message += f": the buffer holds {len(self)} rows, in which {available} can be drawn"
        if available and self.max_uses:
            message += f", and each row can be drawn only max_uses={self.max_uses} times"
        hint = "" if pad or length == WHOLE else ", or pass pad=True"
        raise NotEnoughData(f"{message}. Add more rows first{hint}.")

    cdef object try_runs(self, Runs runs, double beta):
        """Return what was drawn, or else None with nothing changed."""
        cdef cnp.ndarray weights
        drawn = None
        try:
            if runs.choose():
                weights = empty(runs.count, cnp.NPY_FLOAT)
                self.ledger.weigh(runs.masses, <float*>cnp.PyArray_DATA(weights), runs.count, beta)
                if runs.length == WHOLE:
                    drawn = self.fetch_groups(runs, weights)
                else:
                    drawn = self.fetch_windows(runs, weights)
        finally:
            if drawn is None:
                runs.undo()
            else:
                runs.keep()
                self.indexes.follow_removals(runs.slots, runs.spent)
        return drawn

    cdef object fetch_windows(self, Runs runs, cnp.ndarray weights):
        cdef cnp.npy_intp[2] shape = [runs.count, runs.length]
        cdef Rows batch = self.storage.outputs.allocate(runs.count, runs.length)
        cdef cnp.ndarray ids = cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)
        cdef cnp.ndarray mask = cnp.PyArray_EMPTY(2, shape, cnp.NPY_BOOL, 0)
        cdef uint8_t* is_row = <uint8_t*>cnp.PyArray_DATA(mask)
        cdef int64_t* values = integers(ids)
        cdef Py_ssize_t index
        self.fetch(runs.slots, batch)
        memcpy(values, runs.slots, runs.size * sizeof(int64_t))
        self.ledger.to_ids(values, runs.size)
        for index in range(runs.size):
            is_row[index] = runs.slots[index] != NONE
            if not is_row[index]:
                values[index] = -1
        return Batch(self.storage.arrange(batch), ids, weights, mask)

    def _requeue(self):
        """For a queue: add the undrawn rows again, in order and under new ids, to free the slots
        of drawn rows between them. Return whether there were any such slots.
        """
        cdef RowStorage storage = <RowStorage>self.storage
        cdef Ledger ledger = self.ledger
        cdef Py_ssize_t count, index
        with self.lock:
            slots = np.roll(np.arange(ledger.ring.filled), -ledger.ring.head)
            # Deleted rows come along, so that no window closes over their gap.
            slots = slots[ledger.own_arrays["uses"][slots] == 0]
            count = len(slots)
            if count == ledger.ring.filled:
                return False
            deleted = np.flatnonzero(ledger.own_arrays["status"][slots] == GONE)
            rows, owners = storage.row_array[slots], storage.owner_array[slots]
            self.indexes = None
            ledger.clear()
            storage.row_array[:count], storage.owner_array[:count] = rows, owners
            if count:
                ledger.append(count, NULL)
            for index in deleted:
                ledger.remove(index)
        return True

    cdef list fetch_groups(self, Runs runs, cnp.ndarray weights):
        cdef Py_ssize_t index, size, start = 0
        cdef cnp.ndarray ids
        cdef Rows batch
        batches = []
        for index in range(runs.count):
            size = runs.ends[index] - start
            batch = self.storage.allocate(size)
            self.fetch(runs.slots + start, batch)
            ids = empty(size, cnp.NPY_INT64)
            memcpy(integers(ids), runs.slots + start, size * sizeof(int64_t))
            self.ledger.to_ids(integers(ids), size)
            row_weights = np.full(size, weights[index], np.float32)
            batches.append(Batch(self.storage.arrange(batch), ids, row_weights))
            start += size
        return batches


cdef object as_key(by):
    """Return a field's name or path as plain strings, so that no caller's code runs on hashing."""
    if isinstance(by, str):
        return by if type(by) is str else str.__str__(by)
    if isinstance(by, (tuple, list)) and by and all([isinstance(key, str) for key in by]):
        return tuple([str.__str__(key) for key in by])
    raise TypeError(f"by must be a field's name, or a tuple of keys for a nested one, not {by!r}.")
