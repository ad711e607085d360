import asyncio
import concurrent.futures
import inspect
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator

import numpy as np
import pytest

import aionet
import rbcore
from aionet._calls.loop_thread import LoopThread
from rbcore.service import BlockingReplayClient, ReplayClient, ReplayServer, SamplesPerInsert
from tests.rbcore.service.rig import LOOPBACK, held, numbers, table_of
from tests.waiting import wait_until


class Host:
    """A server in another thread, whose table is called "t"."""

    def __init__(self, table, **options):
        self.server = ReplayServer(LOOPBACK, {"t": table}, **options)
        self.thread = LoopThread(self.server, [LOOPBACK], "Host", "a ReplayServer")

    def __enter__(self):
        self.thread.enter()
        self.address = self.server.address
        return self

    def __exit__(self, *_):
        self.thread.leave(None)

    def publish(self, weights):
        return self.thread.call(self.server.publish, "policy", weights)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def stuck_table():
    return table_of(limiter=SamplesPerInsert(1, min_size=2, tolerance=1))


def test_both_clients_have_the_same_calls_with_the_same_signatures():
    def calls(kind):
        names = [name for name in vars(kind) if name == "__init__" or not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)) for name in names}

    expected = calls(ReplayClient)
    expected["scan"] = expected["scan"].replace(return_annotation=Iterator[rbcore.Batch])
    assert calls(BlockingReplayClient) == expected


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_it_refuses_to_block_the_loop_of_its_own_server(host):
    table = table_of()
    async with ReplayServer(LOOPBACK, {"t": table}) as server:
        client = BlockingReplayClient(server.address.replace("127.0.0.1", host))
        with pytest.raises(RuntimeError, match=r"event loop runs the server.*to_thread"):
            client.__enter__()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            await asyncio.get_running_loop().run_in_executor(pool, client.__enter__)
        with pytest.raises(RuntimeError, match="event loop runs the server"):
            client.size("t")
        with pytest.raises(RuntimeError, match="event loop runs the server"):
            client.__exit__(None, None, None)


async def test_it_may_block_a_loop_that_serves_something_else_as_in_a_notebook():
    async with ReplayServer(LOOPBACK, {}):
        with Host(table_of()) as host, BlockingReplayClient(host.address) as client:
            assert client.size("t") == 0


def test_each_call_does_what_the_buffers_does():
    table = table_of(sampler=rbcore.Prioritized())
    with Host(table) as host, BlockingReplayClient(host.address) as client:
        client.add("t", {"n": 0})
        client.extend("t", numbers(1, 4))
        client.extend("t", numbers(0, 0))
        with pytest.raises(rbcore.SchemaError):
            client.add("t", {"m": 0})
        client.flush()
        ids = client.sample("t", 4, replace=False).ids
        ids.sort()
        client.update("t", ids[:1], {"n": [7]})
        assert client.get("t", ids)["n"].tolist() == [7, 1, 2, 3]
        client.update_priorities("t", ids, [0, 0, 1, 1])
        client.delete("t", ids[3:])
        assert client.sample("t", 8)["n"].tolist() == [2] * 8
        client.clear("t")
        assert client.size("t") == 0
        with pytest.raises(KeyError, match="The server has 't'"):
            client.size("u")
    with pytest.raises(RuntimeError, match="with BlockingReplayClient"):
        client.add("t", {"n": 0})


def test_rows_leave_with_no_further_call_and_without_a_round_trip_each(monkeypatch):
    table = table_of()
    with Host(table) as host, BlockingReplayClient(host.address) as client:
        client.add("t", {"n": 0})
        monkeypatch.setattr(client, "_call", None)
        for n in range(1, 20):
            client.add("t", {"n": n})
            wait_until(lambda n=n: table.rows_inserted == n + 1)
    assert held(table) == list(range(20))


def test_writer_takes_exactly_max_pending_rows_beyond_those_confirmed():
    table = stuck_table()
    with Host(table) as host, BlockingReplayClient(host.address, max_pending_rows=50) as client:
        for n in range(52):
            client.add("t", {"n": n})
        with pytest.raises(TimeoutError, match="SamplesPerInsert"):
            client.add("t", {"n": -1}, timeout=0.05)
        with pytest.raises(TimeoutError):
            client.extend("t", numbers(0, 2), timeout=0)
        while table.rows_inserted < 52:
            client.sample("t", 1)
    assert held(table) == list(range(52))


