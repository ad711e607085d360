"""Tests that share one Ray cluster. `test_ray.py` runs them, in a network of their own."""

import asyncio
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest

import aionet
import rbcore.ray
import training
from rbcore.ray import Shards, _keeper
from rbcore.service import ReplayClient
from tests.on_ray import residents
from tests.on_ray.isolation import ROOT, two_nodes
from tests.on_ray.residents import started
from tests.waiting import until, wait_until

# Ray leaves its log files and its processes' handles open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

SECOND_IP = "127.0.0.2"


@pytest.fixture(scope="module", autouse=True)
def second_node():
    for make in (partial(Shards, dict, 1), partial(training.Actors, print, 1, engine="ray")):
        with pytest.raises(RuntimeError, match=r"Call ray\.init"):
            make()
    with two_nodes(SECOND_IP) as node:
        yield node


@pytest.fixture
def make_tables(tmp_path):
    return partial(residents.make_tables, tmp_path)


def alive(folder):
    return [each["pid"] for each in started(folder) if psutil.pid_exists(each["pid"])]


def pid_at(address):
    port = int(address.rpartition(":")[2])
    [pid] = {
        each.pid
        for each in psutil.net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and each.laddr.port == port
    }
    return pid


async def fill(client, count):
    await client.extend("replay", {"pid": [0] * count, "n": list(range(count))})
    await client.flush()


async def rows_of(client):
    return [
        row
        async for batch in client.scan("replay", 1000)
        for row in zip(batch.ids.tolist(), batch["n"].tolist(), strict=True)
    ]


async def test_killed_shards_come_back_on_their_nodes_and_addresses_with_their_rows(
    tmp_path, make_tables, caplog
):
    options = {"host": "0.0.0.0", "token": "sesame", "journal": True, "peer_timeout": 120}
    async with Shards(make_tables, 2, snapshot_dir=tmp_path, **options) as shards:
        addresses = shards.addresses
        assert len({each["node"] for each in started(tmp_path)}) == 2
        assert sum(SECOND_IP in address for address in addresses) == 1
        for count, address in enumerate(addresses, 50):
            async with ReplayClient(address, token="sesame", peer_timeout=120) as client:
                await fill(client, count)
                before, old = await rows_of(client), pid_at(address)
                os.kill(old, signal.SIGKILL)
                await until(lambda old=old: not psutil.pid_exists(old))
                assert await rows_of(client) == before
                assert len(before) == count
                nodes = {each["pid"]: each["node"] for each in started(tmp_path)}
                assert nodes[pid_at(address)] == nodes[old]
        assert shards.addresses == addresses
        assert caplog.text.count("shard failed, and is restarted") == 2
        with pytest.raises(aionet.Refused):
            await ReplayClient(addresses[0]).__aenter__()
    assert len(started(tmp_path)) == 4
    assert alive(tmp_path) == []
    assert all((tmp_path / f"shard-{i}" / "server.snapshot").exists() for i in range(2))


async def test_killed_actors_are_replaced_and_the_blocks_leave_nothing(
    tmp_path, make_tables, caplog
):
    (folder := tmp_path / "actors").mkdir()
    threads = set(threading.enumerate())
    async with Shards(make_tables, 2) as shards:
        assert all(address.startswith("tcp://127.0.0.1:") for address in shards.addresses)
        assert len({each["node"] for each in started(tmp_path)}) == 1  # where loopback is ours
        args = (folder, shards.addresses)
        async with training.Actors(residents.write, 2, args=args, engine="ray"):
            await until(lambda: len(started(folder)) == 2)
            assert len({each["node"] for each in started(folder)}) == 2
            for each, how in zip(started(folder), [signal.SIGKILL, signal.SIGTERM], strict=True):
                os.kill(each["pid"], how)
            await until(lambda: len(started(folder)) == 4)
            for index, address in enumerate(shards.addresses):
                assert f"actor-{index} died; it is replaced (restart 1 of 3)" in caplog.text
                pids = [each["pid"] for each in started(folder) if each["index"] == index]
                async with ReplayClient(address) as client:
                    [batch] = [batch async for batch in client.scan("replay", 100)]
                assert batch["pid"].tolist() == [pids[0]] * 10 + [pids[1]] * 10
        assert alive(folder) == []
    assert alive(tmp_path) == []
    assert all(each["threads"] == ["1"] * 3 and not each["torch"] for each in started(folder))
    assert [each for each in set(threading.enumerate()) - threads if "aionet" in each.name] == []


@pytest.mark.long
async def test_a_cancelled_block_saves_its_rows_for_the_next_which_uses_tls(
    tmp_path, make_tables, tls
):
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with (
            asyncio.timeout(None) as limit,
            Shards(make_tables, 1, snapshot_dir=tmp_path) as shards,
        ):
            async with ReplayClient(shards.addresses[0]) as client:
                await fill(client, 7)
            limit.reschedule(0)
            await asyncio.Event().wait()
    assert alive(tmp_path) == []

    tls.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    ssl = partial(residents.server_context, pem)
    async with (
        Shards(make_tables, 1, snapshot_dir=tmp_path, ssl=ssl) as shards,
        ReplayClient(shards.addresses[0], ssl=tls.client) as client,
    ):
        assert await client.size("replay") == 7


