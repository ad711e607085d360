"""A queue of numbered rows, each way to reach it, and a runner that records what it is given."""

import asyncio
import contextlib

import numpy as np
import torch

import rbcore
import training
from rbcore.service import BlockingReplayClient, Queue, ReplayClient, ReplayServer, Table

KINDS = ["table", "client", "blocking"]
LOOPBACK = "tcp://127.0.0.1:0"


def queue(size=100, **options):
    buffer = rbcore.ReplayBuffer(size, sampler=rbcore.Fifo(), max_uses=1)
    return Table(buffer, limiter=Queue(**options))


async def filled(rows, size=100, **options):
    table = queue(size, **options)
    await table.extend({"n": np.arange(rows)})
    return table


@contextlib.asynccontextmanager
async def reached(table, kind, journal=None):
    """Give the server, and a function that makes loaders of 4 rows a batch."""
    async with contextlib.AsyncExitStack() as stack:
        server = ReplayServer(
            LOOPBACK, {"jobs": table}, snapshot_dir=journal, journal=bool(journal)
        )
        await stack.enter_async_context(server)
        source, name = table, None if kind == "table" else "jobs"
        if kind == "client":
            source = await stack.enter_async_context(ReplayClient(server.address))
        elif kind == "blocking":
            source = await asyncio.to_thread(BlockingReplayClient(server.address).__enter__)
            stack.push_async_callback(asyncio.to_thread, source.__exit__, None, None, None)
        yield server, lambda **options: training.ReplayLoader(source, 4, table=name, **options)


def taken(server):
    return sum(server.status()["tables"]["jobs"]["rows_taken"].values())


async def rest_of(table):
    """Return the numbers of all rows in the table, which must be free to take."""
    if not len(table):
        return []
    batch = await table.take(len(table), timeout=10)
    await table.release(batch.ids)
    return batch["n"].tolist()


class Seen:
    """The numbers that a run has stepped on, which a checkpoint keeps as a model would."""

    def __init__(self):
        self.numbers = []

    def state_dict(self):
        return {"numbers": list(self.numbers)}

    def load_state_dict(self, state):
        self.numbers = state["numbers"]

    def runner(self, loaders, *, fail_at=None, epochs=1, **options):
        def step(model, batch):
            if fail_at in batch["n"].tolist():
                raise ArithmeticError("a bad batch")
            self.numbers += batch["n"].tolist()
            return {}

        return training.EpochRunner(
            training.Trainer(torch.nn.Identity(), None, step),
            loaders if isinstance(loaders, dict) else {"jobs": loaders},
            training.ErrorRecorder([]),
            epochs=epochs,
            state={"seen": self},
            progress=False,
            **options,
        )
