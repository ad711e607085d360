"""A session that uses every operation of the protocol, and the means to record and replay it.

`python -m tests.rbcore.service.capture FILE` records one. A line is a frame in hex, behind `>`
if the client sent it and `<` if the server did. A released version's capture never changes.
"""

import asyncio
import contextlib
import struct
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rbcore
from rbcore.service import ReplayClient, ReplayServer, ServerFinished, Table
from rbcore.service._table import ids
from tests.rbcore.service.rig import LOOPBACK, step
from tests.waiting import until

CLIENT, SERVER = ">", "<"
FIRST_ID = 1_800_000_000_000_000_000


@contextlib.asynccontextmanager
async def serving():
    """The session's server. None of its draws depends on the random generator."""
    tables = {
        "rows": Table(rbcore.ReplayBuffer(10, sampler=rbcore.Prioritized(alpha=1.0))),
        "steps": Table(rbcore.TransitionBuffer(10, n_step=2, gamma=0.5, sampler=rbcore.Fifo())),
    }

    async def finish_when_asked():
        clients = lambda: server.status()["clients"]  # noqa: E731
        await until(lambda: any("weights 'end'" in each["waiting_for"] for each in clients()))
        await server.finish()

    async with contextlib.AsyncExitStack() as stack:
        with mock.patch.object(ids, "time", mock.Mock(time_ns=lambda: FIRST_ID)):
            server = await stack.enter_async_context(ReplayServer(LOOPBACK, tables))
        await server.publish("policy", {"w": np.float32([1.5, -2]), "step": 7})
        finishing = asyncio.create_task(finish_when_asked())
        try:
            yield server, tables
        finally:
            finishing.cancel()
            await asyncio.wait([finishing])


def row(n):
    return {"n": n, "episode": n // 3, "obs": {"pixels": np.uint8([[n, 255]]), "speed": n / 2}}


async def converse(address):
    """The client's part. Each write is flushed, so that no timer decides where chunks end."""
    async with ReplayClient(address, name="recorded", prefetch=0) as client:
        for n in range(2):
            await client.add("rows", row(n), priority=n or None)
            await client.flush()
        pixels = np.uint8([[[n, 255]] for n in (2, 3, 4)])
        columns = {"n": [2, 3, 4], "episode": [0, 1, 1]}
        columns["obs"] = {"pixels": pixels, "speed": [1.0, 1.5, 2.0]}
        await client.extend("rows", columns, priorities=[2, 3, 4])
        await client.flush()
        await client.add("steps", step(0, reward=1), stream=5)
        await client.flush()
        steps = [step(1, reward=2), step(50, reward=100), step(2, reward=4, terminated=True)]
        columns = {key: np.array([each[key] for each in steps]) for key in steps[0]}
        await client.extend("steps", columns, stream=[5, 6, 5])
        await client.flush()

        batch = await client.sample("steps", 4, replace=False)
        assert batch["reward"].tolist() == [2, 4, 100, 4]
        assert batch["discount"].tolist() == [0.25, 0, 0.5, 0]
        assert batch["next_obs"].tolist() == [[2], [3], [51], [3]]
        rows = FIRST_ID + np.arange(5)
        await client.update_priorities("rows", rows, [0, 0, 0, 2.5, 0])
        batch = await client.sample("rows", 2)
        assert (batch.ids.tolist(), batch.weights.tolist()) == ([rows[3]] * 2, [1, 1])
        assert batch["obs"]["pixels"].tolist() == [[[3, 255]]] * 2
        batch = await client.sample_windows("rows", 1, length=3, by="episode", pad=True)
        assert (batch["n"].tolist(), batch.mask.tolist()) == ([[3, 4, 0]], [[True, True, False]])
        (group,) = await client.sample_groups("rows", 1, by="episode")
        assert group["n"].tolist() == [3, 4]
        await client.update("rows", rows[:1], {"n": [70]})
        await client.delete("rows", rows[1:2])
        assert (await client.get("rows", rows[[0, 2]]))["n"].tolist() == [70, 2]
        with pytest.raises(KeyError):
            await client.get("rows", rows[1:2])
        assert await client.size("rows") == 4

        version, weights = await client.latest("policy")
        assert (version, weights["w"].tolist(), weights["step"]) == (1, [1.5, -2], 7)
        status = await client.status()
        assert (status["tables"]["rows"]["size"], status["weights"]) == (4, {"policy": 1})
        with pytest.raises(TimeoutError, match="'policy' at version 1"):
            await client.latest("policy", newer_than=1, timeout=0)
        await client.clear("steps")
        with pytest.raises(ServerFinished):
            await client.latest("end")


async def read_frame(reader):
    prefix = await reader.readexactly(8)
    return prefix + await reader.readexactly(struct.unpack("<q", prefix)[0])


@contextlib.asynccontextmanager
async def connected(address):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))
    with contextlib.closing(writer):
        yield reader, writer


@contextlib.asynccontextmanager
async def listening(handle):
    """Give `handle` one connection, and yield the address. Leaving raises what `handle` does."""
    arrival = asyncio.Queue()

    async def serve():
        reader, writer = await arrival.get()
        with contextlib.closing(writer):
            await handle(reader, writer)

    listener = await asyncio.start_server(lambda *both: arrival.put_nowait(both), "127.0.0.1", 0)
    with contextlib.closing(listener):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(serve())
            yield f"tcp://127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def record(path):
    lines = []

    async def relay(side, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while frame := await read_frame(reader):
                lines.append(f"{side} {frame.hex()}\n")
                writer.write(frame)

    async def tap(reader, writer):
        async with connected(server.address) as (answers, onward):
            await asyncio.gather(relay(CLIENT, reader, onward), relay(SERVER, answers, writer))

    async with serving() as (server, _), listening(tap) as address:
        await converse(address)
    await asyncio.to_thread(path.write_text, "".join(lines))


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
