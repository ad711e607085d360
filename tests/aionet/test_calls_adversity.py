"""Calls across cut connections and restarts, and beside clients that misbehave."""

import asyncio
import logging
from collections import Counter

import numpy as np
import pytest

import aionet
from aionet._session.outbox import Outbox
from tests.aionet import raw, wire
from tests.aionet.calling import OPEN_CALLS, Held, cancel, outcomes, served, settle, start
from tests.aionet.pairs import LOOPBACK, events, peer_process
from tests.proxy import CuttingProxy
from tests.waiting import PATIENCE, until

HELLO = raw.hello(service="calls/1", max_message_bytes=1 << 30)


async def test_10_000_calls_through_a_cutting_proxy_each_run_exactly_once():
    runs = Counter()

    def plain(value):
        runs[value["id"]] += 1
        if value["id"] % 97 == 0:
            raise ValueError(value["id"])
        return value["data"] + 1

    async def later(value):
        await asyncio.sleep(0)
        return plain(value)

    def batch(values):
        runs.update(value["id"] for value in values)
        return [value["data"] + 1 for value in values]

    async def call_each(client, numbers):
        for number in numbers:
            name, size = list(handlers)[number % 3], 5000 if number % 500 == 1 else 3
            call = client.call(name, {"id": number, "data": np.full(size, number)})
            if number % 97 == 0 and name != "batch":
                with pytest.raises(aionet.RemoteError, match=f"^ValueError: {number}$"):
                    await call
            else:
                assert (await call).tolist() == [number + 1] * size

    handlers = {"plain": plain, "later": later, "batch": aionet.Batched(batch, max_size=8)}
    async with (
        aionet.Server(LOOPBACK, handlers) as server,
        CuttingProxy(server.address, cuts=100, max_bytes=(12_000, 9_000)) as proxy,
        aionet.Client(proxy.address) as first,
        aionet.Client(proxy.address) as second,
    ):
        await asyncio.gather(
            *(call_each((first, second)[n % 2], range(n, 10_000, 50)) for n in range(50))
        )
    assert proxy.is_done
    assert min(proxy.cuts) > 20
    assert runs == Counter(range(10_000))


async def test_a_cut_neither_cancels_a_handler_nor_loses_a_cancellation():
    held = Held()
    async with (
        served({"held": held}) as (server, _),
        CuttingProxy(server.address, cuts=0, max_bytes=None) as proxy,
        aionet.Client(proxy.address) as client,
    ):
        kept, given_up = start(client, "held", ["kept", "given up"])
        await held.has_started(2)
        await proxy.cut_all()
        await cancel(given_up)
        await until(lambda: held.cancelled)
        held.release()
        assert await kept == "kept"
    assert (held.started, held.cancelled) == (["kept", "given up"], ["given up"])


async def test_a_restarted_server_is_lost_and_runs_none_of_the_old_calls(tmp_path):
    address, held = f"unix://{tmp_path}/s", Held()
    async with (
        peer_process("server", address, PATIENCE) as (process, _),
        aionet.Client(address) as client,
    ):
        calls = start(client, "held", [1])
        await settle(client)
        process.kill()
        await process.wait()
        with pytest.raises(TimeoutError, match="the connection is broken"):
            await client.call("echo", timeout=0.1)
        calls += start(client, "held", [2])
        async with served({"held": held}, address) as (_, newcomer):
            for error in await outcomes([*calls, client.call("echo")]):
                assert isinstance(error, aionet.PeerLost)
                assert "restarted" in str(error)
            await settle(newcomer)
    assert held.started == []


async def test_a_killed_server_is_lost_after_peer_timeout():
    async with (
        peer_process("server", LOOPBACK, PATIENCE) as (process, address),
        aionet.Client(address, peer_timeout=0.2) as client,
    ):
        await settle(client)
        calls = start(client, "held", range(300))
        process.kill()
        for error in await outcomes(calls):
            assert isinstance(error, aionet.PeerLost)
            assert error.peer == address


async def test_the_handlers_of_a_client_that_does_not_come_back_are_cancelled():
    held = Held()
    async with served({"held": held}, server={"peer_timeout": 1}) as (server, client):
        async with raw.raw_client(server, HELLO + wire.encode(("call", 0, "held", (1,)))):
            await held.has_started()
        await until(lambda: held.cancelled)
        await settle(client)


async def test_calls_beyond_the_bound_wait_in_order_and_hold_up_no_other_client():
    held = Held()
    async with served({"held": held}) as (server, flood), aionet.Client(server.address) as quiet:
        calls = start(flood, "held", range(1000))
        await held.has_started(OPEN_CALLS)
        with pytest.raises(TimeoutError, match="it was not sent"):
            await flood.call("held", "timed out", timeout=0.02)
        await cancel(calls.pop())
        await settle(quiet)
        assert len(held.started) == OPEN_CALLS
        held.release()
        assert await asyncio.gather(*calls) == list(range(999))
    assert held.started == list(range(999))


