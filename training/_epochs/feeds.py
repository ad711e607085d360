"""One pass over a loader of any kind, from which the run's thread takes batches.

A loader may have any of these, all optional:

- `set_epoch(epoch)`, called before each pass. So is that of its `sampler` or `batch_sampler`.
- `may_be_empty`: true if a pass without a batch is no mistake.
- `_in_memory`: true if a batch costs less to make than to hand over between threads.
- `_in_lockstep`: true, once an async loader has given a batch, if it must not be prefetched.
- `_start_at(count)`, if a resumed pass only leaves out that many batches, and replays none.
- `_write_back(batch, priorities)`, which takes a step's `"priorities"`, and may return an
  awaitable. It is called on the event loop if the loader is iterated there.
"""

import asyncio
import collections
import concurrent.futures
import contextvars
import inspect
import queue
import threading
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from training._epochs.thread import RunThread
from training._errors import Abandoned, SetupError, SetupTypeError
from training._metrics.base import Floats, Outputs, as_floats
from training._state.generators import samplers_of
from training._trainer.devices import enter_thread, pinned

Loader = Iterable[Any] | AsyncIterable[Any]

END = object()
LATE = object()
"""No batch has come yet."""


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


def open_feed(
    loader: Any,
    *,
    epoch: int,
    prefetch: int,
    thread: RunThread,
    gpu: torch.device | None,
    pins: bool,
) -> "LoaderFeed":
    """Prepare one pass over `loader`, which begins with the first `take`. The caller closes it."""
    for part in samplers_of(loader):
        if (set_epoch := getattr(part, "set_epoch", None)) is not None:
            set_epoch(epoch)
    if type(loader) in (list, tuple) or getattr(loader, "_in_memory", False):
        return LoaderFeed(loader)
    if isinstance(loader, AsyncIterable):
        return _TaskFeed(loader, prefetch, thread)
    if not prefetch or (gpu is None and _only_stacks_rows(loader)):
        return LoaderFeed(loader)
    return _ThreadFeed(loader, prefetch, gpu, pins=pins)


def _only_stacks_rows(loader: Any) -> bool:
    """Such a loader never waits, so a thread of its own would just take the GIL from the step."""
    if type(loader) is not DataLoader or loader.num_workers or loader.collate_fn != default_collate:
        return False
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) in (TensorDataset, torch.Tensor, list, tuple)


class LoaderFeed:
    """Makes each batch when it is asked for, on the run's thread."""

    prefetch = 0

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None
        self.may_be_empty = bool(getattr(loader, "may_be_empty", False))
        self._takes_priorities = hasattr(loader, "_write_back")

    def start(self) -> None:
        """Call a blocking loader's `__iter__` now, and not with the first `take`."""
        self._batches = iter(self._loader)

    def take(self, timeout: float | None) -> Any:
        """Return the next batch, or `END`. A `timeout` or a `nudge` ends a wait with `LATE`."""
        if self._batches is None:
            self._batches = iter(self._loader)
        return next(self._batches, END)

    def give_back(self, batch: Any, outputs: Outputs) -> None:
        """Return a step's priorities to the loader, with the batch that they belong to."""
        if self._takes_priorities and (priorities := outputs.get("priorities")) is not None:
            self._write_back(batch, as_floats(priorities))

    def nudge(self) -> None:
        """From any thread: end a wait for the next batch."""

    def close(self) -> None:
        """End the pass, and wait for whatever was preparing batches."""
        self._batches = None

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
        self.prefetch = prefetch
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Bounded by `_room`.
        self._made = self._taken = self._asked = 0
        self._closing = False
        self._error: BaseException | None = None

    def start(self) -> None:
        """The producer calls it."""

    def take(self, timeout: float | None) -> Any:
        is_first, self._asked = not self._asked, self._taken + 1
        if is_first:
            self._start_producer()
        elif self._room() > self.prefetch // 2:
            # Each wake-up takes the GIL from the step, so the producer refills half the queue.
            self._wake()
        try:
            batch = self._ready.get(timeout=timeout)
        except queue.Empty:
            return LATE
        if batch is END and self._error is not None:
            raise self._error
        self._taken += batch is not LATE
        return batch

    def nudge(self) -> None:
        self._ready.put(LATE)

    def _room(self) -> int:
        return self._asked + self.prefetch - self._made

    def _deliver(self, batch: Any) -> None:
        self._made += 1
        self._ready.put(batch)

    @abstractmethod
    def _start_producer(self) -> None: ...

    @abstractmethod
    def _wake(self) -> None:
        """Tell the producer that there is room."""


class _ThreadFeed(_PrefetchingFeed):
    """Iterates a blocking loader on a second thread."""

    def __init__(self, loader: Any, prefetch: int, gpu: torch.device | None, *, pins: bool) -> None:
        super().__init__(loader, prefetch)
        self._gpu, self._pins = gpu, pins
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._produce,),
            name="aionet-loader",
            daemon=True,
        )

    def close(self) -> None:
        self._closing = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()

    def _start_producer(self) -> None:
        self._thread.start()

    def _wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def _produce(self) -> None:
        try:
            enter_thread(self._gpu)
            for batch in self._loader:
                self._deliver(pinned(batch) if self._pins else batch)
                while self._room() <= 0 and not self._closing:
                    self._wake_ups.get()
                if self._closing:
                    break
        except BaseException as error:
            self._error = error
        self._ready.put(END)


class _TaskFeed(_PrefetchingFeed):
    """Iterates an async loader in one task on the event loop."""

    def __init__(self, loader: Any, prefetch: int, thread: RunThread) -> None:
        super().__init__(loader, prefetch)
        self._run_thread, self._loop = thread, thread.loop
        self._woken = asyncio.Event()
        self._priorities: collections.deque[tuple[Any, Floats]] = collections.deque()
        self._fetch: asyncio.Timeout | None = None
        self._task: concurrent.futures.Future[None] | None = None

    def close(self) -> None:
        if self._task is not None:
            self._loop.call_soon_threadsafe(self._end_pass)
            self._task.result()

    def _start_producer(self) -> None:
        self._task = self._run_thread.start(self._produce())
        self._task.add_done_callback(self._ended)

    def _ended(self, task: Any) -> None:
        self._error = task.exception()
        self._ready.put(END)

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
            while not self._closing and (batch := await self._next(batches)) is not END:
                if getattr(self._loader, "_in_lockstep", False):
                    self.prefetch = 0
                self._deliver(batch)
                while self._room() <= 0 and not self._closing:
                    await self._sleep()
                await self._send_priorities()
        finally:
            if hasattr(batches, "aclose"):
                await batches.aclose()
        self._ready.put(END)
        while not self._closing:
            await self._sleep()
        await self._send_priorities()

    async def _next(self, batches: AsyncIterator[Any]) -> Any:
        """Return the next batch, or `END` if there is none or the pass ends meanwhile."""
        try:
            # Only this wait is cut short, so that no priority update is cancelled half-way.
            async with asyncio.timeout(None) as self._fetch:
                return await anext(batches, END)
        except TimeoutError:
            if self._fetch is None or not self._fetch.expired():
                raise
            return END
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
