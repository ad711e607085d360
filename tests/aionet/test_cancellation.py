import asyncio
import contextlib
import itertools
import random

import anyio
import numpy as np
import psutil
import pytest

import aionet
from tests.aionet.pairs import LOOPBACK, fill, pair, received
from tests.waiting import PATIENCE, until


async def with_asyncio_timeout(call, seconds=None, *, cue=None):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds) as limit:
            if cue:
                cue.add_done_callback(lambda _: limit.reschedule(0))
            return [await call()]
    return []


async def with_task_cancel(call, seconds=None, *, cue=None):
    task = asyncio.create_task(call())
    await asyncio.wait([cue or task], timeout=seconds)
    task.cancel()
    await asyncio.wait([task])
    return [] if task.cancelled() else [task.result()]


async def with_anyio_scope(call, seconds=None, *, cue=None):
    with anyio.move_on_after(seconds) as scope:
        if cue:
            cue.add_done_callback(lambda _: scope.cancel())
        return [await call()]
    return []


@pytest.fixture(params=[with_asyncio_timeout, with_task_cancel, with_anyio_scope])
def cancelling(request):
    """Runs a call for so many seconds, or until the task `cue` is done.

    Gives [its result], or [] if it was cancelled.
    """
    return request.param


async def test_cancelled_sends_are_all_or_nothing_and_cancelled_recvs_lose_nothing(cancelling):
    dice, sent, got = random.Random(0), [], []
    cancelled = {"send": 0, "recv": 0}

    async def send(address):
        async with aionet.Sender(address, name="a", queue_bytes=100_000) as sender:
            for number in itertools.count():
                if len(sent) > 300 and min(cancelled.values()) > 20:
                    return
                value = np.full(dice.choice([1, 3000, 200_000]), number)
                call = dice.choice([sender.send, sender.broadcast])
                if await cancelling(lambda: call(value), dice.choice([0, 1e-4])):  # noqa: B023
                    sent.append((number, value.size))
                else:
                    cancelled["send"] += 1
                if number % 20 == 0:
                    await cancelling(sender.flush, 0)
                    await asyncio.sleep(0.005)

    async def recv_many():
        return (await receiver.recv_many(1))[0]

    async with aionet.Receiver(LOOPBACK, senders=1, queue_bytes=100_000) as receiver:
        sending = asyncio.create_task(send(receiver.address))
        calls = [receiver.recv, lambda: receiver.recv_from("a"), recv_many]
        with contextlib.suppress(aionet.EndOfStream):
            while True:
                messages = await cancelling(dice.choice(calls), dice.choice([0, 1e-4]))
                cancelled["recv"] += not messages
                got += [(each.data.min(), (each.data == each.data[0]).sum()) for each in messages]
        await sending
    assert got == sent


async def test_a_cancelled_broadcast_reaches_nobody_and_stalls_no_other_receiver(cancelling):
    async with (
        aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1) as slow,
        aionet.Receiver(LOOPBACK, senders=1) as fast,
        aionet.Sender({"fast": fast.address, "slow": slow.address}, queue_bytes=1) as sender,
    ):
        count = await fill(sender, slow, int, to="slow")
        assert not await cancelling(lambda: sender.broadcast("never"), 0.02)
        waiting = asyncio.create_task(sender.broadcast("all"))
        for number in range(50):
            await sender.send(number, to="fast")
        assert await received(fast, 50) == list(range(50))
        assert await received(slow, count + 1) == [*range(count), "all"]
        assert await received(fast, 1) == ["all"]
        await waiting


@pytest.mark.parametrize("receivers", [1, 2])
@pytest.mark.parametrize("where", ["block", "exit"])
async def test_a_cancelled_sender_leaves_nothing_behind_and_shows_as_lost(
    cancelling, receivers, where
):
    def has_written_all():
        frames = [channel.outbox.written for channel in sender._channels.values()]
        return frames == [3 if where == "block" else 4] * receivers

    async def run():
        async with sender:
            for number in range(3):
                await sender.broadcast(number)
            if where == "block":
                await asyncio.Event().wait()

    async with contextlib.AsyncExitStack() as stack:
        listening = [
            await stack.enter_async_context(aionet.Receiver(LOOPBACK, senders=1, queue_bytes=1))
            for _ in range(receivers)
        ]
        tasks = asyncio.all_tasks()
        sender = aionet.Sender({key: each.address for key, each in enumerate(listening)})
        assert not await cancelling(run, cue=asyncio.create_task(until(has_written_all)))
        assert asyncio.all_tasks() == tasks
        for receiver in listening:
            assert await received(receiver, 3) == [0, 1, 2]
            # At the exit, the end of the stream had been written: all of it did arrive.
            with (
                pytest.raises(aionet.PeerLost, match=r"lost 0: it was stopped$")
                if where == "block"
                else pytest.raises(aionet.EndOfStream)
            ):
                await receiver.recv(timeout=PATIENCE)


async def test_cancelling_at_any_turn_leaks_no_task_or_descriptor(cancelling):
    async def whole_life():
        async with pair() as (sender, receiver):
            await sender.send(1)
            await receiver.recv()

    before = asyncio.all_tasks(), psutil.Process().num_fds()
    outcomes = [await cancelling(whole_life, step * 2e-5) for step in range(150)]
    assert [] in outcomes
    assert (asyncio.all_tasks(), psutil.Process().num_fds()) == before