async def test_large_values_wait_for_room_and_none_is_refused():
    held, limits = Held(), {"max_message_bytes": 4 << 20, "queue_bytes": 1 << 20}
    async with served({"held": held}, server=limits, client=limits) as (server, client):
        calls = start(client, "held", [np.full(1 << 17, number) for number in range(64)])
        await held.has_started(16)
        async with aionet.Client(server.address) as other:
            await settle(other)
        assert len(held.started) == 16
        held.release()
        assert [result[-1] for result in await asyncio.gather(*calls)] == list(range(64))


async def test_a_client_that_stops_reading_gets_no_more_work_and_holds_up_nobody():
    runs = []

    def large(number):
        runs.append(number)
        return bytes(1 << 20)

    calls = wire.encode(*[("call", number, "large", (number,)) for number in range(OPEN_CALLS)])
    async with (
        served({"large": large}, server={"queue_bytes": 4 << 20}) as (server, client),
        raw.raw_client(server, HELLO + calls),
    ):
        await until(lambda: len(runs) >= 4)
        for _ in range(20):
            assert len(await client.call("large", "quiet")) == 1 << 20
    assert [number for number in runs if number != "quiet"] == [0, 1, 2, 3]


async def test_a_client_that_reads_again_gets_every_answer():
    limits = {"queue_bytes": 100_000}
    async with served({"large": lambda n: np.full(50_000, n)}, server=limits) as (_, client):
        results = await asyncio.gather(*start(client, "large", range(600)))
    assert [result[-1] for result in results] == list(range(600))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([("call", number, "held", (0,)) for number in range(5000)], "too many calls open"),
        ([("call", number, "large", (0,)) for number in range(5000)], "too many calls open"),
        ([("call", number, "unknown", (0,)) for number in range(5000)], "too many calls open"),
        ([("call", 7, "held", (0,))] * 2, "reused the number"),
        ([("call", 0, "held")], "unknown form"),
        ([("call", np.zeros(2), "held", (0,))], "unknown form"),
        ([(np.zeros(2), 0)], "unknown form"),
        ([("result", 0, None)], "unknown form"),
        ([None], "unknown form"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_client_that_breaks_the_protocol_is_dropped_alone(messages, cause, caplog):
    held = Held()
    handlers = {"held": held, "large": lambda _: bytes(10_000)}
    async with served(handlers, server={"queue_bytes": 20_000}) as (server, client):
        async with raw.raw_client(server, HELLO + wire.encode(*messages)):
            [loss] = await until(lambda: events(caplog, "peer lost"))
        assert cause in loss["cause"]
        await settle(client)
        await until(lambda: held.cancelled == held.started)
    assert len(held.started) <= OPEN_CALLS
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("answer", [("result", 5, None), ("error", 0, None), 1])
async def test_a_server_that_breaks_the_protocol_is_lost(answer):
    async def call(address):
        async with aionet.Client(address) as client:
            await client.call("echo")

    async with raw.raw_server() as (address, accept):
        calling = asyncio.create_task(call(address))
        reader, writer = await accept()
        await raw.read_frame(reader)
        writer.write(raw.welcome())
        await raw.read_frame(reader)
        writer.write(wire.encode(answer))
        with pytest.raises(aionet.PeerLost, match="broke the calls protocol"):
            await calling


async def test_a_flood_of_quick_calls_lets_another_clients_call_through():
    order = []
    async with (
        served({"note": order.append}) as (server, flood),
        aionet.Client(server.address) as quiet,
    ):
        calls = start(flood, "note", range(5000))
        await until(lambda: order)
        before = len(order)
        await quiet.call("note", "quiet")
        await asyncio.gather(*calls)
    assert order.index("quiet") - before <= 2 * OPEN_CALLS
    assert [each for each in order if each != "quiet"] == list(range(5000))


async def test_a_call_that_gets_no_answer_is_acknowledged_all_the_same():
    call = wire.encode(("call", 0, "held", (0,)))
    async with (
        served({"held": Held()}) as (server, _),
        raw.raw_client(server, HELLO + call) as (reader, _),
    ):
        await raw.read_frame(reader)
        assert raw.parse_ack(await raw.read_frame(reader)) == 1


def test_a_message_never_overtakes_the_acknowledgement_of_one_that_came_before_it():
    """Or a client that keeps to its bound on open calls could seem to be over it."""
    outbox = Outbox(wire.LARGE, wire.LARGE)
    outbox.received = 1
    outbox.gather()
    outbox.advance(0)  # the socket is full
    outbox.received = 2
    outbox.put("reply", True)
    acks = [raw.frame(raw.ACK + count.to_bytes(8, "little")) for count in (1, 2)]
    assert wire.drain(outbox) == b"".join(acks) + wire.encode("reply")
