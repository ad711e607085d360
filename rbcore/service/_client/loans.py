"""Tells the server when the client is done with a version or a draft that is kept for it."""

import asyncio
import contextlib
import weakref
from collections import deque
from typing import Any

import aionet
from aionet._internal import Call, Signal, Tasks
from rbcore.service._client.connection import Connection, Wait


class Loan:
    """The server keeps what a handle names for as long as this object lives."""


class Loans:
    """Lifetimes do the counting, so no cancellation and no Ctrl-C can leave a handle behind."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._ended: deque[int] = deque()
        self._changed = Signal()
        self._dropping: asyncio.Task[None] | None = None

    async def call(self, connection: Connection, wait: Wait, operation: str, *args: Any) -> Any:
        """Make a call whose result is a dict. One that has a `handle` gains a `loan`."""

        def attach(call: Call) -> None:
            if call.value and "handle" in call.value and connection.caller.failure is None:
                loan = call.value["loan"] = Loan()
                weakref.finalize(loan, self._end, loop, call.value["handle"]).atexit = False
                self._dropping = self._dropping or self._tasks.spawn(self._drop(connection))

        loop = asyncio.get_running_loop()
        call = await connection.submit(wait, operation, *args)
        call.on_done.append(attach)
        return await connection.outcome(call, wait)

    def _end(self, loop: asyncio.AbstractEventLoop, handle: int) -> None:
        """From any thread."""
        self._ended.append(handle)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._changed.notify)

    async def _drop(self, connection: Connection) -> None:
        with contextlib.suppress(aionet.Error, RuntimeError):  # the client has ended
            while True:
                while self._ended and connection.caller.failure is None:
                    await connection.submit(Wait("", None, None), "drop", self._ended.popleft())
                await self._changed.wait()
