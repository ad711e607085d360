import asyncio
import logging
import socket
import threading
import time

import numpy as np
import pytest

import aionet
from tests.aionet.pairs import LOOPBACK, events, fill, pair, received
from tests.aionet.values import assert_same
from tests.waiting import PATIENCE, until


async def send_all(address, name, values, **options):
    async with aionet.Sender(address, name=name, **options) as sender:
        for value in values:
            await sender.send(value)


async def test_each_senders_messages_arrive_in_order_and_then_the_loop_ends():
    threads = threading.active_count()
    async with aionet.Receiver(LOOPBACK, senders=2) as receiver, asyncio.TaskGroup() as group:
        for name in "ab":
            group.create_task(send_all(receiver.address, name, range(20_000)))
        got = {"a": [], "b": []}
        async for message in receiver:
            got[message.sender].append(message.data)
        assert threading.active_count() <= threads
        with pytest.raises(aionet.EndOfStream):
            await receiver.recv()
    assert got == {"a": list(range(20_000)), "b": list(range(20_000))}


async def test_an_empty_message_is_not_the_end_of_the_stream():
    async with pair() as (sender, receiver):
        for value in (b"", None, "", 1):
            await sender.send(value)
        assert await received(receiver, 4) == [b"", None, "", 1]


@pytest.mark.parametrize("size", [4, 1 << 20])
async def test_the_caller_may_change_what_it_sent(size):
    async with pair() as (sender, receiver):
        array, raw = np.zeros(size, np.uint8), bytearray(size)
        for number in range(8):
            array[:], raw[-1] = number, number
            await sender.send((array, raw))
        for number, (got, got_raw) in enumerate(await received(receiver, 8)):
            assert (got == number).all()
            assert got_raw[-1] == number


async def test_lent_memory_is_the_callers_again_after_flush():
    array = np.arange(1 << 20)
    async with pair() as (sender, receiver):
        await sender.send(array, copy=False)
        await sender.flush()
        array[:] = 0
        assert_same(await received(receiver, 1), [np.arange(1 << 20)])


async def test_recv_takes_senders_in_turn_and_recv_many_does_too():
    async with aionet.Receiver(LOOPBACK, senders=3) as receiver:
        for name in "abc":
            await send_all(receiver.address, name, range(4))
        first = [await receiver.recv() for _ in range(6)]
        rest = await receiver.recv_many(5) + await receiver.recv_many(5)
    assert [(each.sender, each.data) for each in first + rest] == [
        (name, number) for number in range(4) for name in "abc"
    ]


async def test_recv_from_takes_one_senders_messages_and_leaves_the_others():
    async with aionet.Receiver(LOOPBACK, senders=2) as receiver:
        waiting = asyncio.create_task(receiver.recv_from("b"))
        await send_all(receiver.address, "a", [1, 2])
        await send_all(receiver.address, "b", [3])
        assert (await waiting).data == 3
        with pytest.raises(aionet.EndOfStream, match="'b' has ended"):
            await receiver.recv_from("b")
        with pytest.raises(ValueError, match=r"no sender is called 'c'.*\['a', 'b'\]"):
            await receiver.recv_from("c")
        assert [message.data async for message in receiver] == [1, 2]


async def test_wait_returns_once_all_have_connected_and_unnamed_senders_are_numbered():
    async with aionet.Receiver(LOOPBACK, senders=2) as receiver:
        await send_all(receiver.address, None, [1])
        with pytest.raises(TimeoutError, match="1 of 2 sender"):
            await receiver.wait(timeout=0.01)
        await send_all(receiver.address, None, [2])
        await receiver.wait(timeout=0)
        assert [message.sender async for message in receiver] == ["0", "1"]


async def test_send_picks_a_receiver_and_broadcast_reaches_all():
    async with (
        aionet.Receiver(LOOPBACK, senders=1) as first,
        aionet.Receiver(LOOPBACK, senders=1) as second,
    ):
        async with aionet.Sender({0: first.address, "x": second.address}) as sender:
            await sender.send(1, to=0)
            await sender.broadcast(2)
            await sender.send(3, to="x")
            for bad in (None, 1):
                with pytest.raises(ValueError, match=r"pass one of \[0, 'x'\]"):
                    await sender.send(4, to=bad)
        assert [message.data async for message in first] == [1, 2]
        assert [message.data async for message in second] == [2, 3]


