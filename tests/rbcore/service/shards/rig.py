"""Several servers whose table is called "t", and ways to make one go away."""

import contextlib

from rbcore.service import ReplayClient, ReplayServer
from tests.rbcore.service.rig import LOOPBACK, Site
from tests.waiting import until


@contextlib.asynccontextmanager
async def servers_of(tables, **options):
    """Yield the addresses."""
    async with contextlib.AsyncExitStack() as stack:
        servers = [ReplayServer(LOOPBACK, {"t": table}, **options) for table in tables]
        yield [(await stack.enter_async_context(server)).address for server in servers]


@contextlib.asynccontextmanager
async def sharded(tables, server_options=None, **options):
    async with (
        servers_of(tables, **(server_options or {})) as addresses,
        ReplayClient(addresses, **options) as client,
    ):
        yield client


@contextlib.asynccontextmanager
async def sites_of(folder, count, make, **options):
    """Journalled servers that can be cut off, crashed and started again."""
    async with contextlib.AsyncExitStack() as stack:
        sites = [Site(folder / str(n), lambda: {"t": make()}, **options) for n in range(count)]
        yield [await stack.enter_async_context(site) for site in sites]


def addresses_of(sites):
    return [site.address for site in sites]


def reconnect(site):
    site.proxy.target = site.server.address


async def until_present(client, *presence):
    await until(lambda: tuple(shard.is_present for shard in client._fleet.shards) == presence)
