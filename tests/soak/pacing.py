"""Generators that are ten times as fast as the learner, and a tenth as fast.

`python -m tests.soak.pacing` prints the shares of rows dropped, and of time spent waiting.
"""

import asyncio
import itertools
import random
import time

from rbcore.service import ReplayClient, ReplayServer, RolloutQueue

GENERATORS, GROUP, BATCH = 4, 4, 32


async def run(speed, step_seconds, steps):
    schema = {"prompt": "int64", "version": "int64", "reward": "float32"}
    rules = {"max_lag": 2, "rows_per_version": BATCH, "expire": 600, "late": ["reward"]}
    queue = RolloutQueue(4096, schema=schema, group_by="prompt", group_size=GROUP, **rules)
    prompts, dice = itertools.count(), random.Random(0)
    group_seconds = step_seconds / speed * GENERATORS * GROUP / BATCH

    async def generate():
        async with ReplayClient(server.address) as client:
            for prompt in prompts:
                await client.reserve("t", GROUP)
                version, _ = await client.latest("policy")
                await asyncio.sleep(group_seconds * dice.uniform(0.5, 1.5))
                await client.extend("t", {"prompt": [prompt] * GROUP, "version": [version] * GROUP})

    async def judge():
        async with ReplayClient(server.address) as client:
            while True:
                todo = await client.take("t", BATCH, missing="reward")
                await client.update("t", todo.ids, {"reward": [1] * len(todo.ids)})

    async with (
        ReplayServer("tcp://127.0.0.1:0", {"t": queue}) as server,
        asyncio.TaskGroup() as all_,
    ):
        tasks = [all_.create_task(role()) for role in [generate] * GENERATORS + [judge]]
        began, waited = time.monotonic(), 0
        for _ in range(steps):
            await server.publish("policy", 0)
            asked = time.monotonic()
            batch = await queue.take(BATCH, timeout=60)
            waited += time.monotonic() - asked
            await asyncio.sleep(step_seconds)
            await queue.ack(batch.ids)
        waiting = waited / (time.monotonic() - began)
        for task in tasks:
            task.cancel()
    return {
        "dropped": (queue.rows_stale + queue.rows_expired) / queue.rows_inserted,
        "waiting": waiting,
    }


if __name__ == "__main__":
    for speed, step_seconds in (10, 0.1), (0.1, 0.01):
        print(
            f"generators at {speed} times the pace:",
            asyncio.run(run(speed, step_seconds, steps=100)),
        )
