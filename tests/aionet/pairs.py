"""Connected senders and receivers, and waits on conditions."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import aionet

LOOPBACK = "tcp://127.0.0.1:0"
PATIENCE = 30


@asynccontextmanager
async def pair(address=LOOPBACK, sender=None, receiver=None, **both):
    async with (
        aionet.Receiver(address, senders=1, **both, **(receiver or {})) as receiving,
        aionet.Sender(receiving.address, name="a", **both, **(sender or {})) as sending,
    ):
        yield sending, receiving


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


async def received(receiver, count):
    return [(await receiver.recv(timeout=PATIENCE)).data for _ in range(count)]


async def fill(sender, message, **options):
    """Send until the queues on both sides are full, and return how many that took."""
    count = 0
    while True:
        try:
            async with asyncio.timeout(0.3):
                await sender.send(message(count), **options)
        except TimeoutError:
            return count
        count += 1


def events(caplog, event):
    return [each.fields for each in caplog.records if getattr(each, "event", None) == event]


@asynccontextmanager
async def peer_process(role, address, peer_timeout, prefix=()):
    """Yield the process and its first line."""
    process = await asyncio.create_subprocess_exec(
        *prefix,
        *(sys.executable, "-m", "tests.aionet.peer_process", role, address, str(peer_timeout)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[2],
    )
    try:
        yield process, (await process.stdout.readline()).decode().strip()
    finally:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
        await process.communicate()
