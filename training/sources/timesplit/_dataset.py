"""`TimeSplitDataset`: waits for windows of logs, loads them, and keeps them until released."""

import asyncio
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from aionet._internal import check_timeout, get_logger, time_limit, to_the_end, together
from training.sources._threads import Stop, run_stoppable
from training.sources.timesplit._reading import read_file
from training.sources.timesplit._settings import WindowRequest, read_settings
from training.sources.timesplit._storage import LogStorage, shown
from training.sources.timesplit._window import (
    FilePass,
    LoadedWindow,
    StreamedWindow,
    Window,
    load_blocks,
)

_log = get_logger(__name__)

_LOCAL_POLL_SECONDS = 0.05
_REMOTE_POLL_SECONDS = 0.25
_REMINDER_SECONDS = 60


@dataclass
class _Load:
    """A window that is loading or loaded. It goes on while a preload or a caller wants it."""

    task: asyncio.Task[Window]
    is_preload: bool
    callers: int = 0


@dataclass
class _Awaiting:
    awaited: str


class TimeSplitDataset:
    """Logs that land in one folder, a partition, for every `split_interval` minutes.

    A window holds the partitions that start in `[begin, begin + minutes)`, and is ready once each
    has its done-file. The settings and method names are those of PaddleRec's dataset of the same
    name. Leaving `async with`, or `close`, ends whatever is still preloading or streaming.

    Args:
        config: the settings, which docs/reference/click-logs.md lists. It needs `data_path`,
            `split_interval`, `data_vars` and `batch_size`.

    Raises:
        SetupError: a key is unknown or missing, or a value is wrong. Each method raises it too,
            for a wrong time or key.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._settings = read_settings(config)
        self._storage = LogStorage(self._settings)
        self._first_begin: datetime | None = None
        self._loads: dict[WindowRequest, _Load] = {}
        self._running: set[asyncio.Task[Window]] = set()
        self._streams: set[FilePass] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def check_ready(self, begin: str | int, minutes: int) -> bool:
        """Say whether every done-file of the window exists. Cancelling changes nothing.

        Args:
            begin: the window's start, as `YYYYMMDD` or `YYYYMMDDHHMM`.
            minutes: its length.

        Raises:
            OSError: the storage refused, or could not be reached.
        """
        return await self._is_ready(WindowRequest.checked(begin, minutes))

    async def get_file_list(
        self, begin: str | int, minutes: int, node_num: int = 1, node_idx: int = 0
    ) -> list[str]:
        """Return this node's share of the window's files, by partition and then by name.

        Once the window is ready, the shares cover each file once, whichever processes ask. They
        differ by at most one file, and in bytes by at most the largest file. With fewer files
        than nodes, some are empty. Cancelling changes nothing.

        Args:
            begin, minutes: as for `check_ready`.
            node_num: how many nodes share the window.
            node_idx: which of them this is, from 0.

        Raises:
            OSError: the storage refused, or could not be reached.
        """
        request = WindowRequest.checked(begin, minutes, node_num, node_idx)
        return await self._list(request, is_ready=False)

    async def load_dataset(
        self, params: Mapping[str, Any], *, timeout: float | None = None
    ) -> Window:
        """Wait until the window is ready, and return it. It is kept until it is released.

        It looks every 50 ms on a disk and every 250 ms elsewhere, and logs the missing done-file
        at level INFO once a minute. Cancelling stops the reading and its converters, unless a
        preload or another call wants it too.

        Args:
            params: `begin_time` (`YYYYMMDD` or `YYYYMMDDHHMM`) and `time_window_min`. For one
                node's share, add `node_num` and `node_idx`, as `get_file_list` takes them.
            timeout: the seconds that waiting and loading may take together, or None for no limit.

        Raises:
            TimeoutError: the time ran out. It names the done-file, if one is missing.
            DataError: a file is damaged, or the converter failed. Nothing is kept, so the next
                call reads afresh. A streamed window raises this while it is iterated.
            OSError: a file could not be read.
        """
        request = WindowRequest.from_params(params)
        timeout = check_timeout(timeout)
        wait = _Awaiting(f"looking for the done-files of {request}")
        async with time_limit(timeout, lambda: wait.awaited):
            if request not in self._loads:
                await run_stoppable(functools.partial(self._wait_until_ready, request, wait))
            wait.awaited = f"reading the files of {request}"
            return await self._join(request, self._begin(request, is_preload=False))

    async def preload_dataset(self, params: Mapping[str, Any]) -> bool:
        """Start loading the window in the background if it is ready, and say whether it is.

        `load_dataset` then returns the window. A preload that fails is logged and forgotten, so
        that the next call reads afresh. Cancelling starts nothing.

        Args:
            params: as for `load_dataset`.

        Raises:
            OSError: the storage refused, or could not be reached.
        """
        request = WindowRequest.from_params(params)
        if request not in self._loads and not await self._is_ready(request):
            return False
        self._begin(request, is_preload=True).is_preload = True
        return True

    async def release_dataset(self, params: Mapping[str, Any]) -> None:
        """Forget the window, and end its preload. A cancellation is raised after that.

        Its memory is freed once the caller drops it too: until then it stays whole.

        Args:
            params: as for `load_dataset`. A window that is not held is no error.
        """
        if (load := self._loads.pop(WindowRequest.from_params(params), None)) is not None:
            load.is_preload = False
            await self._end_if_unwanted(load)

    async def close(self) -> None:
        """Release every window, and end all reading. A cancellation is raised after that."""
        self._loads.clear()
        for task in self._running:
            task.cancel()
        endings = [asyncio.wait([task]) for task in self._running]
        await to_the_end(together([*endings, *(stream.close() for stream in self._streams)]))

    async def _is_ready(self, request: WindowRequest) -> bool:
        def look(stop: Stop) -> bool:
            paths = self._settings.done_files(request)
            return all(self._storage.exists(path, stop) for path in reversed(paths))

        return await run_stoppable(look)

    async def _list(self, request: WindowRequest, *, is_ready: bool) -> list[str]:
        return await run_stoppable(functools.partial(self._storage.files, request, is_ready))

    def _wait_until_ready(self, request: WindowRequest, wait: _Awaiting, stop: Stop) -> None:
        is_local = self._settings.protocol == "file"
        paths = self._settings.done_files(request)
        for number, path in enumerate(paths, 1):
            wait.awaited = awaited = (
                f"waiting for {shown(path)}, done-file {number} of {len(paths)} in {request}"
            )
            began = time.monotonic()
            next_reminder = 0.0
            while not self._storage.exists(path, stop):
                if (waited := time.monotonic() - began) >= next_reminder:
                    facts: dict[str, Any] = {"path": path, "waited_seconds": round(waited)}
                    if fault := self._storage.root_fault(stop):
                        facts["cause"] = fault
                    wait.awaited = f"{awaited}; {fault}" if fault else awaited
                    # On a disk, the producer may just not have made the folder yet.
                    log = _log.warning if fault and not is_local else _log.info
                    log("waiting for a done-file", **facts)
                    next_reminder = waited + _REMINDER_SECONDS
                stop.wait(_LOCAL_POLL_SECONDS if is_local else _REMOTE_POLL_SECONDS)

    def _begin(self, request: WindowRequest, *, is_preload: bool) -> _Load:
        if request not in self._loads:
            settings = self._settings
            thread_count = settings.preload_thread if is_preload else settings.load_thread
            task = asyncio.create_task(self._load(request, thread_count))
            self._running.add(task)
            task.add_done_callback(functools.partial(self._ended, request))
            self._loads[request] = _Load(task, is_preload)
        return self._loads[request]

    def _ended(self, request: WindowRequest, task: asyncio.Task[Window]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            if task.exception() is None:
                return
            _log.warning("a window could not be loaded", cause=str(task.exception()))
        if request in self._loads and self._loads[request].task is task:
            del self._loads[request]

    async def _load(self, request: WindowRequest, thread_count: int) -> Window:
        self._first_begin = self._first_begin or request.begin
        self._settings.check_other_day(request.begin, self._first_begin)
        files = await self._list(request, is_ready=True)
        read = functools.partial(read_file, self._storage, self._settings)
        batch_size = self._settings.batch_size
        if self._settings.streams:
            return StreamedWindow(files, read, batch_size, self._streams)
        return LoadedWindow(files, await load_blocks(files, read, thread_count), batch_size)

    async def _join(self, request: WindowRequest, load: _Load) -> Window:
        load.callers += 1
        try:
            await asyncio.wait([load.task])
        finally:
            load.callers -= 1
            is_abandoned = not (load.task.done() or load.callers or load.is_preload)
            if is_abandoned and self._loads.get(request) is load:
                del self._loads[request]
            await self._end_if_unwanted(load)
        if load.task.cancelled():
            raise RuntimeError(f"the dataset was closed while {request} was loading.")
        return load.task.result()

    async def _end_if_unwanted(self, load: _Load) -> None:
        if not (load.callers or load.is_preload) and load.task.cancel():
            await to_the_end(asyncio.wait([load.task]))
