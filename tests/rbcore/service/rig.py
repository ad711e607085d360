"""Small tables, rows and clients for the service's tests."""

import asyncio
import contextlib
import copy
import shutil

import numpy as np

import rbcore
from aionet._settings import ChannelSettings
from rbcore.service import Queue, ReplayClient, ReplayServer, Table
from rbcore.service._protocol import SERVICE
from tests.aionet.channels import ScriptedDialer
from tests.proxy import CuttingProxy

LOOPBACK = "tcp://127.0.0.1:0"


def table_of(capacity=1000, limiter=None, **options):
    return Table(rbcore.ReplayBuffer(capacity, seed=0, **options), limiter=limiter)


def numbers(start, stop):
    return {"n": np.arange(start, stop)}


def held(table, field="n"):
    """One field of all the rows that have gone into a table, in order."""
    ids = table.buffer._core.next_id + np.arange(-table.rows_inserted, 0)
    return table.buffer.get(ids)[field].tolist()


def step(obs, reward=0.0, terminated=False):
    return {
        "obs": np.float32([obs]),
        "action": 0,
        "reward": reward,
        "next_obs": np.float32([obs + 1]),
        "terminated": terminated,
        "truncated": False,
    }


@contextlib.asynccontextmanager
async def served(table, server_options=None, **client_options):
    """A server whose table is called "t", and one client."""
    async with (
        ReplayServer(LOOPBACK, {"t": table}, **(server_options or {})) as server,
        ReplayClient(server.address, **client_options) as client,
    ):
        yield server, client


@contextlib.asynccontextmanager
async def raw_client(server, **settings):
    """A channel to the server that follows none of the client's rules."""
    dialer = ScriptedDialer(
        server.address, ChannelSettings(**settings), service=SERVICE, name="raw"
    )
    channel = await dialer.open()
    try:
        yield channel
    finally:
        await dialer.close(RuntimeError("done"))


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


def queue_of(capacity=100, size=None, lease=None):
    return table_of(capacity, Queue(size, lease=lease), sampler=rbcore.Fifo(), max_uses=1)


def all_rows(table):
    """Every row of a table in the order added, taken ones too, and without using any up."""
    buffer = copy.deepcopy(table.buffer)
    if not len(buffer):
        return {"n": np.arange(0)}
    batch = buffer.sample(len(buffer), replace=False)
    return {name: column[np.argsort(batch.ids)] for name, column in batch.items()}


class Site:
    """One journalled server after another, behind one address. `make` returns their tables."""

    def __init__(self, folder, make, **options):
        self.folder, self._make = folder / "saved", make
        self._options = {"journal": True, "snapshot_interval": 0} | options
        self._running = contextlib.AsyncExitStack()
        self.proxy = CuttingProxy(LOOPBACK, cuts=0, max_bytes=(1, 1))

    async def __aenter__(self):
        await self.proxy.__aenter__()
        self.address = self.proxy.address
        await self.start()
        return self

    async def __aexit__(self, *error):
        await self._running.__aexit__(*error)
        await self.proxy.__aexit__()

    async def start(self):
        self.tables = self._make()
        self.table = self.tables.get("t")
        server = ReplayServer(LOOPBACK, self.tables, snapshot_dir=self.folder, **self._options)
        self.server = await self._running.enter_async_context(server)
        self.proxy.target = server.address

    async def cut(self):
        self.proxy.target = LOOPBACK  # where nothing can listen
        await self.proxy.cut_all()

    async def crash(self):
        """Leave the folder as `kill -9` would, and tell no client."""
        await self.cut()
        kept = shutil.copytree(self.folder, self.folder.with_name("kept"))
        for session in self.server._sessions:
            session.channel.abort("the test is over for this server")
        await self._running.__aexit__(RuntimeError, RuntimeError("crash"), None)
        shutil.rmtree(self.folder)
        kept.rename(self.folder)

    async def stop(self):
        await self._running.aclose()
        await self.cut()

    async def restart(self, how="crash"):
        await getattr(self, how)()
        await self.start()
