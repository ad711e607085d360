"""How long a killed server takes to start again, from its journal or from a snapshot."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from bench.journal.disk import new_folder
from bench.journal.libraries.ours import connect
from bench.journal.rates import write_rows
from bench.journal.rows import ROW, Source
from bench.journal.server import running

# Each chunk is flushed, or a client would merge them into fewer, larger entries.
CLIENTS, WIDTH = 8, 256


@asynccontextmanager
async def restarts(rows: int, saved: bool) -> AsyncIterator[Callable[[float], float]]:
    def run_round(seconds: float) -> float:
        with running(folder, "uniform", rows, journal=True) as server:
            server.call("audit", rows=rows)
            elapsed: float = server.call("start_seconds")
        for path in set(folder.iterdir()) - files:  # so that every round finds the same folder
            path.unlink()
        return elapsed

    with new_folder() as folder:
        with running(folder, "uniform", rows, journal=True) as server:
            address = server.call("address")
            async with AsyncExitStack() as stack:
                clients = [
                    await stack.enter_async_context(connect(address)) for _ in range(CLIENTS)
                ]
                await write_rows(clients, Source(), WIDTH, rows)
            if saved:
                server.call("save")
        files = set(folder.iterdir()) - {folder / ".lock"}  # which notes the newest segment
        if ((folder / "server.snapshot").stat().st_size >= ROW.itemsize * WIDTH) != saved:
            raise RuntimeError("the rows are not in the file that this contender is to read")
        yield run_round
