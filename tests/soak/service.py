"""Soaks a real `aionet serve` on loopback: `python -m tests.soak.service --seconds 600`.

Actors join, leave and are killed, a learner samples and sets priorities, and snapshots are taken,
with both tables full. The server's resident memory must grow by less than 2% over the second
half, and its descriptors must return to their starting count.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from rbcore.service import ReplayClient

CAPACITY = 20_000
TABLES = ("rows", "steps")
ACTORS = 4
TICK = 0.25
TICKS_BETWEEN_DEPARTURES = 2
MAX_GROWTH = 0.02
CONFIG = f"""
address = "tcp://127.0.0.1:0"
peer_timeout = 5
snapshot_dir = "snapshots"
snapshot_interval = 5

[tables.rows]
capacity = {CAPACITY}
sampler = "prioritized"

[tables.steps]
buffer = "transitions"
capacity = {CAPACITY}
n_step = 3
frame_stack = 4
"""

# The parent has no thread and no event loop, so forking is safe, and spares each actor's imports.
PROCESSES = multiprocessing.get_context("fork")


async def work_until_terminated(address, name, step, pause):
    leaving = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leaving.set)
    async with ReplayClient(address, name=name) as client:
        for number in itertools.count():
            await step(client, number)
            await asyncio.sleep(pause)
            if leaving.is_set():
                return


def act(address, name):
    frames = np.random.default_rng().integers(256, size=(33, 16, 16), dtype=np.uint8)

    async def step(client, number):
        episode = np.full(32, number // 3)
        await client.extend("rows", {"obs": np.ones((32, 17), np.float32), "episode": episode})
        for index in range(32):
            row = {"obs": frames[index], "next_obs": frames[index + 1], "action": 0, "reward": 1.0}
            ends = {"terminated": index == 31 and number % 2 == 0, "truncated": False}
            await client.add("steps", row | ends, stream=number % 3)

    asyncio.run(work_until_terminated(address, name, step, pause=0.03))


def learn(address, batches):
    rng = np.random.default_rng(0)

    async def step(client, _number):
        batch = await client.sample("rows", 256, timeout=60)
        await client.update_priorities("rows", batch.ids, rng.random(256) + 0.01)
        await client.sample("steps", 32, timeout=60)
        await client.sample_windows("rows", 8, length=8, by="episode", timeout=60)
        batches.value += 1

    asyncio.run(work_until_terminated(address, "learner", step, pause=0.05))


class Crowd:
    """The clients' processes."""

    def __init__(self, address):
        self.address = address
        self.batches = PROCESSES.RawValue("q")
        self.learner = self.start(learn, address, self.batches)
        self.actors = []
        self.joined = self.killed = self.failed = 0
        self.rng = random.Random(0)

    def start(self, target, *arguments):
        process = PROCESSES.Process(target=target, args=arguments, daemon=True)
        process.start()
        return process

    def replace_an_actor(self):
        if self.actors:
            self.end(self.actors.pop(0), kill=self.rng.random() < 0.75)
        while len(self.actors) < ACTORS:
            self.actors.append(self.start(act, self.address, f"actor-{self.joined}"))
            self.joined += 1

    def end(self, process, *, kill):
        number = signal.SIGKILL if kill else signal.SIGTERM
        if process.is_alive():
            os.kill(process.pid, number)
        process.join(60)
        self.killed += process.exitcode == -signal.SIGKILL
        self.failed += process.exitcode not in (0, -number)
        process.kill()
        process.join()
        process.close()

    def close(self):
        for process in [*self.actors, self.learner]:
            self.end(process, kill=False)


@contextlib.contextmanager
def serving(folder):
    (folder / "soak.toml").write_text(CONFIG)
    command = [Path(sys.executable).with_name("aionet"), "serve", folder / "soak.toml"]
    with (
        (folder / "log").open("w") as log,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=log) as server,
    ):
        try:
            yield server, json.loads(server.stdout.readline())["address"]
        finally:
            if server.poll() is None:
                server.kill()
            print("The end of the server's log:", *log_lines(folder)[-5:], sep="\n  ")


def log_lines(folder):
    return (folder / "log").read_text().splitlines()


async def are_full(address):
    async with ReplayClient(address, name="soak") as client:
        return all([await client.size(table, timeout=60) == CAPACITY for table in TABLES])


def snapshot_time(folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / "snapshots/server.snapshot").stat().st_mtime_ns


def churn(server, crowd, folder, seconds):
    """Run for that long, and return what was seen: resident bytes, snapshot times and batches."""
    started, seen = time.monotonic(), []
    for tick in itertools.count():
        elapsed = time.monotonic() - started
        if elapsed >= seconds or server.poll() is not None:
            break
        if tick % TICKS_BETWEEN_DEPARTURES == 0:
            crowd.replace_an_actor()
        seen.append((server.memory_info().rss, snapshot_time(folder), crowd.batches.value))
        if tick % 60 == 0:
            print(
                f"{time.time() - server.create_time():4.0f} s  {seen[-1][0] / 2**20:.2f} MiB  "
                f"{server.num_fds()} descriptors  "
                f"{crowd.joined} joined  {crowd.killed} killed  {crowd.batches.value} batches",
                flush=True,
            )
        time.sleep(TICK)
    return seen


def settled_descriptors(server, wanted):
    """A killed actor has `peer_timeout` to come back, and a snapshot holds a file open."""
    deadline = time.monotonic() + 20
    while (count := server.num_fds()) != wanted and time.monotonic() < deadline:
        time.sleep(0.1)
    return count


def soak(folder, seconds):
    """Return each check's finding, and whether it passed."""
    with serving(folder) as (server, address):
        before = server.num_fds()
        with contextlib.closing(Crowd(address)) as crowd:
            first = churn(server, crowd, folder, seconds / 2)
            full = asyncio.run(are_full(address))
            second = churn(server, crowd, folder, seconds / 2)
        after = settled_descriptors(server, before)
        server.terminate()
        status = server.wait(60)
    # Medians over a tenth of each half, so that a snapshot in progress decides nothing.
    middle, end = (
        statistics.median(rss for rss, _, _ in half[-max(len(half) // 10, 1) :])
        for half in (first, second)
    )
    growth = end / middle - 1
    snapshots = len({written for _, written, _ in second}) - 1
    batches = second[-1][2] - second[len(second) // 2][2]
    errors = sum(" ERROR " in line for line in log_lines(folder))
    return {
        f"memory {middle / 2**20:.2f} to {end / 2**20:.2f} MiB, {growth:+.2%}": growth < MAX_GROWTH,
        f"descriptors {before} at the start, {after} at the end": after == before,
        "both tables full by half time": full,
        f"{crowd.joined} actors joined, {crowd.killed} killed": crowd.killed > 0,
        f"{crowd.failed} clients failed": crowd.failed == 0,
        f"{batches} batches in the last quarter": batches > 0,
        f"{snapshots} snapshots in the second half": snapshots > 0,
        f"{errors} errors in the server's log": errors == 0,
        f"exit status {status} on SIGTERM": status == 128 + signal.SIGTERM,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="from 20 to 86,400")
    seconds = parser.parse_args().seconds
    if not 20 <= seconds <= 86_400:
        parser.error("--seconds must be from 20 to 86,400")
    with tempfile.TemporaryDirectory() as folder:
        checks = soak(Path(folder), seconds)
    for finding, passed in checks.items():
        print("ok    " if passed else "FAILED", finding)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
