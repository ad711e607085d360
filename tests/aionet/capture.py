"""The session in tests/fixtures/wire-v1, and how it was recorded.

`python -m tests.aionet.capture FOLDER` records one between today's Sender and Receiver. The files
of version 1 stand for peers that are already installed: never record them again, and never change
`MESSAGES`.

The first connection is cut in the middle of a message, with the acknowledgement of the one before
it lost. The second resumes, and ends the stream.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
import torch

import aionet
from tests.aionet.pairs import LOOPBACK
from tests.aionet.raw import BYE, frame, parse_ack, raw_client, raw_server, read_frame

NAME, TOKEN = "actor-é", "open sesame"


def _step(number):
    return {"obs": np.full(4, number, np.float32), "reward": number / 2, "done": number == 3}


_DTYPES = ["?", "i1", "u1", "<i2", ">u4", "<i8", "<f2", ">f8", "<c8", "<m8[ms]"]
_RECORD = np.dtype([("id", "<u2"), (("a title", "xy"), ">f4", (2,)), ("in", [("on", "?")])])
_BEFORE_THE_CUT = [
    _step(0),
    _step(1),
    b"",
    [None, True, False, -5, 2**63 - 1, -(2**63) - 1, 10**40, -0.0, float("inf"), 1.5 - 2j],
    ("text", "é\U0001f600\ud800", b"\0\xff", bytearray(b"raw"), np.str_("é"), np.bytes_(b"b")),
    {"key": [], "clé": (), 7: {}, None: 0, (1, "a"): 1, b"k": 2, np.int8(3): 3},
    [np.float32(0.25), np.uint64(2**64 - 1), np.bool_(True), np.datetime64("2020-02-29", "D")],
    [np.arange(3).astype(code) for code in _DTYPES],
    [np.array(["a", "bé"]), np.array([b"a", b"bc"]), np.array([(1, (2, 3), (True,))], _RECORD)],
    [np.array(7), np.zeros((0, 3)), np.arange(6, dtype="<i2").reshape(2, 3).T, np.arange(6)[::2]],
    [
        torch.arange(6).reshape(2, 3).to(dtype)
        for dtype in (torch.bool, torch.int64, torch.float32, torch.bfloat16, torch.float8_e5m2)
    ],
    _step(2),
]
MESSAGES = [
    *_BEFORE_THE_CUT,
    # Exactly the size at which values move to the bulk.
    {"frames": np.arange(16384, dtype="<u2").reshape(4, 64, 64), "n": 1, "blob": b"ab" * 16384},
    _step(3),
]
BEFORE_THE_CUT = len(_BEFORE_THE_CUT)


async def send_messages(address):
    async with aionet.Sender(address, name=NAME, token=TOKEN) as sender:
        for message in MESSAGES:
            await sender.send(message)
    return sender.stats()[0]


async def _relay(receiver, client_reader, client_writer, *, cut):
    """Carry one connection frame by frame. Return what the receiver and the sender got."""
    said, answered = bytearray(), bytearray()
    async with raw_client(receiver, b"") as (reader, writer):

        def say(data):
            said.extend(data)
            writer.write(data)

        while True:
            body = await read_frame(client_reader)
            is_hello = not said
            say(frame(body))
            if body == BYE:
                break
            answer = await read_frame(reader)
            if cut and not is_hello and parse_ack(answer) == BEFORE_THE_CUT:
                say(frame(await read_frame(client_reader))[:1000])
                break
            answered.extend(frame(answer))
            client_writer.write(frame(answer))
    client_writer.close()
    return said, answered


async def record(folder):
    folder.mkdir()
    async with (
        aionet.Receiver(LOOPBACK, senders=1, token=TOKEN) as receiver,
        raw_server() as (address, accept),
    ):
        sending = asyncio.create_task(send_messages(address))
        for number in (1, 2):
            said, answered = await _relay(receiver, *await accept(), cut=number == 1)
            (folder / f"sender-{number}.bin").write_bytes(said)
            (folder / f"receiver-{number}.bin").write_bytes(answered)
        await sending


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
