"""The other end of a test, as a process: `python -m tests.aionet.peer_process ROLE ADDRESS ...`.

It prints a line when it is ready. Reading standard input blocks its event loop, on purpose.
"""

import asyncio
import contextlib
import os
import signal
import sys
import threading

import aionet


async def sender(address, peer_timeout):
    async with aionet.Sender(address, name="child", peer_timeout=peer_timeout) as sending:
        for number in range(3):
            await sending.send(number)
        await sending.flush()
        print("ready", flush=True)
        sys.stdin.readline()
        await sending.send(3)


async def receiver(address, peer_timeout):
    async with aionet.Receiver(address, senders=1, peer_timeout=peer_timeout) as receiving:
        print(receiving.address, flush=True)
        count = 0
        async for message in receiving:
            if message.data == "block":
                print("blocked", flush=True)
                sys.stdin.readline()
            count += 1
        print(count, flush=True)


async def server(address, peer_timeout):
    handlers = {"echo": lambda value: value, "held": lambda _: asyncio.Event().wait()}
    async with aionet.Server(address, handlers, peer_timeout=peer_timeout) as serving:
        print(serving.address, flush=True)
        await asyncio.Event().wait()


async def blocking_client(address, peer_timeout):
    """Ctrl-C ends its first call, which it survives, and then its second, which it does not."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # asyncio.run has its own
    try:
        with aionet.BlockingClient(address, peer_timeout=peer_timeout) as client:
            print("ready", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                client.call("held", 1)
            client.call("held", client.call("echo", 2))
    except KeyboardInterrupt:
        print(threading.active_count(), flush=True)


def fork_a_worker():
    """It lives until standard input closes, which is after this process has been killed."""
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)


async def forking_sender(address, peer_timeout):
    async with aionet.Sender(address, name="child", peer_timeout=peer_timeout):
        fork_a_worker()
        print("ready", flush=True)
        await asyncio.Event().wait()


async def forking_receiver(address, peer_timeout):
    async with aionet.Receiver(address, senders=1, peer_timeout=peer_timeout) as receiving:
        fork_a_worker()
        print(receiving.address, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    role, address, peer_timeout = sys.argv[1:]
    asyncio.run(globals()[role](address, float(peer_timeout)))
