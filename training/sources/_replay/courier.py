"""Acknowledging and releasing rows in the background of a run."""

import asyncio
from collections.abc import Sequence

import numpy as np

from aionet._internal import Tasks, get_logger
from rbcore._internal import Holder
from training._epochs.thread import RunThread
from training.sources._replay.batch import Ids

_PATIENCE_SECONDS = 5.0

log = get_logger(__name__)


class Courier:
    """Called on the run's thread, it works in a task that the run's cancellation does not reach.

    The task that takes rows could not do this: it may be waiting for the room that an `ack` makes.
    """

    def __init__(self, holder: Holder, thread: RunThread) -> None:
        self._holder = holder
        self._thread = thread
        self._tasks = Tasks()
        self._acks: list[Ids] = []
        self._releases: list[Ids] = []
        self._task: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    def send(self, *, ack: Sequence[Ids] = (), release: Sequence[Ids] = ()) -> None:
        if ack or release:
            self._thread.loop.call_soon_threadsafe(self._accept, ack, release)

    def check(self) -> None:
        """Raise what an earlier call met."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def wait(self) -> None:
        """Give the calls some time to be confirmed. A slow server does not hold the run up."""
        self._thread.start(self._tasks.wait(_PATIENCE_SECONDS)).result()
        self.check()

    def close(self) -> None:
        """Wait likewise, even in a run that has been cancelled, and then give up."""
        self._thread.clean_up(self._finish())

    def _accept(self, acks: Sequence[Ids], releases: Sequence[Ids]) -> None:
        self._acks += acks
        self._releases += releases
        if self._task is None or self._task.done():
            self._task = self._tasks.spawn(self._deliver())

    async def _deliver(self) -> None:
        while waiting := self._acks or self._releases:
            call = self._holder.ack if waiting is self._acks else self._holder.release
            count = len(waiting)
            try:
                await call(np.concatenate(waiting))
            except Exception as error:
                self._error = self._error or error
            del waiting[:count]

    async def _finish(self) -> None:
        self._accept((), ())  # Whoever cancels every task of the loop has cancelled ours too.
        try:
            await self._tasks.wait(_PATIENCE_SECONDS)
        finally:
            await self._tasks.close()
        if self._acks or self._releases or self._error is not None:
            log.warning(
                "rows may stay taken until their holder leaves, and are then given out again",
                cause=str(self._error or f"no answer within {_PATIENCE_SECONDS:g} s"),
            )
