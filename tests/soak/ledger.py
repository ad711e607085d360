"""Every flushed row is in the final model exactly once, whatever is killed and when.

Four writers send numbered rows through a cutting proxy into a journalled queue, and a learner with
ack="checkpoint" counts them in its model. One run goes through every layout, on the same folders.

    python -m tests.soak.ledger [--kills 200] [--seed 0]
"""

import argparse
import asyncio
import collections
import itertools
import json
import multiprocessing
import random
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rbcore.service import ReplayClient
from tests.proxy import CuttingProxy
from tests.soak import ledger_roles as roles
from tests.waiting import PATIENCE, until


class Layout(NamedTuple):
    ranks: int
    hosted: bool
    """Whether the server is inside rank 0."""


LAYOUTS = [Layout(1, False), Layout(2, True), Layout(1, True), Layout(2, False)]
KILLS_PER_LAYOUT = 10
WRITERS = [f"writer-{index}" for index in range(roles.WRITERS)]


class Crew:
    """Starts each process, and starts it again whenever it has ended."""

    def __init__(self, ledger, proxy, seed):
        self.layout = LAYOUTS[0]
        self.lost_a_peer = collections.Counter()
        self._ledger, self._proxy, self._board = ledger, proxy, ledger.board()
        self._serials = itertools.count(seed << 32)
        self._running = {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([roles.__name__])

    @property
    def learners(self):
        return [f"learner-{rank}" for rank in range(self.layout.ranks)]

    @property
    def is_writing(self):
        return any(name in self._running for name in WRITERS)

    def kill(self, *names):
        for name in names:
            if (process := self._running.pop(name, None)) is not None:
                process.kill()
                process.join()
                assert process.exitcode in (-9, 0, *roles.LOSSES), f"{name} has failed"
                process.close()

    def close(self):
        for process in self._running.values():
            process.kill()
            process.join()

    def change(self, layout):
        self.kill(*self.learners, *(["server"] if layout.hosted else []))
        self.layout = layout

    async def supervise(self):
        while True:
            for name, process in list(self._running.items()):
                if process.exitcode is not None:
                    if loss := roles.LOSSES.get(process.exitcode):
                        self.lost_a_peer[f"{name} lost {loss}"] += 1
                    self.kill(name)
            self.start_the_missing()
            await asyncio.sleep(0.1)  # Meanwhile a rank may find out that the other has died.

    def start_the_missing(self):
        ranks, hosted = self.layout
        if not hosted and "server" not in self._running:
            self._start("server", roles.server)
        for index, name in enumerate(WRITERS):
            if name not in self._running and not self._board[roles.FINISH]:
                self._start(name, roles.writer, index, self._proxy, next(self._serials))
        if not all(name in self._running for name in self.learners):
            self.kill(*self.learners)  # as torchrun does
            meeting = self._ledger.folder / f"meeting-{next(self._serials)}"
            for rank, name in enumerate(self.learners):
                self._start(name, roles.learner, rank, ranks, meeting, hosted and rank == 0)

    def _start(self, name, role, *arguments):
        process = self._context.Process(target=roles.play, args=(role, self._ledger, *arguments))
        process.start()
        self._running[name] = process


async def kill_at_random(crew, board, kills, chance):
    """Return how many kills of each kind there were."""
    counts = collections.Counter()
    stint = max(1, min(KILLS_PER_LAYOUT, kills // len(LAYOUTS)))
    for number in range(kills):
        layout = LAYOUTS[number // stint % len(LAYOUTS)]
        if layout != crew.layout:
            crew.change(layout)
        server = "learner-0" if layout.hosted else "server"
        learner = chance.choice(crew.learners)
        victim = chance.choice([server, learner, chance.choice(WRITERS)])
        # A layout ends in the trap, so that the next one has to acknowledge its rows.
        is_last = number % stint == stint - 1
        if is_last or chance.random() < 0.15:
            victim = learner if is_last else chance.choice([server, learner])
            board[roles.TRAP] = 1 + crew.learners.index(learner)
            await until(lambda: board[roles.TRAP] == roles.SPRUNG)
            counts["between a checkpoint and its ack"] += 1
        else:
            if chance.random() < 0.6:  # The others may hit a start or a recovery.
                await until(lambda before=int(board[roles.EPOCH]): board[roles.EPOCH] > before)
            await asyncio.sleep(chance.uniform(0, 0.4))
        crew.start_the_missing()
        crew.kill(victim)
        board[roles.TRAP] = 0
        counts[victim.partition("-")[0]] += 1
        counts["on two ranks"] += layout.ranks == 2
        counts["with the server inside the learner"] += layout.hosted
    return counts


async def drain(crew, ledger):
    """Let the writers finish, and complete the last epoch, until the queue is empty."""
    ledger.board()[roles.FINISH] = 1
    await until(lambda: not crew.is_writing)
    epoch = crew.layout.ranks * roles.BATCHES * roles.BATCH_SIZE
    async with asyncio.timeout(PATIENCE), ReplayClient(ledger.address) as client:
        while size := await client.size("jobs"):
            if size < epoch:
                await client.extend("jobs", {"n": np.full(epoch - size, ledger.filler)})
                await client.flush()
            await asyncio.sleep(0.2)


def audit(ledger):
    saved = torch.load(ledger.folder / "run/checkpoint_last.pth", weights_only=True)
    counts, rows = saved["model_state_dict"]["counts"].numpy()[:-1], ledger.rows().reshape(-1)
    flushed, unsure = counts[rows == roles.FLUSHED], counts[rows == roles.SENT]
    return {
        "checkpoints": saved["epoch"],
        "flushed": len(flushed),
        "flushed and counted once": int((flushed == 1).sum()),
        "sent but not flushed": len(unsure),
        "of those, counted once": int((unsure == 1).sum()),
        "counted more than once": int((counts > 1).sum()),
        "counted but never sent": int(np.count_nonzero(counts[rows == 0])),
    }


async def run(folder, kills, seed):
    started = time.monotonic()
    with socket.socket() as reserved:  # Bound but not listening, it keeps the port for the server.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        ledger = roles.Ledger(folder, address, rows_per_writer=20_000 + 400 * kills)
        ledger.rows("w+")
        board = ledger.board("w+")
        async with CuttingProxy(address, cuts=10**9, max_bytes=(8000, 3000), seed=seed) as proxy:
            crew = Crew(ledger, proxy.address, seed)
            try:
                async with asyncio.TaskGroup() as tasks:
                    supervisor = tasks.create_task(crew.supervise())
                    counts = await kill_at_random(crew, board, kills, random.Random(seed))
                    await drain(crew, ledger)
                    supervisor.cancel()
            finally:
                crew.close()
    return {
        "kills": counts,
        "cut connections": sum(proxy.cuts),
        "ended by a lost peer": crew.lost_a_peer,
        **audit(ledger),
        "seconds": round(time.monotonic() - started),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = asyncio.run(run(Path(folder), arguments.kills, arguments.seed))
    print(json.dumps(report, indent=2))
    is_exact = report["flushed and counted once"] == report["flushed"] > 0
    return int(
        not is_exact or report["counted more than once"] + report["counted but never sent"] > 0
    )


if __name__ == "__main__":
    sys.exit(main())
