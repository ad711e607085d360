"""The public buffers of arrays. Each call checks its input, and then asks the core."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from rbcore._core cimport Core, as_burn_in, as_size, empty, integers, weights_of
from rbcore._rows.schema cimport Rows
from rbcore._store.groups cimport WHOLE
from rbcore._store.storage cimport BufferStorage

import numpy as np

from aionet._internal import check_count
from rbcore._batch import Batch
from rbcore._core import NO_GROUPS
from rbcore._rows.casting import flat_columns, flat_priorities
from rbcore._store.episodes import StepStorage
from rbcore._store.records import RowStorage

cnp.import_array()


@cython.auto_pickle(False)
cdef class ArrayBuffer:
    """What `ReplayBuffer` and `TransitionBuffer` share."""

    cdef object __weakref__
    cdef readonly Core _core  # all that the service and the snapshots use

    cdef int start(self, BufferStorage storage, tuple settings) except -1:
        if self._core is not None:
            raise TypeError("a buffer cannot be initialised twice. Make a new one.")
        self._core = Core(storage, *settings)
        return 0

    cdef int64_t add_one(self, row, priority, stream) except -1:
        return self._core.insert(self._core.read(row, priority, stream, True), 0, 0, 1, True)

    cdef object add_many(self, columns, priorities, stream):
        cdef Rows rows = self._core.read(columns, priorities, stream, False)
        cdef cnp.ndarray ids = empty(rows.count, cnp.NPY_INT64)
        cdef int64_t* values = integers(ids)
        cdef int64_t index, count = rows.count
        cdef int64_t first_id = self._core.insert(rows, 0, 0, count, True)
        for index in range(count):
            values[index] = first_id + index
        return ids

    def __len__(self):
        return self._core.count_held()

    def __repr__(self):
        return f"<{type(self).__name__}: {len(self):,} of {self.capacity:,} rows, {self.sampler!r}>"

    def __reduce__(self):
        from rbcore._snapshot.pickling import reduce  # which imports the buffers

        return reduce(self)

    @property
    def capacity(self):
        return self._core.ledger.ring.capacity

    @property
    def max_uses(self):
        return self._core.ledger.max_uses or None

    @property
    def sampler(self):
        return self._core.ledger.sampler

    @property
    def stale_updates(self):
        """How many updates and deletions named a row that had gone."""
        return self._core.ledger.stale_updates

    @property
    def schema(self):
        """The fields, in the form that `schema=` takes; None until they are known."""
        return self._core.description()["schema"]

    def sample(self, batch_size, *, double beta=0.4, bint replace=True):
        """Draw a `Batch` with the buffer's sampler.

        Args:
            batch_size: how many rows.
            beta: with `Prioritized`, the batch's weights are `(N * P) ** -beta`, divided by the
                largest in the batch. `N` is the number of rows, and `P` the chance of each.
            replace: whether a row may come more than once. One row is then enough for any batch,
                unless `max_uses` would be passed.

        Raises:
            NotEnoughData: too few rows can be drawn. Nothing is changed.
        """
        cdef Py_ssize_t count = as_size("batch_size", batch_size)
        check_beta(beta)
        columns, ids, masses, _ = self._core.draw_rows(count, replace, True)
        return Batch(columns, ids, weights_of(masses, count, beta))

    def sample_windows(
        self, batch_size, *, length, by=None, bint pad=False, double beta=0.4, bint replace=True,
        stride=1, burn_in=0,
    ):
        """Draw runs of consecutive rows, as arrays of `[batch_size, burn_in + length, ...]`.

        A window never spans a deleted row, and the sampler draws it as it would its first row after
        the burn-in. `ids` and `mask` have the first two axes, and `weights` the first. A variable
        field is flat, window after window. The first call builds an index.

        Args:
            batch_size: how many windows.
            length: the rows in each, after the burn-in. Under `max_uses`, these count as used.
            by: in a `ReplayBuffer`, the integer field whose value an episode's rows share, or a
                tuple of keys if it is nested. A `TransitionBuffer` knows its episodes.
            pad: let a window start at any row. If it runs out, it ends in zeros, where `mask` is
                false and `ids` are -1.
            beta: as for `sample`.
            replace: if false, no two windows start at the same row. They may still overlap.
            stride: windows start only at every nth row of an episode, counted from the oldest that
                it had when this stride was first used.
            burn_in: how many earlier rows come first. Those that are not there are padding too.

        Raises:
            NotEnoughData: too few windows can be drawn. Nothing is changed.
            SchemaError: `by` is not an integer field.
        """
        cdef Py_ssize_t count = as_size("batch_size", batch_size)
        cdef Py_ssize_t rows = as_size("length", length)
        check_beta(beta)
        columns, ids, masses, mask = self._core.draw_runs(
            count, rows, by, pad, replace, True, None, as_size("stride", stride), as_burn_in(burn_in)
        )
        return Batch(columns, ids, weights_of(masses, count, beta), mask)

    def sample_groups(self, count, **options):
        """Raise `TypeError`: only a `ReplayBuffer` has groups. Use `sample_windows`.

        Args:
            count, options: ignored.
        """
        raise TypeError(NO_GROUPS)

    def update_priorities(self, ids, priorities):
        """Give rows new priorities. Ids that have gone are counted in `stale_updates`.

        Args:
            ids: of any shape. -1, as in a window's padding, is passed over.
            priorities: one for each id, or one for all.

        Raises:
            ValueError: a priority is negative, NaN or infinite. Nothing is changed.
        """
        if not is_flat(ids):
            ids, priorities = flat_priorities(ids, priorities)
        self._core.set_priorities(ids, priorities, True)

    def ids(self):
        """Return the ids of the rows that are held, oldest first."""
        return self._core.ids()

    def priorities(self, ids):
        """Return these rows' priorities, to within rounding; 1 under a sampler that ignores them.

        Args:
            ids: one id, or a sequence of them.

        Raises:
            KeyError: a row has gone.
        """
        return self._core.priorities(ids)

    def scan(self, batch_size=4096):
        """Yield the rows as they were added, oldest first, in batches. It uses no row up.

        Rows that come after this call, or go before their turn, are left out. A `TransitionBuffer`
        gives single steps, with `batch.streams`. There, an episode that broke off shows as
        truncated, and a step that was both terminated and truncated shows as terminated. The
        streams of a server's client have that writer's number added, times `2**32`.

        Args:
            batch_size: the most rows in a batch.

        Raises:
            ValueError: `batch_size` is below 1.
        """
        return scanned(self._core, self._core.ids(), as_size("batch_size", batch_size))

    def get(self, ids):
        """Return these rows as `sample` would, with weights of 1. This does not count as a use.

        Args:
            ids: a sequence of ids.

        Raises:
            KeyError: a row has gone, or a frame of its stack has.
        """
        ids = self._core.checker.ids(ids)
        return Batch(self._core.get(ids), ids, weights_of(None, len(ids), 0))

    def update(self, ids, columns):
        """Overwrite some or all fields of these rows. Ids that have gone count as stale.

        Args:
            ids: of any shape. -1, as in a window's padding, is passed over.
            columns: the new values, whose first axes are those of `ids`.

        Raises:
            SchemaError: a column does not fit. Nothing is changed.
        """
        if not is_flat(ids):
            ids, columns = flat_columns(ids, columns)
        self._core.update(ids, columns, True)

    def delete(self, ids):
        """Remove these rows. Ids that have gone are counted in `stale_updates`.

        Args:
            ids: one id, or a sequence of them.

        Raises:
            TypeError: `ids` are not integers. Nothing is changed.
        """
        self._core.delete(ids, True)

    def clear(self):
        """Forget all rows, priorities and open episodes. The schema stays, and ids go on rising."""
        self._core.clear(True)

    def reseed(self, seed):
        """Start the generator again. Call it in each child process that has a seeded buffer.

        Args:
            seed: a non-negative integer, as for `seed=`, or None for one from the system.

        Raises:
            TypeError, ValueError: `seed` is no such integer.
        """
        self._core.reseed(seed)

    def save(self, path):
        """Write a snapshot for `rbcore.load`.

        It holds one moment's state, while other threads go on using the buffer. Their changes wait
        only if keeping that state would take more than a fifth as much memory again. Two saves of
        one buffer take turns.

        Args:
            path: the file to write, in a folder that exists.

        Raises:
            OSError: it cannot be written. An earlier snapshot at `path` is still whole.
        """
        from rbcore._snapshot import save  # which imports the buffers

        save(self, path)


@cython.auto_pickle(False)
cdef class ReplayBuffer(ArrayBuffer):
    # A compiled class has no signature for help(), unless its docstring starts in this form.
    """ReplayBuffer(capacity, *, sampler=None, schema=None, max_uses=None, seed=None, \
capacity_bytes=None, compress=(), storage_dir=None)\n--\n
    Holds the newest `capacity` rows, less those deleted. Threads may share it.

    A row is a dict of numbers, arrays, `str`, `bytes` and more such dicts. Each row gets an int64
    id. Ids rise, and are never used again.

    Args:
        capacity: the most rows that it holds.
        sampler: how rows are drawn; `Uniform()` by default.
        schema: each field's dtype, or its dtype and shape, as in
            `{"obs": ("float32", (4,)), "done": "bool"}`. A first axis of `None` may have any
            length. An entry may also be `str`, `bytes` or a Gymnasium space. By default the first
            row sets it.
        max_uses: remove a row once it has been drawn this often.
        seed: the same seed and calls give the same batches. Without one, a copy in a child process
            draws batches of its own; with one, call `reseed` there.
        capacity_bytes: the most that the variable and compressed fields take. The oldest rows
            give way, and under a `Queue` writers wait.
        compress: the fields to compress, without loss. A tuple of keys names a nested one.
        storage_dir: an existing folder for scratch files that hold the rows, so that they may
            exceed memory. The files have no name, and go with the buffer.

    Raises:
        SchemaError: `schema` is not valid, or `compress` names no field of it.
        TypeError, ValueError: another argument is of the wrong type, or out of range.
        MemoryError: the system refuses that much memory.
        OSError: `storage_dir` cannot be used, or has no room.

    Example::

        import rbcore

        buffer = rbcore.ReplayBuffer(1000, sampler=rbcore.Prioritized())
        buffer.extend({"obs": [[0.0, 1.0], [2.0, 3.0]], "reward": [0.0, 1.0]})
        batch = buffer.sample(32)
        buffer.update_priorities(batch.ids, batch["reward"] + 0.1)
    """

    def __init__(
        self, capacity, *, sampler=None, schema=None, max_uses=None, seed=None, capacity_bytes=None,
        compress=(), storage_dir=None,
    ):
        settings = capacity, sampler, schema, max_uses, seed, capacity_bytes, compress, storage_dir
        self.start(RowStorage(), settings)

    def add(self, row, *, priority=None):
        """Copy one row in, and return its id.

        Args:
            row: a value for each field.
            priority: by default, the largest that any row has had, or 1 at first.

        Raises:
            SchemaError: the row does not fit the schema.
            ValueError: the priority is negative, NaN or infinite.
        """
        return self.add_one(row, priority, None)

    def extend(self, columns, *, priorities=None):
        """Copy in a batch, whose fields have a leading axis of rows, and return its ids.

        It goes in whole or not at all, and raises what `add` does.

        Args:
            columns: a dict of arrays or lists, a `pyarrow.Table`, a `DataFrame` or a `TensorDict`.
            priorities: one for each row, or one for all. The default is as for `add`.
        """
        return self.add_many(columns, priorities, None)

    def sample_groups(self, count, *, by, double beta=0.4, bint replace=True):
        """Draw a list of batches, each with the rows that one group holds now, in the order added.

        A group may be unfinished, or partly overwritten. The sampler draws it as it would the
        oldest of its rows, whatever its size. Under `max_uses`, all its rows count as used.

        Args:
            count: how many groups.
            by: the integer field whose value a group's rows share, or a tuple of keys if it is
                nested.
            beta: as for `sample`.
            replace: whether a group may come more than once.

        Raises:
            NotEnoughData: too few groups can be drawn. Nothing is changed.
            SchemaError: `by` is not an integer field.
        """
        cdef Py_ssize_t size = as_size("count", count)
        check_beta(beta)
        groups, masses = self._core.draw_runs(size, WHOLE, by, False, replace, True)
        return [
            Batch(columns, ids, np.full(len(ids), weight, np.float32))
            for (columns, ids), weight in zip(groups, weights_of(masses, size, beta))
        ]


@cython.auto_pickle(False)
cdef class TransitionBuffer(ArrayBuffer):
    """TransitionBuffer(capacity, *, n_step=1, gamma=0.99, frame_stack=1, sampler=None, \
schema=None, max_uses=None, seed=None, capacity_bytes=None, compress=(), storage_dir=None)\n--\n
    Takes single steps, stores each frame once, and gives n-step transitions of frame stacks.

    A step has `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated` and any extra
    fields. In a batch, `reward` is the discounted sum over up to `n_step` steps, `next_obs` is the
    observation after them, and `discount` replaces the flags, so that the target is
    `reward + discount * value(next_obs)`.

    A deleted step is never drawn, but its reward and frame still serve its neighbours. `update`
    can change a step's own reward, its action and its extra fields.

    Args:
        capacity: the most steps that it holds. Final observations use none of it.
        n_step: how many rewards to sum. An episode's end, or its newest step, stops the sum early.
        gamma: the discount for each step.
        frame_stack: if above 1, observations get a new leading axis, with the oldest frame first.
        schema: as for `ReplayBuffer`, but only extra fields may vary in length. It need not name
            `next_obs`, `reward` or the flags. A `reward` that it gives a shape is summed by element.
        sampler, max_uses, seed, capacity_bytes, compress, storage_dir: as for `ReplayBuffer`.
            `compress=["obs"]` covers `next_obs` too.

    Raises:
        ValueError: `gamma` is not from 0 to 1, or `capacity` is below `frame_stack`. Its other
            errors are those of `ReplayBuffer`.

    Example::

        import rbcore

        steps = rbcore.TransitionBuffer(1000, n_step=2, gamma=0.5)
        for t in range(2):
            step = {"obs": t, "action": 0, "reward": 1.0, "next_obs": t + 1}
            steps.add({**step, "terminated": False, "truncated": False})
        first = steps.get([0])
        assert (first["reward"], first["next_obs"], first["discount"]) == (1.5, 2, 0.25)
    """

    cdef readonly object n_step, gamma, frame_stack

    def __init__(
        self,
        capacity,
        *,
        n_step=1,
        gamma=0.99,
        frame_stack=1,
        sampler=None,
        schema=None,
        max_uses=None,
        seed=None,
        capacity_bytes=None,
        compress=(),
        storage_dir=None,
    ):
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {gamma}.")
        self.gamma = float(gamma)
        self.n_step = as_size("n_step", n_step)
        self.frame_stack = check_count("frame_stack", frame_stack, most=2**16)
        if as_size("capacity", capacity) < self.frame_stack:
            raise ValueError(
                f"a capacity of {capacity} steps cannot hold one stack of {frame_stack} frames. "
                "Raise capacity, or lower frame_stack."
            )
        storage = StepStorage(self.n_step, self.gamma, self.frame_stack)
        settings = capacity, sampler, schema, max_uses, seed, capacity_bytes, compress, storage_dir
        self.start(storage, settings)

    def add(self, row, *, priority=None, stream=0):
        """Copy one step in, and return its id.

        If `obs` is not the stream's previous `next_obs`, a new episode has begun, and the old one
        counts as truncated.

        Args:
            row: the step, with single frames as `obs` and `next_obs`.
            priority: by default, the largest that any step has had, or 1 at first.
            stream: an integer of its own for each environment.

        Raises:
            SchemaError: the step does not fit the schema.
            ValueError: the priority is negative, NaN or infinite.
        """
        return self.add_one(row, priority, stream)

    def extend(self, columns, *, priorities=None, stream=0):
        """Add steps in order, and return their ids.

        They go in whole or not at all, and it raises what `add` does.

        Args:
            columns: the fields, each with a leading axis of steps, as for `ReplayBuffer.extend`.
            priorities, stream: one for each step, or one for all. Otherwise as for `add`.
        """
        return self.add_many(columns, priorities, stream)


# By the kinds that their storages give.
BUFFERS = {"rows": ReplayBuffer, "steps": TransitionBuffer}


def scanned(Core core, ids, Py_ssize_t batch_size):
    for start in range(0, len(ids), batch_size):
        columns, held, streams = core.as_added(ids[start : start + batch_size])
        if len(held):
            yield Batch(columns, held, weights_of(None, len(held), 0), streams=streams)


cdef inline bint is_flat(ids) noexcept:
    return cnp.PyArray_CheckExact(ids) and cnp.PyArray_NDIM(<cnp.ndarray>ids) < 2


cdef inline int check_beta(double beta) except -1:
    if not 0 <= beta < INFINITY:
        raise ValueError(f"beta must be finite and not negative, not {beta}.")
    return 0
