"""Handlers that answer many calls at once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from aionet._calls.answerer import Answerer, Request
from aionet._checks import check_amount, check_count
from aionet._codec.tensors import is_tensor
from aionet._tasks import Tasks


class Batched:
    """A handler for `Server` that takes a list of values, gathered from all clients.

    One batch runs at a time, and the next gathers meanwhile. Clients take turns to fill it. A
    cancelled call leaves a batch that is still gathering, and a running batch is cancelled only
    once all its callers have given up.

    Args:
        handler: a function or coroutine function that takes a list, and returns a list, tuple,
            array or tensor as long. If it raises or returns anything else, every call of that
            batch fails.
        max_size: the most values in a batch. A full batch runs at once.
        max_wait: how many seconds a call waits for others to join it.

    Raises:
        TypeError, ValueError: an argument is of the wrong type, or out of range.

    Example::

        import asyncio

        import aionet
        import numpy as np

        handlers = {"square": aionet.Batched(np.square, max_size=3)}
        async with aionet.Server("tcp://127.0.0.1:0", handlers) as server:
            async with aionet.Client(server.address) as client:
                calls = [client.call("square", number) for number in (1, 2, 3)]
                assert await asyncio.gather(*calls) == [1, 4, 9]
    """

    def __init__(
        self, handler: Callable[[list[Any]], Any], *, max_size: int = 64, max_wait: float = 0.002
    ) -> None:
        if not callable(handler):
            raise TypeError(f"Batched needs a function that takes a list, not {handler!r:.100}.")
        self._handler = handler
        self._max_size = check_count("max_size", max_size)
        self._max_wait = check_amount("max_wait", max_wait)


class Batcher:
    """One server's calls to one `Batched`. It is idle once all of them have been withdrawn."""

    def __init__(self, batched: Batched, tasks: Tasks) -> None:
        self._handler = batched._handler
        self._max_size, self._max_wait = batched._max_size, batched._max_wait
        self._tasks = tasks
        self._waiting: dict[Answerer, dict[Request, None]] = {}  # by client, each in order
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._is_due = False
        self._running: asyncio.Task[None] | None = None
        self._served: set[Request] = set()  # who still waits for the batch that is running

    def add(self, request: Request) -> None:
        request.on_withdrawn = self._withdraw
        self._waiting.setdefault(request.answerer, {})[request] = None
        self._count += 1
        if self._count >= self._max_size:
            self._advance()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._max_wait, self._on_timer)

    def _on_timer(self) -> None:
        self._is_due = True
        self._advance()

    def _advance(self) -> None:
        while self._running is None and self._count >= (1 if self._is_due else self._max_size):
            self._run(self._take())

    def _take(self) -> list[Request]:
        batch: list[Request] = []
        while self._waiting and len(batch) < self._max_size:
            client = next(iter(self._waiting))
            requests = self._waiting.pop(client)
            batch.append(next(iter(requests)))
            del requests[batch[-1]]
            if requests:
                self._waiting[client] = requests  # at the back
        self._count_out(len(batch))
        return batch

    def _count_out(self, count: int) -> None:
        self._count -= count
        if not self._count and self._timer is not None:
            self._timer.cancel()
            self._timer, self._is_due = None, False

    def _run(self, batch: list[Request]) -> None:
        try:
            results = self._handler([request.args[0] for request in batch])
        except (Exception, asyncio.CancelledError) as error:  # it may read a cancelled future
            _fail(batch, error)
            return
        if not inspect.isawaitable(results):
            _answer(batch, results)
            return
        self._served = set(batch)
        self._running = self._tasks.spawn(self._await(batch, results))
        self._running.add_done_callback(lambda _: self._ended(results))

    async def _await(self, batch: list[Request], work: Awaitable[object]) -> None:
        try:
            results = await work
        except (Exception, asyncio.CancelledError) as error:
            _fail(batch, error)  # if the batch was withdrawn, that reaches nobody
        else:
            _answer(batch, results)

    def _ended(self, work: Awaitable[object]) -> None:
        if asyncio.iscoroutine(work):
            work.close()  # in case it was cancelled before its first turn
        self._running, self._served = None, set()
        self._advance()

    def _withdraw(self, request: Request) -> None:
        if request in self._served:
            self._served.remove(request)
            if not self._served and self._running is not None:
                self._running.cancel()
        elif request in (requests := self._waiting.get(request.answerer, {})):
            del requests[request]
            if not requests:
                del self._waiting[request.answerer]
            self._count_out(1)


def _answer(batch: list[Request], results: Any) -> None:
    is_array = isinstance(results, np.ndarray) or is_tensor(results)
    if not (results.ndim if is_array else isinstance(results, list | tuple)):
        found = f"a {'0-d ' if is_array else ''}{type(results).__name__}"
        _fail(batch, TypeError(f"a Batched handler must return a list, not {found}."))
    elif len(results) != len(batch):
        found = f"{len(results)} results for {len(batch)} values"
        _fail(batch, ValueError(f"a Batched handler returned {found}. Return one for each."))
    else:
        for request, result in zip(batch, results, strict=True):
            request.answer(result)


def _fail(batch: list[Request], error: BaseException) -> None:
    for request in batch:
        request.fail(error)
