"""Small tables, rows and clients for the service's tests."""

import asyncio
import contextlib

import numpy as np

import rbcore
from aionet._settings import ChannelSettings
from rbcore.service import ReplayClient, ReplayServer, Table
from rbcore.service._protocol import SERVICE
from tests.aionet.channels import ScriptedDialer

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
