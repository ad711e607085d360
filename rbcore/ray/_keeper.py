"""Keeps one shard running, on one node and at one address."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path

from aionet._internal import Address, get_logger, time_limit, together
from rbcore.ray._shard import Shard
from rbcore.ray._worker import NodeLost, Worker, WorkerLost

_log = get_logger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_SILENT_SECONDS = 30.0  # a closing shard that does not answer for this long is killed
_ASK_SECONDS = 1.0


class Keeper:
    """With no `node`, it takes one in turn, and `host` stands for all of its interfaces."""

    def __init__(
        self, index: int, recipe: bytes, host: str, node: str | None, root: Path | None
    ) -> None:
        self.address = ""  # for clients, once it has started
        self._index, self._name = index, f"shard-{index}"
        self._recipe, self._listens_at, self._node = recipe, Address(host), node
        self._is_spread = node is None
        self._folder = None if root is None else str(root / self._name)
        self._process = contextlib.AsyncExitStack()
        self._worker: Worker | None = None  # while it serves

    async def start(self) -> None:
        """Return once it listens. If this raises or is cancelled, no process is left."""
        async with contextlib.AsyncExitStack() as stack:
            worker = Worker(Shard, self._name, self._index, node=self._node)
            await stack.enter_async_context(worker)
            port = await worker.call("open", self._recipe, str(self._listens_at), self._folder)
            self._process = stack.pop_all()
        self._worker, self._node = worker, worker.place.node
        self._listens_at = dataclasses.replace(self._listens_at, port=port)
        self.address = str(Address(worker.place.ip, port) if self._is_spread else self._listens_at)

    async def keep(self) -> None:
        """Start it again whenever it ends, until this is cancelled."""
        loop, pause = asyncio.get_running_loop(), _FIRST_PAUSE_SECONDS
        while True:
            began = loop.time()
            try:
                if self._worker is None:
                    await self.start()
                    _log.info("shard is back", shard=self._name, address=self.address)
                assert self._worker is not None
                await self._worker.call("wait")
            except NodeLost as error:
                _log.error("shard lost with its node", shard=self._name, cause=str(error))
                return
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                _log.warning("shard failed, and is restarted", shard=self._name, cause=cause)
            self._worker = None
            await self._process.aclose()
            if loop.time() - began > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def close(self) -> None:
        """Have it take its last snapshot, and end it. Raises OSError if there is none."""
        if not self.address:  # it never started
            return
        async with self._process:
            try:
                if (worker := self._worker) is None:
                    raise WorkerLost("it was not running")
                steps = [worker.call("wait"), self._ask_to_stop(worker)]
                await together(steps, until=asyncio.FIRST_COMPLETED)
            except Exception as error:
                _log.warning("shard did not close", shard=self._name, cause=str(error))
                if self._folder is not None:
                    raise OSError(f"{self._name} took no last snapshot: {error}") from error

    async def _ask_to_stop(self, worker: Worker) -> None:
        """A snapshot may take any time, for as long as the shard still answers."""
        while True:
            async with time_limit(_SILENT_SECONDS, lambda: "it does not answer"):
                await worker.call("stop")
            await asyncio.sleep(_ASK_SECONDS)
