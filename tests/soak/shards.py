"""Every flushed row is on the shards exactly once, and the learner goes on, whatever befalls them.

Eight writers and a learner use four journalled shards. With "kill", one shard after another is
killed and restarted. With "freeze", some are stopped instead, and some of either kind stay away
beyond `peer_timeout`.

    python -m tests.soak.shards [--blows 50] [--seed 0]
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rbcore
from rbcore.service import ReplayClient, ReplayServer, ServerRestarted, Table

SHARDS, WRITERS, ROWS_PER_FLUSH = 4, 8, 8
PEER_TIMEOUT = 3.0
LONGEST_WAIT = 2.0


def serve(address, folder):
    async def until_the_parent_ends():
        table = Table(rbcore.ReplayBuffer(1 << 21, sampler=rbcore.Prioritized()))
        async with ReplayServer(
            address, {"t": table}, snapshot_dir=folder, snapshot_interval=2, journal=True
        ):
            await asyncio.to_thread(multiprocessing.parent_process().join)
            os._exit(1)

    asyncio.run(until_the_parent_ends())


class Shard:
    def __init__(self, context, port, folder):
        self.address = f"tcp://127.0.0.1:{port}"
        self._context, self._folder = context, folder
        self.start()

    def start(self):
        self._process = self._context.Process(target=serve, args=(self.address, self._folder))
        self._process.start()

    def kill(self):
        self._process.kill()
        self._process.join()
        assert self._process.exitcode == -signal.SIGKILL, "a shard has failed by itself"
        self._process.close()

    async def suffer(self, is_frozen, seconds):
        if is_frozen:
            os.kill(self._process.pid, signal.SIGSTOP)
        else:
            self.kill()
        try:
            await asyncio.sleep(seconds)
        finally:
            if is_frozen:
                os.kill(self._process.pid, signal.SIGCONT)
            else:
                self.start()


class Books:
    def __init__(self):
        self.numbers = itertools.count(step=ROWS_PER_FLUSH)
        self.flushed = []
        self.counts = collections.Counter()
        self.longest_wait = 0.0
        self.is_over = False


async def write(client, books):
    while not books.is_over:
        rows = next(books.numbers) + np.arange(ROWS_PER_FLUSH)
        await client.extend("t", {"n": rows[1:]})
        await client.add("t", {"n": rows[0]})
        try:
            await client.flush()
            books.flushed.append(rows)
        except ServerRestarted as error:
            books.counts["rows that flush put in doubt"] += error.unconfirmed
        await asyncio.sleep(0.02)


async def learn(client, books):
    while not books.is_over:
        started = time.monotonic()
        batch = await client.sample("t", 64)
        await client.update_priorities("t", batch.ids, 1.0 + batch["n"] % 3)
        books.longest_wait = max(books.longest_wait, time.monotonic() - started)
        books.counts["batches"] += 1
        await asyncio.sleep(0.005)


async def strike(shards, books, how, blows, chance):
    for blow in range(blows):
        await asyncio.sleep(chance.uniform(0.2, 0.8))
        is_frozen = how == "freeze" and blow % 3 != 2
        is_long = how == "freeze" and blow % 2 == 1
        seconds = PEER_TIMEOUT * 1.5 if is_long else chance.uniform(0, 1.5 if is_frozen else 0.3)
        await chance.choice(shards).suffer(is_frozen, seconds)
        books.counts["freezes" if is_frozen else "kills"] += 1
        books.counts["beyond peer_timeout"] += is_long


async def audit(addresses, books):
    sent, flushed = next(books.numbers), np.concatenate(books.flushed)
    async with ReplayClient(addresses) as client:
        found = np.concatenate([batch["n"] async for batch in client.scan("t")])
    counts = np.bincount(found, minlength=sent)
    return {
        **books.counts,
        "flushed": len(flushed),
        "flushed and there once": int((counts[flushed] == 1).sum()),
        "there more than once": int((counts > 1).sum()),
        "there but never sent": int(counts[sent:].sum()),
        "the learner's longest wait": round(books.longest_wait, 3),
    }


async def run(folder, how, blows, seed):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rbcore.service"])
    shards, books = [], Books()
    async with contextlib.AsyncExitStack() as stack:
        for index in range(SHARDS):
            reserved = stack.enter_context(socket.socket())  # It keeps the port for the shard.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            shards.append(Shard(context, reserved.getsockname()[1], folder / f"shard-{index}"))
            stack.callback(shards[-1].kill)
        addresses = [shard.address for shard in shards]
        learner, *writers = [
            await stack.enter_async_context(ReplayClient(addresses, peer_timeout=PEER_TIMEOUT))
            for _ in range(1 + WRITERS)
        ]
        async with asyncio.TaskGroup() as tasks:
            for writer in writers:
                tasks.create_task(write(writer, books))
            tasks.create_task(learn(learner, books))
            await strike(shards, books, how, blows, random.Random(seed))
            books.is_over = True
        return await audit(addresses, books)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--blows", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, is_sound = parser.parse_args(), True
    for how in "kill", "freeze":
        with tempfile.TemporaryDirectory() as folder:
            report = asyncio.run(run(Path(folder), how, arguments.blows, arguments.seed))
        print(how, json.dumps(report, indent=2), flush=True)
        is_sound &= report["flushed and there once"] == report["flushed"] > 0
        is_sound &= report["there more than once"] == report["there but never sent"] == 0
        is_sound &= report["the learner's longest wait"] <= LONGEST_WAIT
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
