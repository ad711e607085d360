"""The public loader: its arguments, and its batches outside a runner."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Literal

from rbcore import Batch, ReplayBuffer, TransitionBuffer
from rbcore._internal import Holder, QueueFacts
from rbcore.service import BlockingReplayClient, ReplayClient, RolloutQueue, Table
from training._epochs.supplies import RunFacts, Supply
from training._errors import SetupError, SetupTypeError, whole_number
from training.sources._replay.batch import Ids, Priorities, ReplayBatch, as_batch, pair_with_ids
from training.sources._replay.supplies import CheckpointSupply, Order, StepSupply, holds_rollouts
from training.sources._replay.windows import WindowHolder, check_windows

_SERVED = (Table, ReplayClient, BlockingReplayClient)


class ReplayLoader:
    """Draws `batches` batches an epoch. A step's `"priorities"` output goes back to the source.

    A batch is a dict of CPU tensors, with the attributes `weights` and `ids`. A field whose length
    varies is an `rbcore.Ragged` of tensors, and fields of `str` and `bytes` stay lists. Outside a
    runner, iterate with `for`, or with `async for` if the source has to be awaited.

    A table or a client is waited for as long as its limiter says, until the run is stopped or
    cancelled. A bare buffer is drawn from just before each step, so that a seeded run repeats
    exactly; it raises `rbcore.NotEnoughData` while it is empty.

    In a runner it takes the rows of a `Queue` under lease, and gives back those that the run does
    not use. It samples instead, which spends rows at once, where no runner iterates it directly,
    from a server that is too old to lease, and from a queue that is too small for every rank's
    `prefetch + accumulate` batches and one more.

    From a `RolloutQueue` it takes whole groups, and outside a runner acknowledges them at once.
    If that has `max_lag`, nothing is prefetched, so the bound holds at the step.

    With `length` it draws windows, as the source's `sample_windows` does. Tensors, `batch.ids` and
    `batch.mask` then have the shape `[batch_size, burn_in + length, ...]`. A window has one weight,
    counts as one row in `Mean`, and takes one priority, which goes to `batch.ids[:, burn_in]`.
    Windows are never leased, so a `Queue` spends them as they are drawn.

    Args:
        source: a buffer, a `Table`, a `ReplayClient` or a `BlockingReplayClient`.
        batch_size: the rows in each batch, or the windows. For a `RolloutQueue`, it must be a
            multiple of `group_size`.
        batches: the batches in each epoch.
        table: the table's name, for a client.
        beta: the exponent of the importance weights, or a function that gives it from the
            number of batches before this one. Each earlier epoch counts as `batches`.
        ack: when rows leave a `Queue`. With "step", once their step has ended or been skipped.
            With "checkpoint", once a checkpoint has that step, so that each row is in the final
            model exactly once, whatever is killed. That needs a `run_dir`, and a journalled queue
            without `lease=` that holds what all ranks take between two checkpoints.
        max_tokens: for a `RolloutQueue`, end a batch before the group that would take it past
            this many tokens. `batch_size` is then the most rows.
        length: the rows in each window, after those of `burn_in`. None draws single rows.
        by: the integer field whose value a window's rows share; a tuple of keys if it is nested.
            A `TransitionBuffer` knows its episodes, and takes none.
        pad: let a window run past its episode's end, where it has zeros and `mask` is false.
        stride: windows start at every this many rows of an episode.
        burn_in: how many earlier rows come first. Before the episode's start they are padding.

    Raises:
        SetupError: the arguments do not fit together.

    Example::

        import numpy as np
        import rbcore
        from training import ReplayLoader

        buffer = rbcore.ReplayBuffer(1000, sampler=rbcore.Prioritized())
        buffer.extend({"obs": np.zeros((100, 4), "float32")})
        for batch in ReplayLoader(buffer, 32, batches=10):
            assert batch["obs"].shape == (32, 4) and batch.weights.shape == (32,)
    """

    def __init__(
        self,
        source: ReplayBuffer | TransitionBuffer | Table | ReplayClient | BlockingReplayClient,
        batch_size: int,
        *,
        batches: int,
        table: str | None = None,
        beta: float | Callable[[int], float] = 0.4,
        ack: Literal["step", "checkpoint"] = "step",
        max_tokens: int | None = None,
        length: int | None = None,
        by: str | tuple[str, ...] | None = None,
        pad: bool = False,
        stride: int = 1,
        burn_in: int = 0,
    ) -> None:
        kind = type(source).__name__
        if not (hasattr(source, "sample") and hasattr(source, "update_priorities")):
            raise SetupTypeError(
                f"source must be a buffer, a Table or a ReplayClient, not a {kind}."
            )
        is_client = hasattr(source, "latest")
        if is_client and table is None:
            raise SetupError(f"a {kind} serves several tables: name one with table=.")
        if table is not None and not is_client:
            raise SetupError(f"table= is for a client, and the source is a {kind}. Leave it out.")
        if not isinstance(ack, str) or ack not in ("step", "checkpoint"):
            raise SetupError(f'ack must be "step" or "checkpoint", not {ack!r}.')
        if ack == "checkpoint" and isinstance(source, _SERVED) and Holder(source, table).is_sharded:
            raise SetupError('ack="checkpoint" is not sharded. Give the client one address.')
        if ack == "checkpoint" and not isinstance(source, _SERVED):
            raise SetupError(
                f'ack="checkpoint" needs a Table or a client, and the source is a {kind}.'
            )
        self._windows = check_windows(length, by, pad, stride, burn_in)
        if length is not None:
            _check_source_of_windows(source, by, ack)
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens, least=1)
            if length is not None or not (is_client or isinstance(source, RolloutQueue)):
                raise SetupError("max_tokens= is for the groups of a RolloutQueue. Leave it out.")
        self._ack, self._max_tokens = ack, max_tokens
        self._source: Any = source
        self._table = () if table is None else (table,)
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._batches = whole_number("batches", batches, least=1)
        self._beta = beta
        self._drawn = self._first = 0
        self._in_memory = not inspect.iscoroutinefunction(source.sample)
        # Outside a runner, a served table is asked what it is before the first batch.
        self._has_rollouts = None if self._is_served and length is None else False
        self._in_lockstep = False

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[ReplayBatch]:
        self._refuse_checkpoint_acks()
        if not self._in_memory:
            raise TypeError("a table or a client has to be awaited: use `async for`.")
        return (as_batch(self._draw_blocking()) for _ in self._draws())

    async def __aiter__(self) -> AsyncIterator[ReplayBatch]:
        """Yield one epoch's batches. It raises and cancels as the source's `sample` does."""
        self._refuse_checkpoint_acks()
        for _ in self._draws():
            if self._has_rollouts is None:
                self._suit(await self._holder().describe())
            if self._has_rollouts:
                yield as_batch(await self._spend())
            elif isinstance(self._source, BlockingReplayClient):
                yield as_batch(await self._holder().sample(self._batch_size, self._next_beta()))
            elif self._in_memory:
                await asyncio.sleep(0)
                yield as_batch(self._sample())
            else:
                yield as_batch(await self._sample())

    def set_epoch(self, epoch: int) -> None:
        """Put the schedule of `beta` at the start of an epoch.

        A runner calls this for you. It raises nothing.

        Args:
            epoch: the epoch's number, counted from 1.
        """
        self._drawn, self._first = (epoch - 1) * self._batches, 0

    def _start_at(self, count: int) -> None:
        self._drawn += count
        self._first = count

    def _draws(self) -> range:
        first, self._first = self._first, 0
        return range(first, self._batches)

    def _next_beta(self) -> float:
        beta = self._beta(self._drawn) if callable(self._beta) else self._beta
        self._drawn += 1
        return beta

    def _suit(self, queue: QueueFacts | None) -> None:
        self._has_rollouts = holds_rollouts(queue, self._batch_size, self._max_tokens)
        self._in_lockstep = queue is not None and queue.max_lag is not None

    async def _spend(self) -> Batch:
        holder = self._holder()
        batch = await holder.take(self._batch_size, self._max_tokens)
        await holder.ack(batch.ids)
        return batch

    def _draw_blocking(self) -> Any:
        if self._has_rollouts is None:
            self._suit(self._holder().describe_blocking())
        if not self._has_rollouts:
            return self._sample()
        batch = self._source.take(*self._table, self._batch_size, max_tokens=self._max_tokens)
        self._source.ack(*self._table, batch.ids)
        return batch

    def _sample(self) -> Any:
        windows = self._windows
        draw = self._source.sample if windows.length is None else self._source.sample_windows
        return draw(*self._table, self._batch_size, beta=self._next_beta(), **windows.options)

    def _write_back(self, batch: ReplayBatch, priorities: Priorities) -> Any:
        return self._prioritize(*pair_with_ids(batch, priorities, self._windows.burn_in))

    def _prioritize(self, ids: Ids, priorities: Priorities) -> Any:
        return self._source.update_priorities(*self._table, ids, priorities)

    def _refuse_checkpoint_acks(self) -> None:
        if self._ack == "checkpoint":
            raise SetupError(
                'ack="checkpoint" works only where an EpochRunner iterates this loader itself. '
                "In a loop of your own, use the source's take and ack."
            )

    def _holder(self) -> Holder:
        table = self._table[0] if self._table else None
        if self._windows.length is None:
            return Holder(self._source, table)
        return WindowHolder(self._source, table, self._windows)

    @property
    def _is_plain(self) -> bool:
        """A subclass that iterates in its own way need not give one batch for each draw."""
        kind = type(self)
        return (kind.__iter__, kind.__aiter__) == (ReplayLoader.__iter__, ReplayLoader.__aiter__)

    @property
    def _is_served(self) -> bool:
        return isinstance(self._source, _SERVED)

    def _supply(self, run: RunFacts, mix: Sequence["ReplayLoader"] = ()) -> Supply:
        if not (self._is_plain and self._is_served):
            return Supply(self)
        order = Order(
            batch_size=self._batch_size,
            max_tokens=self._max_tokens,
            burn_in=self._windows.burn_in,
            draws=self._draws,
            room=self._room(run, mix or [self], prefetches=True),
            least_room=self._room(run, mix or [self], prefetches=False),
            prefetches_samples=not self._in_memory,
            next_beta=self._next_beta,
            set_epoch=self.set_epoch,
            start_at=self._start_at,
        )
        supply = CheckpointSupply if self._ack == "checkpoint" else StepSupply
        return supply(self._holder(), order, run.thread)

    def _room(self, run: RunFacts, mix: Sequence["ReplayLoader"], *, prefetches: bool) -> int:
        """Return the most rows of this table that the run can need at once."""
        loaders = mix if self._ack == "step" else _replay_loaders(run.loaders)
        sharing = (e for e in loaders if e._source is self._source and e._table == self._table)
        return sum(each._own_room(run, prefetches=prefetches) for each in sharing)

    def _own_room(self, run: RunFacts, *, prefetches: bool) -> int:
        ahead, spare = (run.prefetch, 1) if prefetches else (0, 0)
        group = run.accumulate if any(self is e for e in _replay_loaders([run.trained])) else 1
        if self._ack == "step":
            return (run.ranks * (ahead + group) + spare) * self._batch_size
        batches = self._batches
        if self is run.trained and run.checkpoint_every_steps is not None:
            batches = min(batches, run.checkpoint_every_steps * group + ahead)
        return run.ranks * batches * self._batch_size


def _replay_loaders(loaders: Sequence[object]) -> list[ReplayLoader]:
    """Return the `ReplayLoader`s among these, and within any `MixedLoader`."""
    found: list[ReplayLoader] = []
    for loader in loaders:
        if isinstance(loader, ReplayLoader):
            found.append(loader)
        elif hasattr(type(loader), "_supply"):
            found += getattr(loader, "_parts", ())
    return found


def _check_source_of_windows(source: object, by: object, ack: str) -> None:
    if ack == "checkpoint":
        raise SetupError(
            'ack="checkpoint" needs leases, and windows are not leased. Leave out length= or ack=.'
        )
    if isinstance(source, RolloutQueue):
        raise SetupError("a RolloutQueue gives groups, and no windows. Leave out length=.")
    buffer = source.buffer if isinstance(source, Table) else source
    if isinstance(buffer, ReplayBuffer) and by is None:
        raise SetupError("windows of a ReplayBuffer need by=, the field that names an episode.")
    if isinstance(buffer, TransitionBuffer) and by is not None:
        raise SetupError("a TransitionBuffer knows its own episodes. Leave out by=.")
