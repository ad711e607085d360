"""The inside of a shard's process."""

import asyncio
import logging
import pickle

from aionet._internal import Address, together
from rbcore.ray._worker import Resident
from rbcore.service._server.server import ReplayServer, until_journal_fails


class Shard(Resident):
    """Ray runs these methods as tasks of one event loop."""

    def __init__(self) -> None:
        self._stopping = asyncio.Event()

    async def open(self, recipe: bytes, address: str, folder: str | None) -> int:
        """Restore the tables and listen. Return the port."""
        logging.basicConfig()  # the process is ours, and Ray passes its warnings to the driver
        make_tables, options = pickle.loads(recipe)
        if callable(options.get("ssl")):
            options["ssl"] = options["ssl"]()
        server = ReplayServer(address, make_tables(), snapshot_dir=folder, **options)
        await server.__aenter__()
        self._serving = asyncio.create_task(self._serve(server))
        return Address.parse(server.address).port

    async def wait(self) -> None:
        """Return after `stop` and the last snapshot. Raises OSError if the disk has failed."""
        await self._serving

    async def stop(self) -> None:
        self._stopping.set()

    async def _serve(self, server: ReplayServer) -> None:
        try:
            ends = [self._stopping.wait(), until_journal_fails(server)]
            await together(ends, until=asyncio.FIRST_COMPLETED)
        finally:
            await server.__aexit__(None, None, None)
