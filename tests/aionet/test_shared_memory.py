"""Large arrays between peers on one host: every promise of the socket, and peers that lie."""

import asyncio
import contextlib
import fcntl
import gc
import os
import random
import resource
import struct
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aionet
from aionet._codec.segment import SEGMENT_BYTES
from aionet._sockets import memory_files
from aionet._sockets.memory_files import (
    F_ADD_SEALS,
    F_SEAL_SHRINK,
    Mailbox,
    hand_over,
    memfd_create,
    memory_file,
)
from tests.aionet import raw
from tests.aionet.pairs import LOOPBACK, pair, received
from tests.aionet.wire import encode
from tests.proxy import CuttingProxy
from tests.waiting import PATIENCE, until

pytestmark = pytest.mark.shares_memory

KILLS = int(os.environ.get("AIONET_KILLS", "4"))
KEPT_BYTES = int(os.environ.get("AIONET_KEPT_BYTES", 400 << 20))


def segments():
    """The address ranges of this process's segments."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "memfd:aionet" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_in_segment(array):
    return any(array.ctypes.data in span for span in segments())


def resident_bytes():
    return sum(m.rss for m in psutil.Process().memory_maps() if "memfd:aionet" in m.path)


def numbered(number, size=1 << 16):
    return np.arange(number, number + size // 8)


@pytest.mark.parametrize("scheme", ["tcp", "unix"])
async def test_it_is_on_by_default_and_arrays_are_the_receivers_own(scheme, tmp_path):
    async with pair(LOOPBACK if scheme == "tcp" else f"unix://{tmp_path}/s") as (sender, receiver):
        await sender.send(sent := numbered(0))
        sent[:] = -1
        [array] = await received(receiver, 1)
        assert sender.stats()[0].shared_memory
        assert is_in_segment(array)
        assert (array == numbered(0)).all()
        array[:] = 7
        for number in range(50):
            await sender.send(numbered(number))
            await received(receiver, 1)
    assert (array == 7).all()
    assert receiver.stats()["a"].shared_memory
    assert receiver.stats()["a"].bytes_received == sender.stats()[0].bytes_sent - 8


async def test_either_side_or_tls_turns_it_off(tls):
    off = {"shared_memory": False}
    for near, far in ((off, {}), ({}, off), ({"ssl": tls.client}, {"ssl": tls.server})):
        async with pair(sender=near, receiver=far) as (sender, receiver):
            await sender.send(numbered(0))
            assert not is_in_segment(*await received(receiver, 1))
            assert not sender.stats()[0].shared_memory
            assert not receiver.stats()["a"].shared_memory
    with pytest.raises(TypeError, match="True or False"):
        aionet.Sender("tcp://127.0.0.1:1", shared_memory="no")


def large_value(kind, size, rng):
    array = rng.integers(256, size=(size // 64 + 1, 64), dtype=np.uint8)
    forms = [array, array.T, array[:, ::2], array.tobytes(), bytearray(array.tobytes())]
    return [*forms, torch.from_numpy(array).view(torch.bfloat16)][kind]


def contents(value):
    plain = value.view(torch.uint8).numpy() if isinstance(value, torch.Tensor) else value
    return (
        type(value),
        getattr(value, "shape", None),
        bytes(np.asarray(memoryview(plain)).tobytes()),
    )


@pytest.mark.parametrize("shared_memory", [True, False])
@settings(max_examples=15)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 5), st.integers(0, 200_000)), max_size=4), max_size=30
    )
)
async def test_every_large_value_arrives_once_through_cuts(shared_memory, shapes):
    rng = np.random.default_rng(0)
    messages = [[large_value(*each, rng) for each in message] for message in shapes]
    options = {"queue_bytes": 300_000, "shared_memory": shared_memory}
    async with (
        aionet.Receiver(LOOPBACK, senders=1, **options) as receiver,
        CuttingProxy(receiver.address, cuts=5, max_bytes=(30_000, 300)) as proxy,
    ):

        async def send():
            async with aionet.Sender(proxy.address, **options) as sender:
                for message in messages:
                    await sender.send(message)
                assert sender.stats()[0].shared_memory == shared_memory

        sending, got = asyncio.create_task(send()), []
        async for message in receiver:  # Every other one is kept, so the room has holes.
            got.append(message.data if len(got) % 2 else list(map(contents, message.data)))
        await sending
    got[1::2] = [list(map(contents, message)) for message in got[1::2]]
    assert got == [list(map(contents, message)) for message in messages]


async def test_a_receiver_that_keeps_every_array_gets_them_all_and_stalls_nobody():
    """AIONET_KEPT_BYTES=2000000000 is the long form."""
    size = 1 << 20
    async with pair() as (sender, receiver), asyncio.TaskGroup() as tasks:
        kept = tasks.create_task(received(receiver, KEPT_BYTES // size))
        for number in range(KEPT_BYTES // size):
            await sender.send(numbered(number, size))
    assert all((array == numbered(n, size)).all() for n, array in enumerate(kept.result()))
    assert sum(map(is_in_segment, kept.result()[:200])) == 128


async def test_what_finds_no_room_goes_through_the_socket_in_its_turn():
    sizes = [60 << 20] * 5 + [70 << 20, 1 << 20]
    async with pair(queue_bytes=1 << 30) as (sender, receiver):
        for number, size in enumerate(sizes):
            sender._only.put(np.full(size, number, np.uint8), True)
        arrays = await received(receiver, len(sizes))
        assert [(a.min(), a.max(), a.size) for a in arrays] == [
            (n, n, s) for n, s in enumerate(sizes)
        ]


async def test_idle_pages_and_then_the_segment_go_back_to_the_kernel(monkeypatch):
    monkeypatch.setattr("aionet._channels.channel._TRIM_SECONDS", 0.01)
    gc.collect()
    before, resident = segments(), resident_bytes()
    async with pair() as (sender, receiver):
        await sender.send(numbered(0, 8 << 20))
        [array] = await received(receiver, 1)
        await asyncio.sleep(0.05)
        assert (array == numbered(0, 8 << 20)).all()
        del array
        await until(lambda: resident_bytes() < resident + (3 << 20))
    assert segments() == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_childs_arrays_never_change_and_its_writes_stay_its_own():
    async with pair() as (sender, receiver):
        for number in range(3):
            await sender.send(numbered(number))
        dropped, changed, overwritten = await received(receiver, 3)
        go, told = os.pipe()
        if not (child := os.fork()):
            os.read(go, 1)
            is_whole = (dropped == numbered(0)).all() and (changed == numbered(1)).all()
            overwritten[:] = -1
            del overwritten
            os._exit(0 if is_whole else 1)
        address = dropped.ctypes.data
        del dropped
        changed[:] = -1
        await sender.send(numbered(9))
        assert (await received(receiver, 1))[0].ctypes.data == address
        os.write(told, b"x")
        assert os.waitpid(child, 0)[1] == 0
        os.close(go)
        os.close(told)
        for number in range(4):
            await sender.send(numbered(number))
        await received(receiver, 4)
        assert (overwritten == numbered(2)).all()


VICTIM = """
import asyncio, sys, numpy as np, aionet

