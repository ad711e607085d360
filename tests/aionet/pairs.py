"""Connected senders and receivers, and what tests do with them."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import aionet
from tests.waiting import PATIENCE, until

LOOPBACK = "tcp://127.0.0.1:0"


@asynccontextmanager
async def pair(address=LOOPBACK, sender=None, receiver=None, **both):
    async with (
        aionet.Receiver(address, senders=1, **both, **(receiver or {})) as receiving,
        aionet.Sender(receiving.address, name="a", **both, **(sender or {})) as sending,
    ):
        yield sending, receiving


async def received(receiver, count):
    return [(await receiver.recv(timeout=PATIENCE)).data for _ in range(count)]


async def fill(sender, receiver, message, to=0):
    """Send `message(0)`, `message(1)`... until both queues are full. Return how many that took.

    `receiver` is None for one in another process, whose loop must be blocked.
    """
    channel = sender._channels[to]

    def has_room():
        return channel.outbox.has_room(channel.outbox.wanted)

    def no_room_will_come():
        if receiver is None:
            return True
        present = receiver._roster._present
        # DGL's senders are numbered, whatever they call themselves.
        return any(
            far.parser.wanted
            and not far.inbox.has_room(far.parser.wanted)
            and channel.outbox.acknowledged >= far.parser.received
            for far in present.get(channel.name) or present.get("0", [])
        )

    count = 0
    while True:
        channel.check_open()
        while channel.put(message(count), True):
            count += 1
        await until(lambda: has_room() or no_room_will_come())
        if not has_room():
            return count


async def within(seconds, call):
    """Await `call`, with a deadline that a stall of this process does not use up."""
    task, tick = asyncio.ensure_future(call), 0.02
    for _ in range(round(seconds / tick)):
        await asyncio.wait([task], timeout=tick)
        if task.done():
            return task.result()
    task.cancel()
    raise AssertionError(f"it took more than {seconds} s")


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