def test_threads_share_a_client_and_each_keeps_its_order():
    def write(thread):
        for n in range(0, 6000, 3):
            client.add("t", {"thread": thread, "n": n})
            client.extend("t", {"thread": [thread] * 2, "n": [n + 1, n + 2]})
        client.flush()

    table = table_of(24_000)
    with (
        Host(table) as host,
        BlockingReplayClient(host.address, max_pending_rows=100) as client,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(write, range(4)))
        threads, ns = np.array(held(table, "thread")), np.array(held(table))
    for thread in range(4):
        assert ns[threads == thread].tolist() == list(range(6000))


def test_leaving_ends_another_threads_wait():
    table = table_of()
    with Host(table) as host, concurrent.futures.ThreadPoolExecutor(1) as pool:
        with BlockingReplayClient(host.address) as client:
            waiting = pool.submit(client.sample, "t", 1)
            wait_until(lambda: table._gate.waiters)
        with pytest.raises(RuntimeError, match="is not open"):
            waiting.result()


def test_poll_gives_the_newest_version_once_and_then_the_loss_of_the_server():
    with Host(table_of()) as host:
        client = BlockingReplayClient(host.address, peer_timeout=0.1).__enter__()
        assert client.poll_latest("policy") is None
        host.publish("first")
        assert wait_until(lambda: client.poll_latest("policy")) == (1, "first")
        assert client.poll_latest("policy") is None
        host.publish("second")
        host.publish("third")
        wait_until(lambda: (3, "third") in client._subscriber._unread.values())
        assert client.poll_latest("policy") == client.latest("policy") == (3, "third")
    with pytest.raises(aionet.PeerLost):
        wait_until(lambda: client.poll_latest("policy"))
    client.__exit__(None, None, None)


@pytest.fixture(params=["wakes the caller", "does not wake the caller"])
def interrupt_when(request):
    threads = []

    def arm(condition):
        def fire():
            wait_until(condition)
            wakes = request.param == "wakes the caller"
            thread = threading.main_thread() if wakes else threading.current_thread()
            signal.pthread_kill(thread.ident, signal.SIGINT)

        threads.append(threading.Thread(target=fire))
        threads[-1].start()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    for thread in threads:
        thread.join()
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_withdraws_a_waiting_call_and_the_client_goes_on(interrupt_when):
    table = table_of()
    with Host(table) as host, BlockingReplayClient(host.address) as client:
        interrupt_when(lambda: table._gate.waiters)
        with pytest.raises(KeyboardInterrupt):
            client.sample("t", 1)
        wait_until(lambda: not table._gate.waiters)
        assert client.size("t") == 0


def test_ctrl_c_interrupts_the_final_flush(interrupt_when):
    table, losses = stuck_table(), []
    with Host(table, on_peer_lost=losses.append) as host:
        client = BlockingReplayClient(host.address, peer_timeout=1000).__enter__()
        client.extend("t", numbers(0, 9))
        interrupt_when(lambda: not client._thread.is_open)
        with pytest.raises(KeyboardInterrupt):
            client.__exit__(None, None, None)
        wait_until(lambda: losses)


def test_ctrl_c_interrupts_connecting(interrupt_when):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        accepted = []
        interrupt_when(lambda: accepted.append(mute.accept()[0]) or True)
        with pytest.raises(KeyboardInterrupt):
            BlockingReplayClient(address, connect_timeout=1000).__enter__()
        accepted[0].close()


FORKS = """
import os, sys
from rbcore.service import BlockingReplayClient

with BlockingReplayClient(sys.argv[1]) as client:
    client.add("t", {"n": 0})
    client.flush()
    if os.fork() == 0:
        try:
            client.add("t", {"n": -1})
        except RuntimeError as error:
            print(error)
        with BlockingReplayClient(sys.argv[1]) as own:
            own.add("t", {"n": 1})
        sys.exit()
    assert os.wait()[1] == 0
    client.add("t", {"n": 2})
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_is_told_to_make_its_own_client_and_spoils_nothing():
    table = table_of()
    with Host(table) as host:
        command = [sys.executable, "-c", FORKS, host.address]
        output = subprocess.check_output(command, text=True)
    assert "forked from. Make a new one here" in output
    assert held(table) == [0, 1, 2]


def write_blocking(address, **options):
    with BlockingReplayClient(address, **options) as client:
        client.add("t", {"n": 1})


def write_async(address, **options):
    async def write():
        async with ReplayClient(address, **options) as client:
            await client.add("t", {"n": 1})

    asyncio.run(write())


@pytest.mark.parametrize("write", [write_blocking, write_async])
def test_both_clients_need_the_servers_token_and_tls(write, tls):
    table = table_of()
    with Host(table, token="secret", ssl=tls.server) as host:
        for wrong in ({"token": "guess", "ssl": tls.client}, {"token": "secret"}):
            with pytest.raises(aionet.Refused):
                write(host.address, **wrong)
        write(host.address, token="secret", ssl=tls.client)
    assert held(table) == [1]