async def test_full_queues_make_send_and_flush_wait_and_lose_nothing():
    async with pair(queue_bytes=100_000) as (sender, receiver):
        count = await fill(sender, receiver, lambda number: (number, bytes(1000)))
        assert count < 200
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sender.send((count, bytes(1000))), 0.05)
        assert receiver.stats()["a"].queued_bytes < 102_000
        assert sender.stats()[0].queued_bytes <= 100_000
        with pytest.raises(TimeoutError, match=rf"{receiver.address} to confirm \d+ message"):
            await sender.flush(timeout=0.05)
        assert [number for number, _ in await received(receiver, count)] == list(range(count))
        await sender.flush(timeout=PATIENCE)


async def test_reading_one_message_makes_room_for_one():
    async with pair(receiver={"queue_bytes": 105_000}) as (sender, receiver):
        for _ in range(11):
            await sender.send(bytes(10_000))
        await until(lambda: receiver.stats()["a"].queued_messages == 10)
        await receiver.recv()
        await sender.flush(timeout=PATIENCE)


async def test_a_message_larger_than_the_queues_passes_alone():
    sent = [np.full(500_000, number) for number in range(4)]
    async with aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1000) as receiver:
        sending = asyncio.create_task(send_all(receiver.address, "a", sent, queue_bytes=1000))
        assert_same([message.data async for message in receiver], sent)
        await sending


async def test_sends_from_several_tasks_keep_the_order_of_their_calls():
    async with pair(queue_bytes=50_000) as (sender, receiver), asyncio.TaskGroup() as group:
        for number in range(500):
            group.create_task(sender.send((number, bytes(20_000 if number % 7 == 0 else 1))))
        assert [number for number, _ in await received(receiver, 500)] == list(range(500))


async def test_a_quiet_send_reaches_the_kernel_before_it_returns():
    async with pair() as (sender, receiver):
        [incoming] = [
            each.channel._pump._link._socket for each in receiver._listener._sessions.values()
        ]
        await sender.send(b"prompt")
        deadline = time.monotonic() + PATIENCE
        with incoming.dup() as copy:  # the loop stays blocked, as under a computing actor
            while time.monotonic() < deadline:
                try:
                    assert b"prompt" in copy.recv(100, socket.MSG_PEEK)
                    return
                except BlockingIOError:
                    time.sleep(0.001)
        pytest.fail("the message never left")


async def test_tight_loops_let_other_tasks_run():
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    async def turns_given(call):
        before = turns
        for _ in range(20):
            time.sleep(0.001)
            await call()
        return turns - before

    async with pair() as (sender, receiver):
        counting = asyncio.create_task(count_turns())
        assert await turns_given(lambda: sender.send(1)) >= 20
        await sender.flush()
        assert await turns_given(receiver.recv) >= 20
        counting.cancel()


