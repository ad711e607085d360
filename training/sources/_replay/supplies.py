"""What a table or a client gives to one run, and when the rows of a queue leave it."""

import collections
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from aionet._internal import get_logger
from rbcore import Batch
from rbcore._internal import Holder, QueueFacts
from training._epochs.supplies import Supply
from training._epochs.thread import RunThread
from training._errors import SetupError
from training.sources._replay.batch import Ids, Priorities, ReplayBatch, as_batch, pair_with_ids
from training.sources._replay.courier import Courier

T = TypeVar("T")

log = get_logger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """What a loader wants from its table."""

    batch_size: int
    max_tokens: int | None
    burn_in: int
    draws: Callable[[], range]
    room: int
    """The size of queue in which the run's leases cannot block each other."""
    least_room: int
    """The same, if nothing is prefetched."""
    prefetches_samples: bool
    next_beta: Callable[[], float]
    set_epoch: Callable[[int], None]
    start_at: Callable[[int], None]


def holds_rollouts(queue: QueueFacts | None, batch_size: int, max_tokens: int | None) -> bool:
    """Return whether the table is a `RolloutQueue`, and refuse an order that it cannot meet."""
    if queue is None or queue.group_size is None:
        if max_tokens is not None:
            raise SetupError("max_tokens= is for a RolloutQueue, and this source is none.")
        return False
    if batch_size % queue.group_size:
        raise SetupError(
            f"batch_size={batch_size} would split a group of the RolloutQueue. "
            f"Make it a multiple of its group_size={queue.group_size}."
        )
    return True


class _TableSupply(Supply):
    """It is its own loader, which the run iterates on the event loop."""

    _may_prefetch = True

    def __init__(self, holder: Holder, order: Order, thread: RunThread) -> None:
        super().__init__(self)
        self.set_epoch = order.set_epoch
        self._holder = holder
        self._order = order
        self._thread = thread
        self._courier = Courier(holder, thread)
        self._unended: collections.deque[Ids] = collections.deque()

    async def __aiter__(self) -> AsyncIterator[ReplayBatch]:
        for _ in self._order.draws():
            yield as_batch(await self._draw())

    def end_pass(self) -> None:
        self._release_unended()
        self._courier.wait()

    def close(self) -> None:
        self._release_unended()
        self._courier.close()

    def acknowledge(self, ids: torch.Tensor) -> None:
        if len(ids):
            self._wait_for(self._holder.ack(ids.numpy()))

    def _start_at(self, count: int) -> None:
        self._order.start_at(count)

    @property
    def _in_lockstep(self) -> bool:
        return not self._may_prefetch

    def _suit(self, queue: QueueFacts | None) -> int | None:
        """Return the room that a `RolloutQueue` needs, or None if the table is not one."""
        order = self._order
        if not holds_rollouts(queue, order.batch_size, order.max_tokens):
            return None
        assert queue is not None
        self.bounds_lag = queue.max_lag is not None
        self._may_prefetch = not self.bounds_lag and queue.size >= order.room
        return order.least_room

    async def _draw(self) -> Batch:
        batch = await self._holder.take(self._order.batch_size, self._order.max_tokens)
        self._unended.append(batch.ids.copy())  # The step may do anything to its own.
        return batch

    def _write_back(self, batch: ReplayBatch, priorities: Priorities) -> Awaitable[None]:
        return self._prioritize(*pair_with_ids(batch, priorities, self._order.burn_in))

    def _prioritize(self, ids: Ids, priorities: Priorities) -> Awaitable[None]:
        return self._holder.update_priorities(ids, priorities)

    def _release_unended(self) -> None:
        self._courier.send(release=list(self._unended))
        self._unended.clear()

    def _wait_for(self, work: Awaitable[T]) -> T:
        return self._thread.start(work).result()


class StepSupply(_TableSupply):
    """Acknowledges each batch as it ends. Where it cannot take, it samples."""

    _takes: bool | None = None  # Asked with the first batch, where a stop can end the wait.

    def before_step(self) -> None:
        self._courier.check()

    def batch_ended(self) -> None:
        if self._takes:
            self._courier.send(ack=[self._unended.popleft()])

    async def _draw(self) -> Batch:
        if self._takes is None:
            self._takes = await self._can_take()
            if not self._takes:
                self._may_prefetch = self._order.prefetches_samples
        if self._takes:
            return await super()._draw()
        return await self._holder.sample(self._order.batch_size, self._order.next_beta())

    async def _can_take(self) -> bool:
        queue = await self._holder.describe()
        room = self._suit(queue)
        if queue is None:
            return False
        if room is not None and queue.size < room:
            raise SetupError(
                f"the RolloutQueue holds {queue.size:,} rows, and one update takes {room:,} on all "
                "ranks together. Enlarge it, or lower batch_size or accumulate."
            )
        if room is None and queue.size < self._order.room:
            log.warning(
                "the queue is too small for leases, so a run that ends early loses the batches "
                "that it has drawn. Enlarge it, or lower prefetch",
                size=queue.size,
                needed=self._order.room,
            )
            return False
        return True


class CheckpointSupply(_TableSupply):
    """Keeps the rows that have ended under lease, until a checkpoint on disk lists them."""

    waits_for_checkpoint = True

    def __init__(self, holder: Holder, order: Order, thread: RunThread) -> None:
        super().__init__(holder, order, thread)
        self._ended: list[Ids] = []

    def check_source(self) -> None:
        queue = self._wait_for(self._holder.describe())
        room = self._suit(queue) or self._order.room
        if queue is None:
            need = "a table whose limiter is a Queue, on a server of this release or a later one"
        elif not queue.journalled:
            need = "a journal. Serve the table with snapshot_dir= and journal=True"
        elif queue.lease is not None:
            need = f"leases without a time limit. Leave out the queue's lease={queue.lease:g}"
        elif queue.size < room:
            need = (
                f"room for the {room:,} rows that all ranks take between two "
                f"checkpoints, and the queue holds {queue.size:,}. Enlarge it, or lower batches= "
                "or checkpoint_every_steps="
            )
        else:
            return
        raise SetupError(f'ack="checkpoint" needs {need}.')

    def release_leftovers(self) -> None:
        self._wait_for(self._holder.release_all())

    def before_step(self) -> None:
        self._holder.check()

    def batch_ended(self) -> None:
        self._ended.append(self._unended.popleft())

    def list_for_checkpoint(self) -> torch.Tensor:
        self._wait_for(self._holder.verify())
        ended, self._ended = self._ended, []
        ids = np.concatenate([np.empty(0, np.int64), *ended])
        return torch.from_numpy(self._holder.as_served(ids))

    def close(self) -> None:
        self._unended.extendleft(reversed(self._ended))  # No checkpoint has their steps.
        super().close()

    async def _draw(self) -> Batch:
        batch = await super()._draw()
        self._holder.check()  # If leases were lost meanwhile, these may be our own rows again.
        return batch
