import asyncio
import gc
import multiprocessing
import resource
import subprocess
import sys
import tracemalloc

import anyio
import numpy as np
import psutil
import pytest
import uvloop

import aionet
from tests.aionet.pairs import LOOPBACK, fill, pair, received
from tests.aionet.values import assert_same
from tests.proxy import CuttingProxy
from tests.waiting import PATIENCE, until

RUNNERS = {
    "asyncio": lambda main: asyncio.run(main(), debug=True),
    "anyio": anyio.run,
    "uvloop": lambda main: uvloop.run(main()),
}


@pytest.mark.parametrize("run", RUNNERS.values(), ids=list(RUNNERS))
def test_it_streams_and_reconnects_on_every_loop(run):
    sent = [np.arange(number * 500) for number in range(100)]

    async def main():
        async with (
            aionet.Receiver("tcp://localhost:0", senders=1, queue_bytes=1 << 26) as receiver,
            CuttingProxy(receiver.address, cuts=10, max_bytes=(500_000, 150)) as proxy,
        ):
            async with aionet.Sender(proxy.address) as sender:
                for value in sent:
                    await sender.send(value)
            assert sender.stats()[0].reconnects
            return [message.data async for message in receiver]

    assert_same(run(main), sent)


def test_it_prints_nothing_loads_no_torch_and_leaves_the_process_alone():
    program = """
import asyncio, logging, signal, sys, aionet
async def main():
    async with aionet.Receiver("tcp://127.0.0.1:0", senders=None) as receiver:
        try:
            async with aionet.Sender(receiver.address) as sender:
                await sender.send(1)
                raise KeyError
        except KeyError:
            pass
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
asyncio.run(main())
assert not logging.root.handlers and "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_can_connect_but_cannot_write_into_its_parents_stream():
    async def in_child(address):
        with pytest.raises(RuntimeError, match="parent of a fork"):
            await parent.send("stray")
        async with aionet.Sender(address, name="child") as sender:
            await sender.send("from child")

    async with (
        aionet.Receiver(LOOPBACK, senders=2) as receiver,
        aionet.Sender(receiver.address, name="parent") as parent,
    ):
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=lambda: asyncio.run(in_child(receiver.address)))
        child.start()
        await until(lambda: child.exitcode is not None)
        assert child.exitcode == 0
        child.close()
        await parent.send("from parent")
        assert await received(receiver, 2) == ["from child", "from parent"]


async def test_each_of_500_senders_gets_its_turn():
    async def send(address):
        async with aionet.Sender(address) as sender:
            for number in range(20):
                await sender.send(number)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    async with aionet.Receiver(LOOPBACK, senders=500) as receiver:
        await asyncio.gather(*(send(receiver.address) for _ in range(500)))
        got = [(message.data, int(message.sender)) async for message in receiver]
    for number in range(20):
        assert sorted(got[500 * number : 500 * (number + 1)]) == [(number, n) for n in range(500)]


async def test_a_flooding_sender_does_not_delay_a_quiet_one():
    async with (
        aionet.Receiver(LOOPBACK, senders=2, queue_bytes=100_000) as receiver,
        aionet.Sender(receiver.address, name="flood", queue_bytes=1000) as flood,
        aionet.Sender(receiver.address, name="quiet") as quiet,
    ):
        count = await fill(flood, receiver, int)
        await quiet.send("hello")
        await quiet.flush(timeout=PATIENCE)
        assert "hello" in await received(receiver, 2)
        await received(receiver, count - 1)


@pytest.mark.parametrize(
    "message",
    [b"", bytes(64), {"a": np.zeros(1), "b": [{}, []]}, np.zeros(5000), np.zeros(100_000)],
    ids=["empty", "bytes", "containers", "array", "large"],
)
async def test_memory_stays_within_the_documented_bounds_while_nobody_reads(message):
    limit = 1 << 20
    async with pair(queue_bytes=limit) as (sender, receiver):
        tracemalloc.start()
        try:
            count = await fill(sender, receiver, lambda _: message)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        # Large arrays may come from memory that was pooled before the tracing began.
        queued = sender.stats()[0].queued_bytes + receiver.stats()["a"].queued_bytes
        await received(receiver, count)
    assert limit < queued < 2 * limit + 1000
    assert peak < (2 * limit + (1 << 19)) + (limit + (1 << 19))


@pytest.mark.long
async def test_a_thousand_open_and_close_cycles_leak_nothing():
    def census():
        gc.collect()
        ours = sum(str(type(each).__module__).startswith("aionet") for each in gc.get_objects())
        return asyncio.all_tasks(), psutil.Process().num_fds(), ours

    async def cycle():
        async with pair() as (sender, receiver):
            await sender.send(1)
            await receiver.recv()

    await cycle()
    await asyncio.sleep(0)
    before = census()
    for _ in range(1000):
        await cycle()
    await asyncio.sleep(0)
    assert census() == before


async def test_an_open_receiver_forgets_all_but_its_latest_senders(monkeypatch):
    monkeypatch.setattr("aionet._roster._REMEMBERED_SENDERS", 5)
    async with aionet.Receiver(LOOPBACK, senders=None) as receiver:
        for _ in range(20):
            async with aionet.Sender(receiver.address):
                pass
        assert list(receiver.stats()) == ["15", "16", "17", "18", "19"]


async def test_the_counters_agree_on_both_sides():
    async with pair() as (sender, receiver):
        for _ in range(3):
            await sender.send(bytes(100))
        assert sender.stats()[0].queued_messages > 0
        await sender.flush()
        await receiver.recv()
        sent, got = sender.stats()[0], receiver.stats()["a"]
    assert (sent.messages_sent, sent.queued_messages, sent.queued_bytes) == (3, 0, 0)
    assert (got.messages_received, got.queued_messages, got.connected) == (3, 2, True)
    assert sent.bytes_sent == got.bytes_received > 300
