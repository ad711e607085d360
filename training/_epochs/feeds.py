"""One pass over a loader of any kind, as a blocking iterator for the run's thread.

A loader may have any of these, all optional:

- `set_epoch(epoch)`, called before each pass. So is that of its `sampler` or `batch_sampler`.
- `may_be_empty`: true if a pass without a batch is no mistake.
- `_in_memory`: true if a batch costs less to make than to hand over between threads.
- `_in_lockstep`: true, once an async loader has given a batch, if it must not be prefetched.
- `_write_back(batch, priorities)`, which takes a step's `"priorities"`, and may return an
  awaitable. It is called on the event loop if the loader is iterated there.
"""

import asyncio
import collections
import contextvars
import inspect
import queue
import threading
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

from training._epochs.thread import RunThread
from training._errors import Abandoned, SetupError, SetupTypeError
from training._metrics.base import Floats, Outputs, as_floats

Loader = Iterable[Any] | AsyncIterable[Any]

_END = object()


def check_loader(name: str, loader: object) -> None:
    """Refuse what cannot be iterated once in each epoch."""
    if not isinstance(loader, Iterable | AsyncIterable) and not hasattr(loader, "__getitem__"):
        raise SetupTypeError(
            f"loader {name!r} is a {type(loader).__name__}, which is not iterable."
        )
    if isinstance(loader, Iterator | AsyncIterator) and not _may_rewind(loader):
        raise SetupError(
            f"loader {name!r} is a one-shot iterator, which the first epoch would use up. "
            "Pass a list, or an object whose __iter__ or __aiter__ starts afresh."
        )


def _may_rewind(iterator: object) -> bool:
    # Some loaders are their own iterator, and rewind when a loop starts. One that is built in,
    # or whose method touches no attribute (`return self`), cannot be doing that.
    start = getattr(iterator, "__aiter__", None) or getattr(iterator, "__iter__", None)
    return inspect.ismethod(start) and bool(start.__func__.__code__.co_names)


def open_feed(loader: Any, *, epoch: int, prefetch: int, thread: RunThread) -> "LoaderFeed":
    """Start one pass over `loader`. The caller must close it."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    for part in {id(part): part for part in (loader, batch_sampler, *samplers)}.values():
        if (set_epoch := getattr(part, "set_epoch", None)) is not None:
            set_epoch(epoch)
    if type(loader) in (list, tuple) or getattr(loader, "_in_memory", False):
        return LoaderFeed(loader)
    if isinstance(loader, AsyncIterable):
        return _TaskFeed(loader, prefetch, thread)
    return _ThreadFeed(loader, prefetch) if prefetch else LoaderFeed(loader)


class LoaderFeed:
    """Makes each batch when it is asked for, on the run's thread."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.may_be_empty = bool(getattr(loader, "may_be_empty", False))
        self._takes_priorities = hasattr(loader, "_write_back")

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def give_back(self, batch: Any, outputs: Outputs) -> None:
        """Return a step's priorities to the loader, with the batch that they belong to."""
        if self._takes_priorities and (priorities := outputs.get("priorities")) is not None:
            self._write_back(batch, as_floats(priorities))

    def interrupt(self) -> None:
        """From any thread: end a wait for the next batch."""

    def close(self) -> None:
        """End the pass, and wait for whatever was preparing batches."""

    def abort(self, cause: BaseException) -> None:
        """Close because of `cause`, which no trouble in closing may hide."""
        try:
            self.close()
        except (Exception, Abandoned) as error:
            if isinstance(error, Exception) and error is not cause:
                cause.add_note(f"The loader failed too: {error!r}")

    def _write_back(self, batch: Any, priorities: Floats) -> None:
        self._loader._write_back(batch, priorities)


class _PrefetchingFeed(LoaderFeed):
    """Takes batches from a producer that runs at most `prefetch` ahead of the step in flight."""

    def __init__(self, loader: Any, prefetch: int) -> None:
        super().__init__(loader)
        self._prefetch = prefetch
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Bounded by `_has_room`.
        self._made = 0
        self._used = 0
        self._closing = False
        self._error: BaseException | None = None

    def __iter__(self) -> Iterator[Any]:
        while (batch := self._ready.get()) is not _END:
            yield batch
            self._used += 1
            # Each wake-up takes the GIL from the step, so the producer refills half the queue.
            if self._used % (self._prefetch // 2 + 1) == 0:
                self._wake()
        if self._error is not None:
            raise self._error

    def interrupt(self) -> None:
        self._ready.put(_END)

    def _has_room(self) -> bool:
        return self._made - self._used <= self._prefetch

    def _deliver(self, batch: Any) -> None:
        self._made += 1
        self._ready.put(batch)

    @abstractmethod
    def _wake(self) -> None:
        """Tell the producer that there is room."""


class _ThreadFeed(_PrefetchingFeed):
    """Iterates a blocking loader on a second thread."""

    def __init__(self, loader: Any, prefetch: int) -> None:
        super().__init__(loader, prefetch)
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._produce,),
            name="aionet-loader",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        self._wake()
        self._thread.join()

    def _wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def _produce(self) -> None:
        try:
            for batch in self._loader:
                self._deliver(batch)
                while not (self._has_room() or self._closing):
                    self._wake_ups.get()
                if self._closing:
                    break
        except BaseException as error:
            self._error = error
        self._ready.put(_END)


class _TaskFeed(_PrefetchingFeed):
    """Iterates an async loader in one task on the event loop."""

    def __init__(self, loader: Any, prefetch: int, thread: RunThread) -> None:
        super().__init__(loader, prefetch)
        self._loop = thread.loop
        self._woken = asyncio.Event()
        self._priorities: collections.deque[tuple[Any, Floats]] = collections.deque()
        self._fetch: asyncio.Timeout | None = None
        self._task = thread.start(self._produce())
        self._task.add_done_callback(self._ended)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._end_pass)
        self._task.result()

    def _ended(self, task: Any) -> None:
        self._error = task.exception()
        self._ready.put(_END)

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._woken.set)

    def _write_back(self, batch: Any, priorities: Floats) -> None:
        self._priorities.append((batch, priorities))

    def _end_pass(self) -> None:
        self._closing = True
        self._woken.set()
        if self._fetch is not None:
            self._fetch.reschedule(0)

    async def _produce(self) -> None:
        batches = aiter(self._loader)
        try:
            while not self._closing and (batch := await self._next(batches)) is not _END:
                if getattr(self._loader, "_in_lockstep", False):
                    self._prefetch = 0
                self._deliver(batch)
                while not (self._has_room() or self._closing):
                    await self._sleep()
                await self._send_priorities()
        finally:
            if hasattr(batches, "aclose"):
                await batches.aclose()
        self._ready.put(_END)
        while not self._closing:
            await self._sleep()
        await self._send_priorities()

    async def _next(self, batches: AsyncIterator[Any]) -> Any:
        """Return the next batch, or `_END` if there is none or the pass ends meanwhile."""
        try:
            # Only this wait is cut short, so that no priority update is cancelled half-way.
            async with asyncio.timeout(None) as self._fetch:
                return await anext(batches, _END)
        except TimeoutError:
            if self._fetch is None or not self._fetch.expired():
                raise
            return _END
        finally:
            self._fetch = None

    async def _sleep(self) -> None:
        await self._woken.wait()
        self._woken.clear()

    async def _send_priorities(self) -> None:
        while self._priorities:
            sent = self._loader._write_back(*self._priorities.popleft())
            if sent is not None:
                await sent
