"""`cancel_on_signal`: which blocks it cancels, and what it leaves as it was."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import anyio
import pytest
import uvloop

import aionet
import rbcore
from rbcore.service import BlockingReplayClient, ReplayServer, Table
from tests.waiting import PATIENCE, until

pytestmark = pytest.mark.usefixtures("default_sighup")
on_each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])

HOST = """
import asyncio, sys, uvloop, aionet, rbcore
from rbcore.service import ReplayServer, Table

async def main():
    tables = {"rows": Table(rbcore.ReplayBuffer(100))}
    with aionet.cancel_on_signal() as scope:
        async with ReplayServer("tcp://127.0.0.1:0", tables, snapshot_dir="saved") as server:
            try:
                print(server.address, flush=True)
                await asyncio.Event().wait()
            finally:
                print("leaving", flush=True)
                await asyncio.to_thread(input)
    print(scope.signal.name)

{"asyncio": asyncio.run, "uvloop": uvloop.run}[sys.argv[1]](main())
"""


async def signalled(number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    await asyncio.sleep(PATIENCE)
    raise AssertionError("the block was not cancelled")


@pytest.mark.parametrize(("loop", "name"), [("asyncio", "SIGTERM"), ("uvloop", "SIGHUP")])
async def test_a_host_takes_its_last_snapshot_whatever_signals_follow(tmp_path, loop, name):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", HOST, loop]
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as host:
        with BlockingReplayClient(host.stdout.readline().strip()) as client:
            client.extend("rows", {"x": range(10)})
        host.send_signal(signal.Signals[name])
        assert host.stdout.readline() == "leaving\n"
        host.send_signal(signal.SIGTERM)
        host.send_signal(signal.SIGHUP)
        assert host.communicate("\n", PATIENCE) == (f"{name}\n", "")
    assert host.returncode == 0
    table = Table(rbcore.ReplayBuffer(100))
    async with ReplayServer("tcp://127.0.0.1:0", {"rows": table}, snapshot_dir=tmp_path / "saved"):
        assert len(table) == 10


@on_each_loop
def test_the_block_is_cancelled_once_and_the_task_goes_on(run):
    async def main():
        with aionet.cancel_on_signal() as scope:
            try:
                await signalled()
            finally:
                os.kill(os.getpid(), signal.SIGHUP)
                for _ in range(10):
                    await asyncio.sleep(0)
                cleaned_up = True
        await asyncio.sleep(0)
        return scope.signal, cleaned_up, asyncio.current_task().cancelling()

    assert run(main()) == (signal.SIGTERM, True, 0)
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


@on_each_loop
def test_a_loops_own_handlers_rest_during_the_block_and_work_after_it(run):
    async def main():
        heard = []
        for number in (signal.SIGTERM, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, heard.append, number)
        with aionet.cancel_on_signal():
            os.kill(os.getpid(), signal.SIGUSR1)
            await until(lambda: heard)
            await signalled()
        os.kill(os.getpid(), signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGTERM)
        await until(lambda: len(heard) >= 3)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            asyncio.get_running_loop().remove_signal_handler(number)
        return heard

    assert run(main()) == [signal.SIGUSR1, signal.SIGUSR1, signal.SIGTERM]


async def test_an_ignored_signal_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with aionet.cancel_on_signal() as scope:
        os.kill(os.getpid(), signal.SIGHUP)
        await signalled(signal.SIGTERM)
    assert scope.signal == signal.SIGTERM
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


async def test_a_signal_at_the_blocks_very_end_cancels_nothing_after_it():
    with aionet.cancel_on_signal() as scope:
        signal.raise_signal(signal.SIGTERM)
    for _ in range(10):
        await asyncio.sleep(0)
    assert scope.signal == signal.SIGTERM


async def test_a_signal_cancels_every_open_block():
    async def elsewhere():
        with aionet.cancel_on_signal() as scope:
            await asyncio.sleep(PATIENCE)
        return scope.signal

    other = asyncio.create_task(elsewhere())
    await asyncio.sleep(0)
    with aionet.cancel_on_signal() as outer:
        with aionet.cancel_on_signal() as over:
            pass
        with aionet.cancel_on_signal() as inner:
            try:
                await signalled()
            finally:
                others_signal = await other
        raise AssertionError("the outer block went on")
    assert outer.signal == inner.signal == others_signal == signal.SIGTERM
    assert over.signal is None
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("with_signal", [False, True])
async def test_a_cancellation_from_outside_passes_through(with_signal):
    async def block():
        with aionet.cancel_on_signal():
            if with_signal:
                signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(PATIENCE)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await block()
    with anyio.move_on_after(0) as limit:
        await block()
    assert limit.cancelled_caught


async def test_a_failed_clean_up_is_not_hidden():
    async def block():
        with aionet.cancel_on_signal():
            try:
                await signalled()
            finally:
                raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        await block()
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_dies_of_the_signal_and_its_parent_goes_on():
    with aionet.cancel_on_signal() as scope:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(PATIENCE,))
        child.start()
        child.terminate()
        await until(lambda: child.exitcode is not None)
        await signalled(signal.SIGHUP)
    assert (child.exitcode, scope.signal) == (-signal.SIGTERM, signal.SIGHUP)


def test_it_is_refused_without_a_task_and_outside_the_main_thread():
    async def enter():
        with aionet.cancel_on_signal():
            pass

    with pytest.raises(RuntimeError, match="async def"), aionet.cancel_on_signal():
        pass
    with pytest.raises(RuntimeError, match="main thread"):
        asyncio.run(asyncio.to_thread(asyncio.run, enter()))
