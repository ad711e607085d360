"""Cuts, crashes and busy peers."""

import asyncio
import os
import signal
import time

import numpy as np
import psutil
import pytest

import aionet
from aionet._tasks import PeerDeadline
from tests.aionet.pairs import LOOPBACK, fill, peer_process, received, within
from tests.aionet.values import assert_same
from tests.proxy import CuttingProxy
from tests.waiting import PATIENCE, until

CUTS = int(os.environ.get("AIONET_TEST_CUTS", "150"))


def numbered(number):
    size = 50_000 if number % 41 == 0 else number % 300
    noise = np.random.default_rng(number).integers(0, 256, size, np.uint8)
    return {f"layout{number % 70}": number, "noise": noise, "text": "é" * (number % 5)}


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("cuts", [40, pytest.param(CUTS, marks=pytest.mark.long)])
async def test_random_cuts_lose_double_reorder_and_change_nothing(secure, tls, cuts):
    async def send(proxy):
        async with aionet.Sender(
            proxy.address, name="a", queue_bytes=200_000, ssl=tls.client if secure else None
        ) as sender:
            number = 0
            while not proxy.is_done:
                await sender.send(numbered(number), copy=number % 2 == 0)
                number += 1
        return number, sender.stats()[0]

    async with (
        aionet.Receiver(LOOPBACK, senders=1, ssl=tls.server if secure else None) as receiver,
        CuttingProxy(
            receiver.address, cuts=cuts, max_bytes=(120_000, 2500 if secure else 300)
        ) as proxy,
    ):
        sending, count = asyncio.create_task(send(proxy)), 0
        async for message in receiver:
            assert_same(message.data, numbered(count))
            count += 1
        sent, stats = await sending
    assert count == sent
    assert min(proxy.cuts) > cuts / 4
    assert stats.reconnects > cuts / 4


async def test_a_cut_at_any_point_of_a_short_stream_still_ends_cleanly():
    async def short_stream(seed):
        async def receive():
            async with aionet.Receiver(LOOPBACK, senders=1, peer_timeout=PATIENCE) as receiver:
                proxy.target = receiver.address
                # The receiver leaves at once, and must linger if its last acknowledgement was cut.
                got.extend([message.data async for message in receiver])

        got = []
        async with (
            CuttingProxy(None, cuts=3, max_bytes=(260, 125), seed=seed) as proxy,
            asyncio.TaskGroup() as group,
        ):
            receiving = group.create_task(receive())
            await until(lambda: proxy.target)
            async with aionet.Sender(proxy.address, peer_timeout=PATIENCE) as sender:
                await sender.send(seed)
                await sender.flush()
            assert await until(lambda: got) == [seed]
            receiving.cancel()  # If the bye was cut, it is lingering still.

    await asyncio.gather(*map(short_stream, range(100)))


async def block(sender, process):
    """Block the loop of the receiver in `process`, until it reads a line."""
    await sender.send("block")
    await sender.flush()
    assert await process.stdout.readline() == b"blocked\n"


async def test_a_killed_sender_is_lost_after_its_messages():
    async with (
        aionet.Receiver(LOOPBACK, senders=1, peer_timeout=0.5) as receiver,
        peer_process("sender", receiver.address, 0.5) as (process, _),
    ):
        process.kill()
        await process.wait()
        assert await received(receiver, 3) == [0, 1, 2]
        cpu = time.thread_time()
        with pytest.raises(aionet.PeerLost, match="lost child"):
            await within(0.5 + 2, receiver.recv())
        assert time.thread_time() - cpu < 0.25, "a closed socket must not spin"
        with pytest.raises(aionet.EndOfStream):
            await receiver.recv()


async def test_a_killed_receiver_is_lost_with_the_count_of_unconfirmed_messages():
    async with (
        peer_process("receiver", LOOPBACK, 0.5) as (process, address),
        aionet.Sender(address, peer_timeout=0.5) as sender,
    ):
        await sender.send("confirmed")
        await block(sender, process)
        for number in range(7):
            await sender.send(number)
        process.kill()
        await process.wait()
        with pytest.raises(aionet.PeerLost, match=address) as lost:
            await within(0.5 + 2, sender.flush())
        assert lost.value.unconfirmed == 7
        with pytest.raises(aionet.PeerLost):
            await sender.send(1)