async def test_a_failing_sender_raises_peer_lost_once_after_its_messages():
    async def fail(address):
        async with aionet.Sender(address, name="bad") as sender:
            await sender.send(1)
            await sender.send(2)
            raise KeyError("secret")

    async with aionet.Receiver(LOOPBACK, senders=2) as receiver:
        with pytest.raises(KeyError):
            await fail(receiver.address)
        assert await received(receiver, 2) == [1, 2]
        with pytest.raises(aionet.PeerLost, match=r"lost bad: it failed with KeyError$") as lost:
            await receiver.recv(timeout=PATIENCE)
        assert lost.value.peer == "bad"
        await send_all(receiver.address, "good", [3])
        assert [message.data async for message in receiver] == [3]


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_open_receiver_reports_losses_to_its_callback_and_the_log(caplog, is_async):
    losses = []

    async def record(loss):
        losses.append(loss)

    callback = record if is_async else losses.append
    async with aionet.Receiver(LOOPBACK, senders=None, on_peer_lost=callback) as receiver:
        with pytest.raises(ZeroDivisionError):
            await send_all(receiver.address, "bad", (1 // number for number in (1, 0)))
        await until(lambda: losses)
        await send_all(receiver.address, "bad", [2])
        assert await received(receiver, 2) == [1, 2]
        with pytest.raises(TimeoutError):
            await receiver.recv(timeout=0.01)
    assert [loss.peer for loss in losses] == ["bad"]
    assert [event["peer"] for event in events(caplog, "peer lost")] == ["bad"]


async def test_a_receiver_may_leave_once_it_has_all_that_was_sent(caplog):
    caplog.set_level(logging.INFO)
    receiver = await aionet.Receiver(LOOPBACK, senders=1).__aenter__()
    async with aionet.Sender(receiver.address) as sender:
        await sender.send(1)
        await sender.flush()
        await receiver.__aexit__(None, None, None)
    assert [event["unread"] for event in events(caplog, "closing")] == [1]


async def test_a_receiver_that_leaves_early_is_a_loss_with_the_unconfirmed_count():
    receiver = await aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1).__aenter__()
    sender = await aionet.Sender(receiver.address).__aenter__()
    for number in range(5):
        await sender.send(number)
    await until(lambda: sender.stats()[0].queued_messages == 4)
    await receiver.__aexit__(None, None, None)
    with pytest.raises(aionet.PeerLost, match="it has closed") as lost:
        await sender.__aexit__(None, None, None)
    assert (lost.value.peer, lost.value.unconfirmed) == (receiver.address, 4)


async def test_a_second_live_sender_with_one_name_and_a_sender_too_many_are_refused():
    async with pair() as (_, receiver):
        with pytest.raises(aionet.Refused, match="the name 'a' is in use"):
            await send_all(receiver.address, "a", [])
        with pytest.raises(aionet.Refused, match="raise senders="):
            await send_all(receiver.address, "b", [])


async def test_use_outside_the_block_is_an_error_and_wakes_a_waiting_recv():
    with pytest.raises(aionet.Error, match="async with"):
        await aionet.Sender("tcp://127.0.0.1:1").send(1)
    async with aionet.Receiver(LOOPBACK, senders=None) as receiver:
        async with aionet.Sender(receiver.address) as sender:
            waiting = asyncio.create_task(receiver.recv())
        with pytest.raises(aionet.Error, match="async with"):
            await sender.send(1)
    with pytest.raises(aionet.Error, match="async with"):
        await waiting


async def test_a_port_in_use_is_named():
    async with aionet.Receiver(LOOPBACK, senders=1) as receiver:
        with pytest.raises(OSError, match=f"cannot listen on {receiver.address}: .*in use"):
            await aionet.Receiver(receiver.address, senders=1).__aenter__()


async def test_closing_waits_for_a_loss_callback_that_is_running():
    finished = []

    async def alert(loss):
        await asyncio.sleep(0.05)
        finished.append(loss.peer)

    async with aionet.Receiver(LOOPBACK, senders=1, on_peer_lost=alert) as receiver:
        with pytest.raises(ZeroDivisionError):
            await send_all(receiver.address, "bad", (1 // number for number in [0]))
        with pytest.raises(aionet.PeerLost):
            await receiver.recv()
    assert finished == ["bad"]


async def test_a_broadcast_that_grows_while_it_waits_still_reaches_everybody():
    async with (
        aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1) as first,
        aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1) as second,
        aionet.Sender({0: first.address, 1: second.address}, queue_bytes=1000) as sender,
    ):
        for _ in range(2):
            await sender.send(0, to=0)
        count = await fill(sender, second, int, to=1)
        message = [1]
        waiting = asyncio.create_task(sender.broadcast(message))
        await asyncio.wait([waiting], timeout=0.05)
        message.append(bytes(990))
        got = await asyncio.gather(received(first, 3), received(second, count + 1))
        await waiting
    assert got[0][-1] == got[1][-1] == message


async def test_a_full_receiver_does_not_hide_anothers_loss_from_broadcast():
    gone = await aionet.Receiver(LOOPBACK, senders=1).__aenter__()
    async with (
        aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1) as full,
        aionet.Sender({0: full.address, 1: gone.address}, queue_bytes=1) as sender,
    ):
        await gone.__aexit__(None, None, None)
        count = await fill(sender, full, int, to=0)
        await until(lambda: not sender.stats()[1].connected)
        with pytest.raises(aionet.PeerLost, match=gone.address):
            await sender.broadcast("first")
        await received(full, count)
        await sender.broadcast("second")
        assert await received(full, 1) == ["second"]
