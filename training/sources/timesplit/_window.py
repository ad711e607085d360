"""A window of logs as a loader: held in memory, or streamed from its files at each pass."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing

from training.sources._threads import Stop, Threads, outcome
from training.sources.timesplit._slots import Batcher, SlotBatch

ReadFile = Callable[[str, Stop], Generator[SlotBatch, None, None]]


class Window(ABC):
    """One node's share of a window. Each `async for` yields the same batches in order.

    Rows follow the order of the files, whatever the number of threads, and the last batch may be
    short. The values of a `SlotBatch` may be views of the window, so copy them to change them.
    To end a streamed pass early and at once, iterate inside `contextlib.aclosing(aiter(window))`.

    Attributes:
        files: The files, in the order of their rows.
        rows: The number of rows, or None when streaming.
    """

    may_be_empty = True

    def __init__(self, files: Sequence[str], rows: int | None, batch_size: int) -> None:
        self.files = tuple(files)
        self.rows = rows
        self._batch_size = batch_size

    async def __aiter__(self) -> AsyncGenerator[SlotBatch, None]:
        batcher = Batcher(self._batch_size)
        async with aclosing(self._blocks()) as blocks:
            async for block in blocks:
                for batch in batcher.add(block):
                    yield batch
                    await asyncio.sleep(0)  # The caller's loop may hold no other await.
        if (last := batcher.finish()) is not None:
            yield last

    @abstractmethod
    def _blocks(self) -> AsyncGenerator[SlotBatch, None]: ...


class LoadedWindow(Window):
    def __init__(self, files: Sequence[str], blocks: list[SlotBatch], batch_size: int) -> None:
        super().__init__(files, sum(block.rows for block in blocks), batch_size)
        self._loaded = blocks

    async def _blocks(self) -> AsyncGenerator[SlotBatch, None]:
        for block in self._loaded:
            yield block


class StreamedWindow(Window):
    def __init__(
        self, files: Sequence[str], read: ReadFile, batch_size: int, streams: set["FilePass"]
    ) -> None:
        super().__init__(files, None, batch_size)
        self._read = read
        self._streams = streams

    async def _blocks(self) -> AsyncGenerator[SlotBatch, None]:
        stream = FilePass(self.files, self._read)
        self._streams.add(stream)
        try:
            while (block := await stream.next()) is not None:
                yield block
        finally:
            try:
                await stream.close()
            finally:
                self._streams.discard(stream)


class FilePass:
    """One pass over some files, on a thread that stays one block ahead."""

    def __init__(self, files: Sequence[str], read: ReadFile) -> None:
        self._threads = Threads()
        self._blocks = self._read_all(files, read)
        self._ahead = self._threads.start(next, self._blocks, None)

    async def next(self) -> SlotBatch | None:
        await asyncio.wait([self._ahead])
        if self._threads.stop.is_set():
            raise RuntimeError("the dataset was closed before this pass over the window ended.")
        block: SlotBatch | None = self._ahead.result()
        self._ahead = self._threads.start(next, self._blocks, None)
        return block

    async def close(self) -> None:
        if not self._threads.stop.is_set():
            self._threads.start(self._blocks.close)  # It ends the converter, and closes the file.
        await self._threads.close()

    def _read_all(self, files: Sequence[str], read: ReadFile) -> Generator[SlotBatch, None, None]:
        for path in files:
            yield from read(path, self._threads.stop)


async def load_blocks(files: Sequence[str], read: ReadFile, thread_count: int) -> list[SlotBatch]:
    """Read the files side by side. The rows, and the error if any, follow the files' order."""
    async with Threads(thread_count) as threads:
        jobs: list[asyncio.Future[list[SlotBatch]]] = []
        for path in files:
            jobs.append(threads.start(list, read(path, threads.stop)))
            await asyncio.sleep(0)  # A window may have very many files.
        return [block for job in jobs for block in await outcome(job)]
