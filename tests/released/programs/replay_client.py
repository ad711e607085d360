"""`SCENE KIND ADDRESS`, where KIND is `async` or `blocking`. It ends by printing what it saw."""

import asyncio
import contextlib
import sys

import numpy as np
from rows import first, rows, steps
from talk import TOKEN, hear, plain, plain_batch, say

import aionet
from rbcore.service import BlockingReplayClient, ReplayClient

COUNTS = ("size", "capacity", "rows_inserted", "rows_sampled", "stale_updates")


class Awaitable:
    """Gives a blocking client the other's form, so that one scene serves both."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.to_thread(
            getattr(self._client, name), *args, **kwargs
        )


@contextlib.asynccontextmanager
async def connected(kind, address, **options):
    options = {"name": "actor", "token": TOKEN, "prefetch": 0, "peer_timeout": 120} | options
    if kind == "async":
        async with ReplayClient(address, **options) as client:
            yield client
    else:
        with BlockingReplayClient(address, **options) as client:
            yield Awaitable(client)


async def error_of(call):
    try:
        await call
    except Exception as error:
        return type(error).__name__
    return None


async def counts(client):
    tables = (await client.status())["tables"]
    return {name: {key: table[key] for key in COUNTS} for name, table in tables.items()}


async def first_id(client, table, field):
    """A served buffer's ids start from the clock. Here each row's field is its number."""
    batch = await client.sample(table, 1)
    return int(batch.ids[0] - batch[field][0])


async def fill(client):
    await client.add("rows", first(rows(0, 1)), priority=3.0)
    await client.extend("rows", rows(1, 30), priorities=np.arange(1.0, 30.0))
    await client.extend("rows", rows(30, 40))
    await client.add("steps", first(steps(0, 1)), stream=5, priority=2.0)
    await client.extend("steps", steps(1, 20), stream=5)
    await client.extend("steps", steps(20, 30), stream=6, priorities=np.arange(1.0, 11.0))
    for table in ("queue", "stack", "paced"):
        await client.extend(table, rows(0, 8))
    await client.flush()


async def use_rows(client):
    base = await first_id(client, "rows", "n")
    ids = base + np.arange(40)
    await client.update_priorities("rows", ids[:4], [50.0, 0.0, 7.0, 0.5])
    await client.update("rows", ids[4:6], {"n": [-4, -5]})
    await client.delete("rows", ids[6:8])
    await client.update_priorities("rows", ids[6:7], [9.0])  # stale
    batches = {
        "get": await client.get("rows", ids[2:6]),
        "sample": await client.sample("rows", 16, beta=0.7),
        "distinct": await client.sample("rows", 16, replace=False),
        "windows": await client.sample_windows("rows", 4, length=3, by="episode"),
        "padded": await client.sample_windows("rows", 4, length=20, by="episode", pad=True),
    }
    for number, group in enumerate(await client.sample_groups("rows", 2, by="episode")):
        batches[f"group {number}"] = group
    errors = [
        await error_of(client.get("rows", ids[6:7])),
        await error_of(client.update("rows", ids[:1], {"n": [0.5]})),
        await error_of(client.update_priorities("rows", ids[:1], [-1.0])),
        await error_of(client.sample("rows", 1, timeout=-1)),
        await error_of(client.size("no such table")),
        await error_of(client.sample_groups("rows", 1, by="no such field")),
    ]
    return {name: plain_batch(batch, base) for name, batch in batches.items()} | {"errors": errors}


async def use_steps(client):
    base = await first_id(client, "steps", "action")
    ids = base + np.arange(30)
    await client.update("steps", ids[3:4], {"reward": [100.0]})
    await client.update_priorities("steps", ids[:2], [20.0, 0.25])
    await client.delete("steps", ids[25:26])
    batches = [await client.get("steps", ids[:22]), await client.sample("steps", 8)]
    return [plain_batch(batch, base) for batch in batches]


async def use_limiters(client):
    seen = {}
    for table in ("queue", "stack", "paced"):
        seen[table] = [(await client.sample(table, 3))["n"].tolist() for _ in range(2)]
    # This call waits in the server, and is withdrawn.
    seen["too few"] = await error_of(client.sample("queue", 3, timeout=0.05))
    await client.extend("queue", rows(8, 9))
    seen["enough"] = (await client.sample("queue", 3))["n"].tolist()
    await client.clear("stack")
    seen["sizes"] = [await client.size(table) for table in ("rows", "queue", "stack")]
    return seen


async def use_weights(client):
    version, weights = await client.latest("policy")
    waited = await error_of(client.latest("policy", newer_than=version, timeout=0.05))
    say("publish")
    newer, news = await client.latest("policy", newer_than=version)
    return [plain(weights), waited, newer > version, plain(news)]


async def operations(connect):
    async def with_a_wrong_token():
        async with connect(token="wrong"):
            pass

    seen = {"wrong token": await error_of(with_a_wrong_token())}
    async with connect() as client:
        await fill(client)
        for use in (use_rows, use_steps, use_limiters, use_weights, counts):
            seen[use.__name__] = await use(client)
        seen["clients"] = [each["name"] for each in (await client.status())["clients"]]
    async with connect(name="late") as client:
        while not (news := await client.poll_latest("policy")):
            await asyncio.sleep(0.005)
        seen["polled"] = news[1]["round"]
        say("finish")
        with contextlib.suppress(aionet.Error):
            seen["finished"] = await error_of(client.sample("many", 1))
    return seen


async def stream(connect):
    """Write more than a table's credit, and read it back, with and without prefetching."""
    async with connect(max_pending_rows=256) as client:
        for start in range(0, 10_000, 50):
            await client.extend("many", rows(start, start + 50))
        await client.flush()
        size, base = await client.size("many"), await first_id(client, "many", "n")
        stored = await client.get("many", base + np.arange(size))
    async with connect(name="learner", prefetch=2) as client:
        batches = [await client.sample("many", 64) for _ in range(20)]
    return {
        "stored": stored["n"].tolist(),
        "drawn": [batch["n"].tolist() for batch in batches],
        "ids": [(batch.ids - base).tolist() for batch in batches],
    }


async def restart(connect):
    async with connect() as client:
        await fill(client)
        await use_rows(client)
        await use_limiters(client)
        held = await client.sample("rows", 8)
        before = await counts(client)
        say("restart")
        await hear()
        seen = {"before": before, "after": await counts(client)}
        seen["earlier ids"] = await error_of(client.get("rows", held.ids))
        drawable = await client.sample("rows", 37, replace=False)
        seen["numbers"] = sorted(drawable["n"].tolist())
        for table in ("rows", "steps", "paced"):
            batch = await client.sample(table, 4)
            seen[table] = plain([dict(batch), batch.weights])
        seen["group"] = plain(dict((await client.sample_groups("rows", 1, by="episode"))[0]))
        await client.extend("queue", rows(9, 11))
        await client.flush()
        seen["queue"] = (await client.sample("queue", 2))["n"].tolist()
    return seen


def main(scene, kind, address):
    play = {"operations": operations, "stream": stream, "restart": restart}[scene]
    say(asyncio.run(play(lambda **options: connected(kind, address, **options))))


main(*sys.argv[1:])
