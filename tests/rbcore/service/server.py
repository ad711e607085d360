"""A server process. It prints its address, and takes a snapshot for each line that it reads."""

import asyncio
import sys

import rbcore
from rbcore.service import ReplayServer, Table


async def main(address, folder):
    tables = {"t": Table(rbcore.ReplayBuffer(1000, seed=0))}
    async with ReplayServer(address, tables, snapshot_dir=folder, snapshot_interval=0) as server:
        print(server.address, flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            print(await server.snapshot(), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
