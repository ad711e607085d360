"""A sender and a receiver on two hosts, whose network silently stops carrying packets.

Run as a module, this file is either of them. Each prints its log records and its outcome as lines
of JSON, and goes on to its last step when it reads a line.
"""

import asyncio
import itertools
import json
import logging
import sys
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest

import aionet
from aionet._sockets import link as link_module
from tests.namespaces import require_namespaces, two_hosts
from tests.waiting import PATIENCE

TRAFFIC = ["flowing", "idle", "unread"]
SHORT_TIMEOUT = 2
# The documented second of silence and three probes, then room for busy cores.
NOTICING_SECONDS = 1 + 3 + 5
NO_TOKEN = "listening beyond loopback without a token"


def test_a_brief_partition_heals_on_the_same_connection(outcomes):
    sender, receiver = outcomes(brief_partition, "flowing")
    assert_delivered(sender, receiver)
    assert sender["reconnects"] == 0


@pytest.mark.parametrize("traffic", TRAFFIC)
def test_a_partition_that_breaks_the_connection_heals_on_a_new_one(outcomes, traffic):
    sender, receiver = outcomes(breaking_partition, traffic)
    assert_delivered(sender, receiver)
    assert sender["reconnects"] >= 1


@pytest.mark.parametrize("traffic", TRAFFIC)
def test_a_long_partition_is_peer_lost_on_both_sides(outcomes, traffic):
    sender, receiver = outcomes(lasting_partition, traffic)
    assert sender["lost"].startswith("tcp://192.0.2.1:")
    assert receiver["lost"] == "actor"
    assert receiver["wrong"] == 0
    assert 0 < sender["sent"] - sender["unconfirmed"] <= receiver["received"] <= sender["sent"]
    assert (sender["unconfirmed"] == 0) == (traffic == "idle")
    for side in (sender, receiver):
        earliest, latest = side["began"]
        assert side["time"] - earliest >= SHORT_TIMEOUT
        assert side["time"] - latest - side["stalled"] <= SHORT_TIMEOUT + NOTICING_SECONDS


@pytest.mark.parametrize(
    ("host", "token", "warnings"),
    [("192.0.2.1", None, 1), ("0.0.0.0", None, 1), ("0.0.0.0", "sesame", 0)],
)
async def test_listening_beyond_loopback_warns_unless_there_is_a_token(host, token, warnings):
    require_namespaces()
    with two_hosts() as network:
        async with peer(network.server, "receive", address=f"tcp://{host}:0", token=token) as end:
            await end.reports("ready")
    logged = [each["event"] for each in end.seen if each.get("level") == "WARNING"]
    assert [event.partition(":")[0] for event in logged] == [NO_TOKEN] * warnings


def assert_delivered(sender, receiver):
    assert (sender["lost"], receiver["lost"]) == (None, None)
    assert (receiver["received"], receiver["wrong"]) == (sender["sent"], 0)


# Scenarios


@pytest.fixture(scope="module")
def outcomes():
    """Mostly they wait, so all scenarios run at once, each on a network of its own."""
    require_namespaces()
    cases = [
        (brief_partition, "flowing"),
        *itertools.product([breaking_partition, lasting_partition], TRAFFIC),
    ]

    async def run_all():
        runs = [scenario(traffic) for scenario, traffic in cases]
        return await asyncio.gather(*runs, return_exceptions=True)

    results = dict(zip(cases, asyncio.run(run_all()), strict=True))

    def outcome(*case):
        if isinstance(results[case], BaseException):
            raise results[case]
        return results[case]

    return outcome


async def brief_partition(traffic):
    async with stream(traffic, peer_timeout=PATIENCE, silence=PATIENCE) as (
        network,
        sender,
        receiver,
    ):
        network.cut()
        await until_socket_shows(network.client, "backoff:")
        network.heal()
        return await finish(sender, receiver)


async def breaking_partition(traffic):
    async with stream(traffic, peer_timeout=PATIENCE, silence=2) as (network, sender, receiver):
        network.cut()
        await sender.reports("connection broke")
        if traffic == "idle":
            await receiver.reports("connection broke")
        network.heal()
        await sender.reports("reconnected")
        return await finish(sender, receiver)


async def lasting_partition(traffic):
    async with stream(traffic, peer_timeout=SHORT_TIMEOUT) as (network, sender, receiver):
        cut = timed(network.cut)
        loss = await sender.reports("peer lost")
        # A receiver whose queue is full notices only once it reads on.
        began = timed(receiver.go_on) if traffic == "unread" else cut
        sent, received = await finish(sender, receiver)
        return sent | loss | {"began": cut}, received | {"began": began}


