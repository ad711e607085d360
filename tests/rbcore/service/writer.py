"""A writer process. For each number that it reads, it writes that many more rows and flushes."""

import asyncio
import sys

from rbcore.service import BlockingReplayClient, ReplayClient

OPTIONS = {"max_pending_rows": 64, "peer_timeout": 60}


def rows(writer, start, line):
    return [{"writer": writer, "n": n} for n in range(start, start + int(line))]


def write_blocking(address, writer):
    written = 0
    with BlockingReplayClient(address, **OPTIONS) as client:
        for line in sys.stdin:
            for row in rows(writer, written, line):
                client.add("t", row)
            client.flush()
            written += int(line)
            print(written, flush=True)


async def write_async(address, writer):
    written = 0
    async with ReplayClient(address, **OPTIONS) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            for row in rows(writer, written, line):
                await client.add("t", row)
            await client.flush()
            written += int(line)
            print(written, flush=True)


if __name__ == "__main__":
    address, writer = sys.argv[1], int(sys.argv[2])
    if writer % 2:
        write_blocking(address, writer)
    else:
        asyncio.run(write_async(address, writer))
