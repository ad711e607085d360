"""Many clients in one process, each of which yields to the loop after every `add`."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bench.harness import Corrupt, NotMeasured, Process, Program
from bench.harness.process import ROOT
from bench.journal.rows import Source, checked_numbers
from rbcore import ReplayBuffer
from rbcore.service import ReplayClient, ReplayServer, Table

TABLE = "rows"
CAPACITY = 4096
POOL_ROWS = 1024


@contextmanager
def adds(clients: int, release: str | None) -> Iterator[Callable[[float], dict[str, float]]]:
    """Rows a second. With a `release`, both ends run on that commit's build."""

    def start(role: str, **params: object) -> Process:
        program = replace(template, entry=f"{__name__}:{role}", params=params)
        process = stack.enter_context(Process(program))
        process.answer()
        return process

    def run_round(seconds: float) -> dict[str, float]:
        before = serving.call("counts")
        rows, elapsed = acting.call("act", seconds=seconds)
        inserted, processor_seconds = np.subtract(serving.call("counts"), before)
        if inserted != rows:
            raise Corrupt(f"the clients flushed {rows} rows, and the table took {inserted:.0f}")
        serving.call("audit")
        return {"value": rows / elapsed, "server's CPU a row": processor_seconds / rows}

    with ExitStack() as stack:
        template = Program("") if release is None else stack.enter_context(_on_release(release))
        serving = start("server")
        acting = start("actors", address=serving.call("address"), clients=clients)
        yield run_round


@contextmanager
def _on_release(commit: str) -> Iterator[Program]:
    """Yield a program that has this tree's `bench`, and that release's packages."""
    from tools.releases import KEPT, BuildError, build_release

    try:
        build = build_release(commit, kept=KEPT.resolve())
    except BuildError as error:
        raise NotMeasured(str(error)) from None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench").symlink_to(ROOT / "bench")
        prefix = ["env", "--chdir", folder, "--unset", "PYTHONPATH"]
        yield Program("", environment=str(build.programs.parent), prefix=prefix)


@asynccontextmanager
async def server() -> AsyncIterator[object]:
    def audit() -> None:
        checked_numbers(table.buffer.sample(len(table), replace=False))

    table = Table(ReplayBuffer(CAPACITY, seed=0))
    async with ReplayServer("tcp://127.0.0.1:0", {TABLE: table}) as serving:
        yield SimpleNamespace(
            address=lambda: serving.address,
            counts=lambda: (table.rows_inserted, time.process_time()),
            audit=audit,
        )


@asynccontextmanager
async def actors(address: str, clients: int) -> AsyncIterator[object]:
    async def write(client: ReplayClient, deadline: float) -> int:
        rows = 0
        while not rows or time.monotonic() < deadline:
            await client.add(TABLE, pool[rows % POOL_ROWS])
            await asyncio.sleep(0)
            rows += 1
        await client.flush()
        return rows

    async def act(seconds: float) -> tuple[int, float]:
        began = time.monotonic()
        rows = await asyncio.gather(*(write(client, began + seconds) for client in crowd))
        return sum(rows), time.monotonic() - began

    columns = Source().fresh(POOL_ROWS)
    pool = [{name: column[row] for name, column in columns.items()} for row in range(POOL_ROWS)]
    async with AsyncExitStack() as stack:
        crowd = [await stack.enter_async_context(ReplayClient(address)) for _ in range(clients)]
        yield SimpleNamespace(act=act)
