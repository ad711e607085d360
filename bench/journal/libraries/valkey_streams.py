"""A Valkey stream with one consumer group. It syncs before each answer, except in `adding`."""

import asyncio
import shutil
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import valkey  # type: ignore[import-not-found]
import valkey.asyncio  # type: ignore[import-not-found]

from bench.harness import Corrupt, NotMeasured
from bench.journal.libraries import Service
from bench.journal.rows import ROW
from bench.replay.rows import Columns

HOST, STREAM, GROUP, FIELD = "127.0.0.1", "rows", "learners", b"rows"
ENTRY_BYTES = 64 * ROW.itemsize
NAMES = list(ROW.names or ())


class Client:
    """`connection` is the blocking client or asyncio's, which have the same calls."""

    def __init__(self, connection: Any, blocking: bool) -> None:
        self._connection, self._blocking = connection, blocking

    async def write(self, columns: Columns) -> None:
        # One field for whole rows, since the client's time goes by the number of arguments.
        rows = np.empty(len(columns["number"]), ROW)
        for name, column in columns.items():
            rows[name] = column
        data = rows.tobytes()
        if len(data) == ENTRY_BYTES:
            await self._answer(self._connection.xadd(STREAM, {FIELD: data}))
            return
        # As a transaction it costs one sync, and not one for each piece that the server reads.
        pipeline = self._connection.pipeline(transaction=True)
        for start in range(0, len(data), ENTRY_BYTES):
            pipeline.xadd(STREAM, {FIELD: data[start : start + ENTRY_BYTES]})
        await self._answer(pipeline.execute())

    async def consume(self, count: int) -> Columns:
        connection, wanted = self._connection, count * ROW.itemsize // ENTRY_BYTES
        streams = await self._answer(connection.xreadgroup(GROUP, "one", {STREAM: ">"}, wanted))
        entries = streams[0][1] if streams else []
        if await self._answer(connection.xack(STREAM, GROUP, *(e[0] for e in entries))) != wanted:
            raise Corrupt(f"the stream gave {len(entries)} entries, not {wanted}")
        rows = np.frombuffer(b"".join(fields[FIELD] for _, fields in entries), ROW)
        return {name: rows[name] for name in NAMES}

    async def _answer(self, result: Any) -> Any:
        return result if self._blocking else await result


@asynccontextmanager
async def connect(port: int, blocking: bool) -> AsyncIterator[Client]:
    if blocking:
        with valkey.Valkey(HOST, port) as connection:
            yield Client(connection, blocking)
    else:
        async with valkey.asyncio.Valkey(host=HOST, port=port) as connection:
            yield Client(connection, blocking)


@asynccontextmanager
async def serve(folder: Path, command: str, blocking: bool) -> AsyncIterator[Service]:
    async def compact() -> None:
        admin.xtrim(STREAM, maxlen=0, approximate=False)
        admin.bgrewriteaof()
        while admin.info("persistence")["aof_rewrite_in_progress"]:
            await asyncio.sleep(0.02)

    with running(command, folder) as port, valkey.Valkey(HOST, port) as admin:
        admin.xgroup_create(STREAM, GROUP, mkstream=True)
        yield Service(partial(connect, port, blocking), compact)


class Adder:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def add(self, row: Columns) -> None:
        self._connection.xadd(STREAM, {FIELD: np.array(tuple(row.values()), ROW).tobytes()})

    def drain(self) -> Columns:
        entries = self._connection.xrange(STREAM)
        self._connection.xtrim(STREAM, maxlen=0, approximate=False)
        rows = np.frombuffer(b"".join(fields[FIELD] for _, fields in entries), ROW)
        return {name: rows[name] for name in NAMES}


@contextmanager
def adding(folder: Path, command: str) -> Iterator[Adder]:
    with running(command, folder, "everysec") as port, valkey.Valkey(HOST, port) as connection:
        yield Adder(connection)


@contextmanager
def running(command: str, folder: Path, syncs: str = "always") -> Iterator[int]:
    """Yield the port of a new server, once that listens."""
    if shutil.which(command) is None:
        raise NotMeasured(
            f"{command} is not on PATH; run `micromamba create -p DIR -c conda-forge "
            "valkey-server` and add DIR/bin, or install your system's package"
        )
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    log = folder / "log"
    log.touch()
    settings = {
        "bind": HOST,
        "port": str(port),
        "dir": str(folder),
        "logfile": str(log),
        "appendonly": "yes",
        "appendfsync": syncs,
        # Ours takes no snapshot during a round either.
        "save": "",
        "auto-aof-rewrite-percentage": "0",
    }
    options = [word for name, value in settings.items() for word in (f"--{name}", value)]
    with subprocess.Popen([command, *options]) as server:
        try:
            # By its log, since an answer could come from another server that took the port first.
            while "Ready to accept connections" not in log.read_text():
                if server.poll() is not None:
                    raise RuntimeError(f"{command} has exited: {log.read_text()[-500:]}")
                time.sleep(0.01)
            yield port
        finally:
            server.kill()
