"""The buffer of environment steps."""

cimport cython

from rbcore._buffer cimport Buffer
from rbcore._rows.schema cimport Schema
from rbcore._store.storage cimport Storage

import logging

from rbcore._buffer import LARGEST_COUNT
from rbcore._rows.casting import as_count
from rbcore._store.episodes import StepStorage


@cython.auto_pickle(False)
cdef class TransitionBuffer(Buffer):
    # A compiled class has no signature for help(), unless its docstring starts in this form.
    """TransitionBuffer(capacity, *, n_step=1, gamma=0.99, frame_stack=1, sampler=None, \
schema=None, max_uses=None, seed=None)\n--\n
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
        sampler, schema, max_uses, seed: as for `ReplayBuffer`. A schema need not name `next_obs`,
            `reward` or the flags.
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
    ):
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {gamma}.")
        self.gamma = float(gamma)
        self.n_step = as_count("n_step", n_step, LARGEST_COUNT)
        self.frame_stack = as_count("frame_stack", frame_stack, 2**16)
        if as_count("capacity", capacity, LARGEST_COUNT) < self.frame_stack:
            raise ValueError(
                f"a capacity of {capacity} steps cannot hold one stack of {frame_stack} frames. "
                "Raise capacity, or lower frame_stack."
            )
        self.start("steps", capacity, sampler, schema, max_uses, seed)

    cdef Storage new_storage(self, Schema schema):
        for name in ("done", "dones"):
            if self.n_step > 1 and name in schema.export():
                logging.getLogger("rbcore").warning(
                    f"field {name!r} describes only the first of n_step={self.n_step} steps, so a "
                    "target that uses it passes an episode's end. The target is reward + discount "
                    "* value(next_obs). Drop the field, or give it another name."
                )
        return StepStorage(schema, self.ledger, self.n_step, self.gamma, self.frame_stack)

    def add(self, row, *, priority=None, stream=0):
        """Copy one step in, and return its id. Give each environment its own `stream`.

        If `obs` is not the stream's previous `next_obs`, a new episode has begun, and the old one
        counts as truncated.

        Raises:
            SchemaError: the step does not fit the schema.
            ValueError: the priority is negative, NaN or infinite.
        """
        return self.insert(self.read(row, priority, stream, True), 0, 0, 1)

    def extend(self, columns, *, priorities=None, stream=0):
        """Add steps in order, and return their ids. `stream` is one value, or one for each step.

        They go in whole or not at all, and it raises what `add` does.
        """
        return self.insert_all(self.read(columns, priorities, stream, False))
