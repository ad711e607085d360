"""Kills the generators, the judge, the learner and the server of a journalled `RolloutQueue`.

`python -m tests.soak.rollouts --kills 100` prints its counts, and fails unless they add up.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from rbcore.service import ReplayClient, ReplayServer, RolloutQueue
from tests.waiting import PATIENCE

GROUP, BATCH, MAX_LAG = 4, 16, 2
SCHEMA = {"prompt": "int64", "row": "int64", "version": "int64", "tokens": ("int64", (None,))}
ROLES = ["server", "generator-0", "generator-1", "judge", "learner"]


async def server(address, folder):
    queue = RolloutQueue(
        256,
        schema=SCHEMA | {"reward": "int64"},
        group_by="prompt",
        group_size=GROUP,
        late=["reward"],
        max_lag=MAX_LAG,
        rows_per_version=BATCH,
        expire=1,
    )
    options = {"journal": True, "snapshot_interval": 0.7, "accept_weights": True}
    async with ReplayServer(address, {"t": queue}, snapshot_dir=folder / "saved", **options):
        await asyncio.Event().wait()


async def generator(client, _):
    for prompt in itertools.count(random.getrandbits(40) << 16):
        await client.reserve("t", GROUP)
        version, _ = await client.latest("policy")
        for row in range(prompt * GROUP, (prompt + 1) * GROUP):
            await asyncio.sleep(0.002)
            tokens = [row] * (1 + row % 9)
            await client.add(
                "t", {"prompt": prompt, "row": row, "version": version, "tokens": tokens}
            )


async def judge(client, _):
    while True:
        todo = await client.take("t", 8, missing="reward")
        await asyncio.sleep(0.002)
        await client.update("t", todo.ids, {"reward": [row[-1] + 1 for row in todo["tokens"]]})


async def learner(client, folder):
    with (folder / "trained").open("ab", buffering=0) as log:
        while True:
            version = await client.publish("policy", 0)
            batch = await client.take("t", BATCH)
            rows = batch["row"].reshape(-1, GROUP)
            assert (rows == batch["prompt"][::GROUP, None] * GROUP + np.arange(GROUP)).all(), rows
            assert (batch["reward"] == batch["row"] + 1).all()
            assert version - batch["version"].min() <= MAX_LAG
            await asyncio.sleep(0.005)
            await client.ack("t", batch.ids)
            log.write(rows.tobytes())


async def play(role, folder):
    address = f"unix://{folder}/socket"
    if role == "server":
        await server(address, folder)
    async with ReplayClient(address, name=role, connect_timeout=PATIENCE) as client:
        await globals()[role.partition("-")[0]](client, folder)


async def soak(kills, folder, stack):
    def start(role):
        command = [sys.executable, "-m", __spec__.name, "--role", role, "--folder", folder]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.kill)
        return process

    async def until_it_goes_on():
        """Each role has had to do its part for this."""
        wanted = None
        async with asyncio.timeout(PATIENCE):
            while True:
                assert all(process.poll() is None for process in processes.values())
                status = await client.status()
                table, present = status["tables"]["t"], [c["connected"] for c in status["clients"]]
                counted = sum(table[f"rows_{each}"] for each in ("acked", "stale", "expired"))
                assert table["rows_inserted"] == counted + table["size"], table
                if wanted is None and present == [True] * len(ROLES):
                    wanted = table["rows_acked"] + (MAX_LAG + 2) * BATCH
                elif wanted is not None and table["rows_acked"] >= wanted:
                    return table
                await asyncio.sleep(0.02)

    processes, killed = {role: start(role) for role in ROLES}, Counter()
    async with ReplayClient(f"unix://{folder}/socket", connect_timeout=PATIENCE) as client:
        table, dice = await until_it_goes_on(), random.Random(0)
        for role in (ROLES + dice.choices(ROLES, k=kills))[:kills]:
            await asyncio.sleep(dice.random() / 20)
            processes[role].kill()
            processes[role].wait()
            processes[role] = start(role)
            killed[role] += 1
            table = await until_it_goes_on()
        processes["learner"].kill()
        processes["learner"].wait()
        table = (await client.status())["tables"]["t"]
    trained = np.fromfile(folder / "trained", np.int64)
    assert len(set(trained)) == len(trained), "a row was acknowledged twice"
    # A learner may die between its `ack` and its note of that.
    assert 0 <= table["rows_acked"] - len(trained) <= (killed["learner"] + 1) * BATCH
    keys = "rows_inserted", "rows_acked", "rows_stale", "rows_expired", "size"
    return {"kills": killed, **{key: table[key] for key in keys}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        asyncio.run(play(options.role, options.folder))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        print(json.dumps(asyncio.run(soak(options.kills, Path(folder), stack))))


if __name__ == "__main__":
    main()
