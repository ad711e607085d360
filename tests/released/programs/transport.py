"""`send ADDRESS` or `receive`. Each ends by printing the messages that it handled."""

import asyncio
import sys

import numpy as np
from talk import TOKEN, plain, say

import aionet

DTYPES = "? i1 u1 <i2 >u2 <i4 <u4 <i8 <u8 <f2 <f4 >f8 <c8 <c16 S3 <U2 <M8[s]"


def messages(with_tensors):
    yield from [None, True, 0, -(2**63), 2**64 - 1, 1.5, "", "naïve ☃", b"\0\1", bytearray(b"ab")]
    yield {"nested": [(1, 2.0), {"empty": {}}, []], "scalar": np.float32(0.25)}
    for dtype in DTYPES.split():
        yield np.arange(6).reshape(2, 3).astype(dtype)
    yield np.ones(3, [("a", "<i2"), ("b", "<f4", (2,))])
    yield [np.zeros((0, 4)), np.array(7), np.arange(24).reshape(4, 6).T[::2]]
    yield {"large": np.arange(1 << 19), "blob": bytes(range(256)) * 1024}
    for step in range(1500):  # Structures repeat, and there are more than a peer remembers.
        key = f"extra-{step // 10 % 100}"
        yield {"step": step, "obs": np.full(4, step, np.float32), key: np.full(300, step)}
    if with_tensors:
        import torch

        yield {"float": torch.arange(4.0), "half": torch.arange(4, dtype=torch.bfloat16)}


async def send(address, *options):
    try:
        async with aionet.Sender(address, token="wrong"):
            refused = False
    except aionet.Refused:
        refused = True
    sent = []
    async with aionet.Sender(address, name="actor", token=TOKEN, queue_bytes=1 << 16) as sender:
        for message in messages("tensors" in options):
            await sender.send(message)
            sent.append(["actor", plain(message)])
        await sender.flush()
        (stats,) = sender.stats().values()
    say({"messages": sent, "refused": refused, "reconnects": stats.reconnects})


async def receive():
    async with aionet.Receiver("tcp://127.0.0.1:0", senders=1, token=TOKEN) as receiver:
        say(receiver.address)
        say([[message.sender, plain(message.data)] async for message in receiver])


asyncio.run({"send": send, "receive": receive}[sys.argv[1]](*sys.argv[2:]))
