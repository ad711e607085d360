"""`BlockingClient`: threads, Ctrl-C and forks."""

import asyncio
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import aionet
from tests.aionet.calling import Held, served
from tests.aionet.pairs import LOOPBACK, peer_process
from tests.waiting import PATIENCE, until


async def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return await asyncio.get_running_loop().run_in_executor(pool, function, *args)


async def test_it_returns_and_raises_what_a_client_does(tls):
    held = Held()

    def program(address):
        with pytest.raises(aionet.Refused, match="token is missing"):
            aionet.BlockingClient(address, ssl=tls.client).__enter__()
        with aionet.BlockingClient(address, token="sesame", ssl=tls.client) as client:
            with pytest.raises(aionet.RemoteError, match="no handler 'nope'"):
                client.call("nope")
            with pytest.raises(TypeError, match="cannot send value"):
                client.call("echo", object())
            with pytest.raises(TimeoutError, match="'held'"):
                client.call("held", 1, timeout=0.05)
            assert client.call("echo", np.arange(100_000)).tolist() == list(range(100_000))
        with pytest.raises(RuntimeError, match="not open"):
            client.call("echo")

    threads, handlers = set(threading.enumerate()), {"echo": lambda value: value, "held": held}
    async with aionet.Server(LOOPBACK, handlers, token="sesame", ssl=tls.server) as server:
        await on_a_thread(program, server.address)
        await until(lambda: held.cancelled == held.started)
    assert set(threading.enumerate()) <= threads


async def test_threads_share_it_and_their_calls_are_open_together():
    def program(address):
        with aionet.BlockingClient(address) as client, ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda number: client.call("act", number), range(400)))

    batched = aionet.Batched(lambda values: [-each for each in values], max_size=8, max_wait=1e6)
    async with served({"act": batched}) as (server, _):
        assert await on_a_thread(program, server.address) == [-number for number in range(400)]


async def test_leaving_ends_another_threads_call():
    held = Held()
    async with served({"held": held}) as (server, _):
        client = await on_a_thread(aionet.BlockingClient(server.address).__enter__)
        call = asyncio.create_task(on_a_thread(client.call, "held", 1))
        await held.has_started()
        await on_a_thread(client.__exit__, None, None, None)
        with pytest.raises(RuntimeError, match="not open"):
            await call
        await until(lambda: held.cancelled)


async def test_it_refuses_to_block_the_loop_of_its_own_server():
    async with served() as (server, _):
        with pytest.raises(RuntimeError, match="Use a Client here"):
            aionet.BlockingClient(server.address).__enter__()


async def test_a_killed_server_is_lost_and_no_thread_or_socket_stays():
    async with peer_process("server", LOOPBACK, PATIENCE) as (process, address):
        threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
        with aionet.BlockingClient(address, peer_timeout=0.2) as client:
            assert client.call("echo", 1) == 1
            process.kill()
            with pytest.raises(aionet.PeerLost):
                client.call("held")
        with pytest.raises(TimeoutError, match="could not connect"):
            aionet.BlockingClient(address, connect_timeout=0.05).__enter__()
        assert set(threading.enumerate()) <= threads
        assert psutil.Process().num_fds() <= descriptors


async def test_ctrl_c_cancels_the_handler_and_the_client_may_go_on_or_leave():
    held = Held()
    async with (
        served({"held": held}) as (server, _),
        peer_process("blocking_client", server.address, PATIENCE) as (process, _),
    ):
        for count in (1, 2):
            await held.has_started(count)
            process.send_signal(signal.SIGINT)
            await until(lambda count=count: len(held.cancelled) == count)
        assert await process.stdout.readline() == b"1\n"
        assert await process.wait() == 0
    assert held.cancelled == [1, 2]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_must_make_its_own_and_leaves_its_parents_alone():
    def in_child():
        with pytest.raises(RuntimeError, match="forked from"):
            parent.call("echo", "stray")
        parent.__exit__(None, None, None)
        with aionet.BlockingClient(address) as own:
            assert own.call("echo", "child") == "child"

    async with peer_process("server", LOOPBACK, PATIENCE) as (_, address):
        with aionet.BlockingClient(address) as parent:
            child = multiprocessing.get_context("fork").Process(target=in_child)
            child.start()
            await until(lambda: child.exitcode is not None)
            assert child.exitcode == 0
            child.close()
            assert parent.call("echo", "parent") == "parent"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_child_forked_from_the_servers_loop_may_call_that_server():
    def in_child():
        with aionet.BlockingClient(server.address) as client:
            assert client.call("echo", 1) == 1

    async with served() as (server, _):
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        await until(lambda: child.exitcode is not None)
        assert child.exitcode == 0
        child.close()