async def test_a_restarted_receiver_is_a_lost_peer(tmp_path):
    # Another process could take a port while it is free.
    async with (
        peer_process("receiver", f"unix://{tmp_path}/r", PATIENCE) as (process, address),
        aionet.Sender(address, peer_timeout=PATIENCE) as sender,
    ):
        process.kill()
        await process.wait()
        await sender.send(1)
        async with aionet.Receiver(address, senders=1) as restarted:
            with pytest.raises(aionet.PeerLost, match="restarted"):
                await sender.flush(timeout=PATIENCE)
            assert restarted.stats() == {}


async def test_a_restarted_sender_gets_its_name_back_once_the_old_one_is_given_up():
    async with (
        aionet.Receiver(LOOPBACK, senders=None, peer_timeout=0.5) as receiver,
        peer_process("sender", receiver.address, 0.5) as (process, _),
    ):
        process.kill()
        await until(lambda: not receiver.stats()["child"].connected)
        async with aionet.Sender(receiver.address, name="child") as sender:
            await sender.send("again")
        assert [(await receiver.recv_from("child")).data for _ in range(3)] == [0, 1, 2]
        assert await received(receiver, 1) == ["again"]


async def test_peers_whose_loops_are_blocked_or_that_do_not_read_are_not_lost():
    async def blocked_sender():
        async with (
            aionet.Receiver(LOOPBACK, senders=1, peer_timeout=0.5) as receiver,
            peer_process("sender", receiver.address, 0.5) as (process, _),
        ):
            await asyncio.sleep(5)
            process.stdin.write(b"\n")
            assert [message.data async for message in receiver] == [0, 1, 2, 3]

    async def blocked_receiver(cut):
        async with (
            peer_process("receiver", LOOPBACK, 0.5) as (process, address),
            CuttingProxy(address, cuts=0, max_bytes=None) as proxy,
        ):
            async with aionet.Sender(proxy.address if cut else address, peer_timeout=0.5) as sender:
                await block(sender, process)
                count = await fill(sender, None, lambda _: bytes(1 << 20))
                await proxy.cut_all()
                await asyncio.sleep(5)
                process.stdin.write(b"\n")
            assert int(await process.stdout.readline()) == 1 + count
            assert sender.stats()[0].reconnects == cut

    async def idle_receiver():
        async with (
            aionet.Receiver(LOOPBACK, senders=1, peer_timeout=0.5, queue_bytes=1) as receiver,
            aionet.Sender(receiver.address, peer_timeout=0.5) as sender,
        ):
            count = await fill(sender, receiver, lambda _: bytes(1 << 20))
            await asyncio.sleep(5)
            await received(receiver, count)
            assert sender.stats()[0].reconnects == 0

    await asyncio.gather(
        blocked_sender(), blocked_receiver(False), blocked_receiver(True), idle_receiver()
    )


@pytest.mark.parametrize("blocked", [0.05, 0.2], ids=["until the deadline", "past it"])
async def test_a_peer_gets_some_loop_turns_when_our_own_loop_used_up_its_time(blocked):
    expired = asyncio.Event()
    PeerDeadline(0.05, expired.set)
    time.sleep(blocked)
    for _ in range(12):
        await asyncio.sleep(0)
    assert not expired.is_set()
    await within(2, expired.wait())


async def test_a_sender_waits_for_its_receiver_to_start_and_logs_for_whom(tmp_path, caplog):
    caplog.set_level("INFO")
    address = f"unix://{tmp_path}/late"
    sender = aionet.Sender(address)
    entering = asyncio.create_task(sender.__aenter__())
    await until(lambda: f"waiting to connect peer='{address}'" in caplog.text)
    async with aionet.Receiver(address, senders=1) as receiver:
        await entering
        await sender.send(1)
        await sender.__aexit__(None, None, None)
        assert await received(receiver, 1) == [1]


async def test_a_killed_peer_is_lost_even_if_its_forked_worker_lives_on():
    async with (
        aionet.Receiver(LOOPBACK, senders=1, peer_timeout=0.5) as receiver,
        peer_process("forking_sender", receiver.address, 0.5) as (process, _),
    ):
        process.kill()
        with pytest.raises(aionet.PeerLost):
            await receiver.recv(timeout=PATIENCE)
    async with (
        peer_process("forking_receiver", LOOPBACK, 0.5) as (process, address),
        aionet.Sender(address, peer_timeout=0.5) as sender,
    ):
        process.send_signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        await sender.send(1)
        process.kill()
        with pytest.raises(aionet.PeerLost):
            await sender.flush(timeout=PATIENCE)