async def main(address):
    if address:
        async with aionet.Sender(address) as sender:
            while True:
                await sender.send(np.ones(1 << 17))
    async with aionet.Receiver("tcp://127.0.0.1:0", senders=1) as receiver:
        print(receiver.address, flush=True)
        async for _ in receiver:
            pass

asyncio.run(main(sys.argv[1]))
"""


@contextlib.asynccontextmanager
async def victim(address):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", VICTIM, address, stdout=asyncio.subprocess.PIPE
    )
    try:
        yield process
    finally:
        process.kill()
        await process.communicate()


async def outlive_sender(count):
    async with aionet.Receiver(LOOPBACK, senders=1, peer_timeout=1) as receiver:
        async with victim(receiver.address):
            assert all(map(is_in_segment, await received(receiver, count)))
        with pytest.raises(aionet.PeerLost):  # noqa: PT012
            while True:
                assert (await receiver.recv(timeout=PATIENCE)).data.all()


async def outlive_receiver(count):
    async with contextlib.AsyncExitStack() as stack:
        async with victim("") as process:
            address = (await process.stdout.readline()).decode().strip()
            sender = await stack.enter_async_context(aionet.Sender(address, peer_timeout=0.05))
            for _ in range(count):
                await sender.send(np.ones(1 << 17))
            assert sender.stats()[0].shared_memory
        with pytest.raises(aionet.PeerLost):  # noqa: PT012
            while True:
                await sender.send(np.ones(1 << 17))


@pytest.mark.timeout(900)
async def test_kills_on_either_side_leave_no_segment_or_descriptor():
    """AIONET_KILLS=100 is the long form."""

    def leftovers():
        gc.collect()
        sockets = [
            line for line in Path("/proc/net/unix").read_text().split() if "@aionet-" in line
        ]
        return segments(), psutil.Process().num_fds(), set(os.listdir("/dev/shm")), sockets

    before, rng = leftovers(), random.Random(0)
    for kill in range(KILLS):
        await (outlive_sender if kill % 2 else outlive_receiver)(rng.randint(1, 60))
    await until(lambda: leftovers()[:2] == before[:2] and not leftovers()[3])
    assert not any("aionet" in name for name in leftovers()[2])


@pytest.mark.parametrize("spare", range(2, 7))
async def test_the_socket_carries_on_however_few_descriptors_are_left(spare):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with aionet.Receiver(LOOPBACK, senders=1) as receiver:
        with contextlib.ExitStack() as stack:
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
            held = []
            with contextlib.suppress(OSError):
                while True:
                    held.append(stack.enter_context(open(os.devnull)))
            for file in held[:spare]:
                file.close()
            async with aionet.Sender(receiver.address, connect_timeout=10) as sender:
                await sender.send(numbered(0))
                assert ((await received(receiver, 1))[0] == numbered(0)).all()


@pytest.mark.parametrize("where", ["elsewhere", "another user"])
async def test_a_mailbox_out_of_reach_leaves_it_to_the_socket(where, monkeypatch):
    if where == "elsewhere":
        names = iter(range(100))
        monkeypatch.setattr(memory_files, "_address", lambda name: f"\0aionet-{name}{next(names)}")
    else:
        monkeypatch.setattr(os, "geteuid", lambda own=os.geteuid(): own + 1)  # noqa: B008
    async with pair() as (sender, receiver):
        await sender.send(numbered(0))
        assert not is_in_segment(*await received(receiver, 1))
        assert not receiver.stats()["a"].shared_memory


def test_a_mailbox_takes_a_file_only_with_its_secret():
    with Mailbox() as mailbox, memory_file(1) as wrong, memory_file(2) as right:
        hand_over(wrong, mailbox.ticket[:32] + "0" * 32)
        hand_over(right, mailbox.ticket)
        with mailbox.collect(2) as descriptor:
            assert os.path.sameopenfile(descriptor, right)


@pytest.mark.parametrize(
    ("size", "seals", "words"),
    [(SEGMENT_BYTES, 0, "sealed against shrinking"), (4096, F_SEAL_SHRINK, "4096 bytes")],
)
async def test_a_server_whose_segment_is_unsafe_is_refused(size, seals, words):
    async def serve():
        reader, writer = await connection()
        _, _, keys = raw.parse_greeting(await raw.read_frame(reader))
        with open(memfd_create("lie"), "wb") as file:
            file.truncate(size)
            fcntl.fcntl(file, F_ADD_SEALS, seals)
            hand_over(file.fileno(), keys["mailbox"])
        writer.write(raw.welcome(shared_memory=True))

    async with raw.raw_server() as (address, connection), asyncio.TaskGroup() as tasks:
        tasks.create_task(serve())
        with pytest.raises(aionet.Refused, match=words):
            await aionet.Sender(address).__aenter__()


def shared_frame(*units):
    """A message of one array of 32 KiB, written from docs/reference/wire-protocol.md."""
    head = encode(np.zeros(32768, np.uint8))[9:-32768]
    return raw.frame(b"\x09" + head + struct.pack(f"<{len(units) + 1}I", *units, len(units)))


@pytest.mark.parametrize("units", [(0,), (16383,), (2**32 - 1,), (), (3, 5)])
async def test_a_client_cannot_shrink_its_segment_and_a_lie_costs_only_its_connection(units):
    async with aionet.Receiver(LOOPBACK, senders=2) as receiver:
        with Mailbox() as mailbox:
            async with raw.raw_client(receiver, raw.hello(mailbox=mailbox.ticket)) as (
                reader,
                writer,
            ):
                assert raw.parse_greeting(await raw.read_frame(reader))[2]["shared_memory"]
                with mailbox.collect(SEGMENT_BYTES) as descriptor:
                    with pytest.raises(PermissionError):
                        os.ftruncate(descriptor, 0)
                    os.pwrite(descriptor, b"\1\1\1", 0)
                    os.pwrite(descriptor, b"\7" * 32768, 16384)
                    writer.write(shared_frame(1) + shared_frame(*units))
                    assert (await received(receiver, 1))[0].tolist() == [7] * 32768
                    assert os.pread(descriptor, 3, 0) == b"\1\0\0"
                with pytest.raises(aionet.PeerLost, match="protocol was broken"):
                    await receiver.recv(timeout=PATIENCE)
        async with aionet.Sender(receiver.address) as sender:
            await sender.send("fine")
        assert await received(receiver, 1) == ["fine"]