@pytest.mark.long
async def test_a_shard_that_cannot_start_raises_its_own_error_and_ends_the_others(
    tmp_path, make_tables
):
    (tmp_path / "shard-1").mkdir()
    (tmp_path / "shard-1" / "server.snapshot").write_bytes(b"not a snapshot")
    with pytest.raises(rbcore.SnapshotError, match="shard-1"):
        await Shards(make_tables, 2, snapshot_dir=tmp_path).__aenter__()
    assert alive(tmp_path) == []


@pytest.mark.long
async def test_a_restart_that_fails_is_tried_again_and_a_frozen_shard_is_killed_at_the_end(
    tmp_path, make_tables, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "rbcore.ray")
    with pytest.raises(OSError, match="shard-0 took no last snapshot.*does not answer"):  # noqa: PT012, RUF043
        async with Shards(make_tables, 1, snapshot_dir=tmp_path) as shards:
            (tmp_path / "broken").touch()
            os.kill(pid_at(shards.addresses[0]), signal.SIGKILL)
            await until(lambda: "no tables today" in caplog.text)
            (tmp_path / "broken").unlink()
            await until(lambda: "shard is back" in caplog.text)
            os.kill(pid_at(shards.addresses[0]), signal.SIGSTOP)
            monkeypatch.setattr(_keeper, "_SILENT_SECONDS", 0.2)
    assert alive(tmp_path) == []


@pytest.mark.long
async def test_blocks_that_are_cancelled_as_they_start_leave_no_actor_of_rays(
    tmp_path, make_tables
):
    import ray

    async with training.Actors(residents.start_a_child, 1, args=[tmp_path], engine="ray"):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05), Shards(make_tables, 1):
                await asyncio.Event().wait()
    assert alive(tmp_path) == []
    await until(
        lambda: {each["State"] for each in ray._private.state.actors().values()} == {"DEAD"}
    )


@pytest.mark.long
async def test_actors_that_finish_are_not_replaced(tmp_path, caplog):
    async with training.Actors(residents.end, 2, args=[tmp_path], engine="ray"):
        await until(lambda: len(started(tmp_path)) == 2 and not alive(tmp_path))
    assert caplog.text == ""


@pytest.mark.long
async def test_the_last_actors_failure_is_raised_with_its_traceback(tmp_path):
    async with training.Actors(
        residents.fail, 1, args=[tmp_path], restarts=1, engine="ray"
    ) as actors:
        with pytest.raises(training.RunFailed, match=r"(?s)in fail.*LookupError: no luck today"):
            await actors.supervise(asyncio.Event().wait())
    assert len(started(tmp_path)) == 2


@pytest.mark.long
async def test_what_cannot_reach_a_process_is_an_error_of_the_set_up():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="inside make_tables"):
        Shards(lambda: lock, 1)
    with pytest.raises(training.SetupError, match="must be pickled"):
        training.Actors(print, 1, args=[lock], engine="ray")
    async with training.Actors(print, 1, args=[residents.Unloadable()], engine="ray") as actors:
        with pytest.raises(training.SetupError, match="a_module_that_this_node_lacks"):
            await actors.supervise(asyncio.Event().wait())


_DRIVER = """
import asyncio, functools, pathlib, sys
import ray, rbcore.ray, training
from tests.on_ray import residents

async def main(folder):
    async with rbcore.ray.Shards(functools.partial(residents.make_tables, folder), 1):
        async with training.Actors(residents.start_a_child, 1, args=[folder], engine="ray"):
            await asyncio.Event().wait()

ray.init(address="auto")
asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


@pytest.mark.long
def test_a_killed_learner_takes_its_shards_its_actors_and_their_children_along(tmp_path):
    with subprocess.Popen([sys.executable, "-c", _DRIVER, tmp_path]) as driver:
        try:
            wait_until(lambda: len(started(tmp_path)) == 2 or driver.poll() is not None)
            child = psutil.Process(started(tmp_path)[1]["child"])
        finally:
            driver.kill()
    wait_until(lambda: not alive(tmp_path))
    wait_until(lambda: has_ended(child))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan may have nobody to reap it
    except psutil.NoSuchProcess:
        return True


def output_of(program, folder):
    """Run a program, which finds the cluster through RAY_ADDRESS."""
    done = subprocess.run([sys.executable, program], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_solves_cartpole_from_both_shards(tmp_path):
    output = output_of(ROOT / "examples/sharded_dqn.py", tmp_path)
    [result] = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert result["eval_return"] >= 475
    assert [size > 0 for size in result["shard_sizes"]] == [True, True]


def test_the_manuals_program_runs(tmp_path):
    [code] = re.findall(
        r"```python notest\n(.*?)```", (ROOT / "docs/howto/ray.md").read_text(), re.S
    )
    (tmp_path / "program.py").write_text(code)
    output_of("program.py", tmp_path)
    assert sorted(os.listdir(tmp_path / "replay")) == ["shard-0", "shard-1"]


@pytest.mark.long
async def test_a_shard_whose_node_has_gone_is_not_started_elsewhere(
    second_node, tmp_path, make_tables, caplog
):
    """This is last, because it leaves one node."""
    async with Shards(make_tables, 2, host="0.0.0.0", token="sesame") as shards:
        second_node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
        await until(lambda: "shard lost with its node" in caplog.text)
        [address] = (each for each in shards.addresses if SECOND_IP not in each)
        async with ReplayClient(address, token="sesame") as client:
            await fill(client, 1)
    assert len(started(tmp_path)) == 2
