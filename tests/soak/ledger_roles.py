"""The processes of `ledger.py`. They are forked from one that has imported this, and so torch."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import random
import threading
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import aionet
import rbcore
from rbcore._internal import Holder
from rbcore.service import Queue, ReplayClient, ReplayServer, Table
from tests.waiting import until
from training import EpochRunner, ErrorRecorder, RankError, ReplayLoader, Trainer

WRITERS, BATCH_SIZE, BATCHES = 4, 8, 4
QUEUE_SIZE = 8 * BATCH_SIZE * BATCHES
SENT, FLUSHED = 1, 2
# The cells of `Ledger.board`. A trap holds its rank plus one, until it is sprung.
EPOCH, TRAP, FINISH = range(3)
SPRUNG = -1
LOSSES = {3: "its server", 4: "another rank"}  # by exit status

torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much more of torch.


@dataclasses.dataclass(frozen=True)
class Ledger:
    """What all processes know. Its mapped files keep what a killed one wrote last."""

    folder: Path
    address: str
    rows_per_writer: int

    @property
    def filler(self):
        """The number of the rows that only complete the last epoch."""
        return WRITERS * self.rows_per_writer

    def rows(self, mode="r+"):
        return np.memmap(
            self.folder / "rows", np.uint8, mode, shape=(WRITERS, self.rows_per_writer)
        )

    def board(self, mode="r+"):
        return np.memmap(self.folder / "board", np.int64, mode, shape=3)


def play(role, *arguments):
    def end_with_parent():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        asyncio.run(role(*arguments))
    except aionet.PeerLost:
        os._exit(3)
    except RankError:
        os._exit(4)


@contextlib.asynccontextmanager
async def serving(ledger):
    buffer = rbcore.ReplayBuffer(QUEUE_SIZE, sampler=rbcore.Fifo(), max_uses=1)
    table = Table(buffer, limiter=Queue())
    async with ReplayServer(
        ledger.address,
        {"jobs": table},
        snapshot_dir=ledger.folder / "server",
        snapshot_interval=0.7,
        journal=True,
        peer_timeout=5,
    ):
        yield table


async def server(ledger):
    async with serving(ledger):
        await asyncio.Event().wait()


async def writer(ledger, index, proxy, seed):
    rows, board, chance = ledger.rows()[index], ledger.board(), random.Random(seed)
    start = flushed = np.count_nonzero(rows)  # No number is sent twice.
    async with ReplayClient(proxy, name=f"writer-{index}", connect_timeout=120) as client:
        while not board[FINISH]:
            for _ in range(chance.randint(1, 3)):
                stop = start + chance.randint(1, 8)
                assert stop <= len(rows), "the ledger has run out of numbers"
                for number in range(start, stop):  # in order, so that a kill leaves no gap
                    rows[number] = SENT
                await client.extend("jobs", {"n": index * len(rows) + np.arange(start, stop)})
                start = stop
                await asyncio.sleep(chance.uniform(0, 0.04))
            await client.flush()
            rows[flushed:start], flushed = FLUSHED, start


class Counter(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(size))


async def learner(ledger, rank, ranks, meeting, hosts):
    torch.set_num_threads(1)
    board = ledger.board()
    set_trap(board, rank)
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)

    def step(model, batch):
        # The ranks' gradients are averaged, so this adds one for each row.
        return {"loss": -ranks * model.counts[batch["n"]].sum()}

    def after_epoch(event):
        board[EPOCH] = event.epoch

    model = Counter(ledger.filler + 1)
    client = ReplayClient(ledger.address, name=f"learner-{rank}", connect_timeout=120)
    async with serving(ledger) if hosts else client as source:
        table = None if hosts else "jobs"
        await EpochRunner(
            Trainer(model, torch.optim.SGD(model.parameters(), lr=1), step),
            {
                "jobs": ReplayLoader(
                    source, BATCH_SIZE, batches=BATCHES, table=table, ack="checkpoint"
                )
            },
            ErrorRecorder([]),
            epochs=10**9,
            run_dir=ledger.folder / "run",
            resume=True,
            after_epoch=after_epoch,
            progress=False,
        ).run()


def set_trap(board, rank):
    """On request, hold this rank between a checkpoint and its ack, until somebody is killed."""
    ack = Holder.ack

    async def trapped(holder, ids):
        if board[TRAP] == rank + 1:
            board[TRAP] = SPRUNG
            await until(lambda: board[TRAP] != SPRUNG)
        await ack(holder, ids)

    Holder.ack = trapped