def timed(action):
    """Do it, and return the times between which it took effect."""
    start = time.monotonic()
    action()
    return start, time.monotonic()


@asynccontextmanager
async def stream(traffic, **options):
    with two_hosts() as network:
        options |= {"traffic": traffic, "address": f"tcp://{network.server.ip}:7000"}
        async with (
            peer(network.server, "receive", **options) as receiver,
            peer(network.client, "send", **options) as sender,
        ):
            await sender.reports("ready")
            if traffic == "unread":
                await until_socket_shows(network.client, "timer:(persist")
            yield network, sender, receiver


async def finish(*peers):
    for each in peers:
        each.go_on()
    return [await each.reports("outcome") for each in peers]


async def until_socket_shows(host, text):
    async with asyncio.timeout(PATIENCE):
        while text not in await asyncio.to_thread(host.run, "ss", "-tnoi"):
            await asyncio.sleep(0.1)


@asynccontextmanager
async def peer(host, role, **options):
    async with host.python(
        "-m", "tests.aionet.test_partitions", role, json.dumps(options)
    ) as child:
        yield Peer(child)


class Peer:
    def __init__(self, process):
        self.process, self.seen = process, []

    def go_on(self):
        self.process.stdin.write(b"\n")

    async def reports(self, event):
        try:
            async with asyncio.timeout(PATIENCE):
                while line := await self.process.stdout.readline():
                    self.seen.append(json.loads(line))
                    if self.seen[-1]["event"] == event:
                        return self.seen[-1]
        except TimeoutError:
            pass
        raise AssertionError(f"no {event!r} among {self.seen}")


# The two processes


def payload(number):
    return np.full(20_000 if number % 3 else 5, number, np.int32)


async def send(last_step, address, traffic, **options):
    numbers, lost, unconfirmed = itertools.count(), None, 0
    try:
        async with aionet.Sender(
            address, name="actor", connect_timeout=PATIENCE, **options
        ) as sender:
            try:
                await sender.send(payload(next(numbers)))
                await sender.flush()
                report("ready")
                while traffic != "idle" and not last_step.is_set():
                    await sender.send(payload(next(numbers)))
                    await asyncio.sleep(0.005)
                await last_step.wait()
                for number in itertools.islice(numbers, 20):
                    await sender.send(payload(number))
                await sender.flush()
            finally:
                [stats] = sender.stats().values()
    except aionet.PeerLost as loss:
        lost, unconfirmed = loss.peer, loss.unconfirmed
    counts = {"sent": stats.messages_sent, "reconnects": stats.reconnects}
    report("outcome", lost=lost, unconfirmed=unconfirmed, **counts)


async def receive(last_step, address, traffic="idle", **options):
    received, wrong, lost = 0, 0, None
    async with aionet.Receiver(address, senders=1, queue_bytes=1 << 18, **options) as receiver:
        report("ready")
        if traffic == "unread":
            await last_step.wait()
        try:
            async for message in receiver:
                wrong += not np.array_equal(message.data, payload(received))
                received += 1
        except aionet.PeerLost as loss:
            lost = loss.peer
        report("outcome", lost=lost, received=received, wrong=wrong)


class Clock:
    """Adds up the time in which this process did not run."""

    TICK, NOTICEABLE = 0.05, 0.5

    def __init__(self):
        self._last, self._stalled = time.monotonic(), 0

    def read(self):
        now = time.monotonic()
        if now - self._last > self.NOTICEABLE:
            self._stalled += now - self._last
        self._last = now
        return {"time": now, "stalled": self._stalled}

    def tick(self):
        self.read()
        asyncio.get_running_loop().call_later(self.TICK, self.tick)


CLOCK = Clock()


def report(event, **fields):
    print(json.dumps({"event": event, **CLOCK.read(), **fields}), flush=True)


class Reporter(logging.Handler):
    def emit(self, record):
        report(record.event, level=record.levelname)


async def main(role, options):
    CLOCK.tick()
    options = json.loads(options)
    if silence := options.pop("silence", None):
        # Parted from `peer_timeout`, so that the network may heal however late.
        link_module.silence_limit = lambda _: silence
    logging.getLogger("aionet").addHandler(Reporter())
    logging.getLogger("aionet").setLevel(logging.INFO)
    loop, last_step = asyncio.get_running_loop(), asyncio.Event()

    def on_line():
        loop.remove_reader(sys.stdin)
        last_step.set()

    loop.add_reader(sys.stdin, on_line)
    await {"send": send, "receive": receive}[role](last_step, **options)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
