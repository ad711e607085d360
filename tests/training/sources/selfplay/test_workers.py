import asyncio
import contextlib
import subprocess
import sys

import numpy as np
import pytest
import zmq
import zmq.asyncio

import aionet
import training
from aionet._settings import ChannelSettings
from tests.aionet.channels import ScriptedDialer
from tests.training.sources.selfplay.marked_games import (
    games,
    loader_for,
    logged,
    marks,
    one_pass,
    write,
)
from tests.waiting import PATIENCE, until
from training.sources.selfplay import DataError, Model, SelfPlayWorker

LOCAL = "tcp://127.0.0.1:0"

DEALER = """
import os, sys, zmq

address, folder = sys.argv[1:]
with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
    socket.setsockopt(zmq.ROUTING_ID, b"7")
    socket.connect(address)
    socket.send_multipart([b"0", b"0"])
    for point in ("aa", "ba"):
        iteration = socket.recv()
        path = f"{folder}/iter-{int(iteration)}-7.sgf"
        with open(path + ".tmp", "w") as file:
            file.write(f"(;GM[1]SZ[5]RE[1];B[{point}])" * 11)
        os.replace(path + ".tmp", path)
        socket.send_multipart([iteration, b"11"])
"""

DOOMED_WORKER = """
import asyncio, os, signal, sys
from training.sources.selfplay import SelfPlayWorker

async def main():
    async with SelfPlayWorker(sys.argv[1], sys.argv[2], node=0) as worker:
        await worker.submit(sys.argv[3])
        with open(sys.argv[2] + "/iter-0-0.sgf.tmp", "w") as file:
            file.write("(;SZ[5];B[cc])(;SZ[5];B[")
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


@contextlib.contextmanager
def dealer(loader, identity):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.ROUTING_ID, identity)
        socket.connect(loader.zmq_address)
        yield socket


async def greet(socket):
    await socket.send_multipart([b"0", b"0"])
    return await socket.recv_multipart()


async def test_a_plain_dealer_script_drives_two_iterations(tmp_path):
    async with loader_for(tmp_path, zmq_address=LOCAL, timeout=PATIENCE) as loader:
        with subprocess.Popen([sys.executable, "-c", DEALER, loader.zmq_address, tmp_path]) as run:
            try:
                assert [marks(await one_pass(loader)) for _ in range(2)] == [{0}, {0, 1}]
                assert run.wait(PATIENCE) == 0
            finally:
                run.kill()


async def test_an_iteration_needs_more_than_its_moves_and_a_repeat_counts_once(tmp_path):
    write(tmp_path, 0, 0)
    async with loader_for(tmp_path, zmq_address=LOCAL, timeout=0.05) as loader:
        await loader.load(tmp_path, 0)
        with dealer(loader, b"0") as socket:
            for _ in range(2):
                await socket.send_multipart([b"0", b"10"])
            await greet(socket)
            with pytest.raises(TimeoutError, match=r"more than 10 moves.* reported 10\."):
                await one_pass(loader)
            await socket.send_multipart([b"0", b"11"])
            await greet(socket)
            assert marks(await one_pass(loader)) == {0}


async def test_a_report_that_comes_before_its_pass_counts(tmp_path):
    write(tmp_path, 1, 1)
    write(tmp_path, 0, 0)
    async with loader_for(tmp_path, zmq_address=LOCAL, timeout=PATIENCE) as loader:
        await loader.load(tmp_path, 0)
        with dealer(loader, b"0") as socket:
            await socket.send_multipart([b"0", b"11"])
            await greet(socket)
            await one_pass(loader)
            await socket.send_multipart([b"1", b"11"])
            await greet(socket)
            assert marks(await one_pass(loader)) == {0, 1}


async def test_late_restarted_and_lagging_dealers_hear_the_loaded_iteration(tmp_path):
    async with loader_for(tmp_path, zmq_address=LOCAL, max_iters=1) as loader:
        await loader.load(tmp_path, 8)
        with dealer(loader, b"3") as old:
            assert await greet(old) == [b"8"]
            with dealer(loader, b"3") as new:
                assert await greet(new) == [b"8"]
                await new.send_multipart([b"7", b"500"])
                assert await new.recv_multipart() == [b"8"]


async def test_half_written_files_are_not_trained_on(tmp_path):
    (tmp_path / "iter-0-0.sgf").write_text(games(0, 11) + "(;SZ[5]RE[1];B[bb]")
    (tmp_path / "iter-0-1.sgf").write_text("(;SZ[5]RE[1];B[cc]")
    async with loader_for(tmp_path, zmq_address=LOCAL) as loader:
        batches = asyncio.create_task(one_pass(loader))
        with dealer(loader, b"1") as dead:
            await greet(dead)
        with dealer(loader, b"0") as alive:
            await alive.send_multipart([b"0", b"11"])
            assert marks(await batches) == {0}


async def test_a_reported_file_that_is_missing_is_named(tmp_path):
    async with loader_for(tmp_path, zmq_address=LOCAL) as loader:
        with dealer(loader, b"4") as socket:
            await socket.send_multipart([b"0", b"11"])
            with pytest.raises(FileNotFoundError, match=r"iter-0-4\.sgf"):
                await one_pass(loader)


async def test_an_iteration_of_bad_games_fails_and_is_then_played_again(tmp_path):
    (tmp_path / "iter-0-0.sgf").write_text("(;SZ[9];B[aa])" * 11)
    async with loader_for(tmp_path, zmq_address=LOCAL) as loader:
        await loader.load(tmp_path, 0)
        with dealer(loader, b"0") as socket:
            await greet(socket)
            await socket.send_multipart([b"0", b"11"])
            with pytest.raises(DataError, match="its board is 9x9"):
                await one_pass(loader)
            assert await socket.recv_multipart() == [b"0"]
            write(tmp_path, 0, 3, node=1, count=11)
            with dealer(loader, b"1") as other:
                await other.send_multipart([b"0", b"11"])
                assert marks(await one_pass(loader)) == {3}


async def test_bad_games_in_a_workers_file_do_not_fill_an_iteration(tmp_path):
    (tmp_path / "iter-0-0.sgf").write_text("(;SZ[9];B[aa])" * 11)
    async with (
        loader_for(tmp_path, address=LOCAL) as loader,
        SelfPlayWorker(loader.address, tmp_path, node=0) as worker,
    ):
        await loader.load(tmp_path, 0)
        await worker.submit(games(1, 6))
        await worker.submit(games(2, 5))
        assert marks(await one_pass(loader)) == {1, 2}
        assert (loader.positions, loader.skipped_games) == (11, 11)


async def test_malformed_dealer_reports_are_logged_and_ignored(tmp_path, caplog):
    reports = [[b"0"], [b"0", b"99", b""], [b"0", b"-1"], [b"\xff", b"99"], [b"0", b"9" * 5000]]
    write(tmp_path, 0, 2)
    async with loader_for(tmp_path, zmq_address=LOCAL) as loader:
        with dealer(loader, b"0") as socket:
            for report in [*reports, [b"0", b"11"]]:
                await socket.send_multipart(report)
            assert marks(await one_pass(loader)) == {2}
    assert len(logged(caplog, "malformed report ignored")) == len(reports)


async def test_malformed_worker_reports_are_logged_and_ignored(tmp_path, caplog):
    good = {"node": 0, "iteration": 0, "moves": 11}
    reports = ["hello", {}, good | {"moves": 1e9}, good | {"node": -1}, np.zeros(3)]
    write(tmp_path, 0, 2)
    async with loader_for(tmp_path, address=LOCAL) as loader:
        dialer = ScriptedDialer(loader.address, ChannelSettings(), service="selfplay")
        channel = await dialer.open()
        for report in [*reports, good]:
            await channel.send(report)
        assert marks(await one_pass(loader)) == {2}
        await dialer.close()
    assert len(logged(caplog, "malformed report ignored")) == len(reports)


async def test_workers_get_each_iterations_weights_and_hear_of_the_end(tmp_path):
    weights, heard = {"w": np.zeros(50_000)}, []

    async def play(address):
        async with SelfPlayWorker(address, tmp_path, node=0) as worker:
            while True:
                model = await worker.wait_for_model()
                heard.append((model.iteration, model.weights["w"][-1]))
                await worker.submit(games(model.iteration, 4))

    async with loader_for(tmp_path, address=LOCAL, weights=lambda: weights) as loader:
        playing = asyncio.create_task(play(loader.address))
        for iteration in range(3):
            assert marks(await one_pass(loader)) == set(range(iteration + 1))
            weights["w"] += 1
    with pytest.raises(aionet.PeerLost):
        await playing
    assert set(heard) == {(0, 0), (1, 1), (2, 2)}


async def test_an_iteration_is_played_over_tls_with_a_token(tmp_path, tls):
    guards = {"token": "secret", "peer_timeout": PATIENCE}
    async with loader_for(tmp_path, address=LOCAL, ssl=tls.server, **guards) as loader:
        batches = asyncio.create_task(one_pass(loader))
        for partial, cause in [(guards, "TLS"), ({"ssl": tls.client}, "token")]:
            with pytest.raises(aionet.Error, match=cause):
                await SelfPlayWorker(loader.address, tmp_path, node=0, **partial).__aenter__()
        async with SelfPlayWorker(
            loader.address, tmp_path, node=0, ssl=tls.client, **guards
        ) as worker:
            model = await worker.wait_for_model()
            assert (type(model), model.iteration, model.board_size) == (Model, 0, 5)
            await worker.submit(games(4, 11))
            assert marks(await batches) == {4}


async def test_a_worker_that_has_vanished_is_given_up_after_peer_timeout(tmp_path, caplog):
    caplog.set_level("INFO")
    async with loader_for(tmp_path, address=LOCAL, peer_timeout=0.125) as loader:
        await loader.load(tmp_path, 0)
        command = [sys.executable, "-c", DOOMED_WORKER, loader.address, tmp_path, games(0)]
        await asyncio.to_thread(subprocess.run, command, timeout=PATIENCE)
        (left, *_) = await until(lambda: logged(caplog, "worker left"))
    assert "0.125" in left["cause"]


async def test_both_kinds_of_worker_fill_one_iteration(tmp_path):
    write(tmp_path, 0, 1, node=1, count=6)
    async with (
        loader_for(tmp_path, address=LOCAL, zmq_address=LOCAL) as loader,
        SelfPlayWorker(loader.address, tmp_path, node=0) as worker,
    ):
        batches = asyncio.create_task(one_pass(loader))
        await worker.submit(games(0, 6))
        with dealer(loader, b"1") as socket:
            await socket.send_multipart([b"0", b"6"])
            assert marks(await batches) == {0, 1}


async def test_a_killed_worker_is_replaced_at_once_and_its_games_count(tmp_path):
    async with loader_for(tmp_path, address=LOCAL, timeout=PATIENCE) as loader:
        batches = asyncio.create_task(one_pass(loader))
        command = [sys.executable, "-c", DOOMED_WORKER, loader.address, tmp_path, games(0, 6)]
        assert (await asyncio.to_thread(subprocess.run, command, timeout=PATIENCE)).returncode == -9
        async with SelfPlayWorker(loader.address, tmp_path, node=0) as worker:
            await worker.submit(games(1, 5))
            assert marks(await batches) == {0, 1}
        assert (loader.positions, loader.skipped_games) == (11, 0)


async def test_a_resumed_learner_is_told_of_the_games_on_disk(tmp_path):
    write(tmp_path, 0, 0)
    write(tmp_path, 1, 1, count=11)
    async with loader_for(tmp_path, address=LOCAL, timeout=PATIENCE) as loader:
        await loader.load(tmp_path, 1)
        async with SelfPlayWorker(loader.address, tmp_path, node=0) as worker:
            waiting = asyncio.create_task(worker.wait_for_model())
            assert marks(await one_pass(loader)) == {0, 1}
            waiting.cancel()


async def test_two_live_workers_cannot_share_a_node(tmp_path):
    async with (
        loader_for(tmp_path, address=LOCAL) as loader,
        SelfPlayWorker(loader.address, tmp_path, node=0),
    ):
        with pytest.raises(training.SetupError, match="node 0"):
            await SelfPlayWorker(loader.address, tmp_path, node=0).__aenter__()


async def test_weights_that_cannot_be_sent_fail_the_pass(tmp_path):
    async with (
        loader_for(tmp_path, address=LOCAL, weights=object, timeout=PATIENCE) as loader,
        SelfPlayWorker(loader.address, tmp_path, node=0),
    ):
        with pytest.raises(TypeError, match="weights="):
            await one_pass(loader)


async def test_a_taken_zmq_port_is_an_os_error(tmp_path):
    async with loader_for(tmp_path, zmq_address=LOCAL) as first:
        with pytest.raises(OSError, match="cannot listen"):
            await loader_for(tmp_path, address=LOCAL, zmq_address=first.zmq_address).__aenter__()
