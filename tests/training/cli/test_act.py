"""Actors that join a run by its address."""

import asyncio
import logging
import re
import signal

import pytest
import trustme

import rbcore
from aionet._sockets.address import Address
from rbcore.service import ReplayServer, Table
from tests.training.cli.command import (
    ENDLESS,
    actors_of,
    aionet,
    assert_refused,
    epochs_in,
    interrupt,
    line_with,
    result_line,
    sets,
    started,
)
from tests.waiting import PATIENCE, until, wait_until
from training._distribution import release
from training._errors import InputError
from training._recipes import hosting, load_recipe, remote_actor
from training._recipes.cartpole import Settings
from training._recipes.job import JOB, Job
from training._recipes.recipe import RecipeRun, Security

TOKEN = "correct-horse-battery"


@pytest.mark.long
def test_a_guest_alone_feeds_a_run_follows_it_through_a_resume_and_ends_with_it(tmp_path):
    address = "unix://socket"
    train = [*ENDLESS, *sets(actors=0, address=address)]
    with started("act", address, "--timeout", PATIENCE, cwd=tmp_path) as actor:
        line_with("waiting", actor)
        with started(*train, cwd=tmp_path) as run:
            wait_until(lambda: epochs_in(tmp_path / "run") >= 1)
            assert not run.children()
            assert not any("libtorch" in region.path for region in actor.memory_maps())
            interrupt(run)
        rows = len(rbcore.load(tmp_path / "run" / "replay.snapshot"))
        resumed = aionet(*train, "--resume", *sets(max_env_steps=rows + 2000), cwd=tmp_path)
        assert actor.wait(PATIENCE) == 0, actor.stderr.read()
        played = result_line(actor.stdout.read())["env_steps"]
    assert played >= result_line(resumed.stdout)["env_steps"] >= rows + 2000
    # Its last rows are dropped when the run is over, which is no fault.
    assert " lost" not in resumed.stderr.partition("Missed the goal")[2]
    assert "Missed the goal" in resumed.stderr


@pytest.mark.long
def test_a_token_and_tls_guard_a_run_and_stay_out_of_its_files_and_arguments(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    # Not made out to 127.0.0.1, where the run's own actors connect.
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "server.pem"
    )
    (tmp_path / "token").write_text(TOKEN)
    guards = ["--token-file", "token", "--tls-cert", "server.pem"]
    with started(*ENDLESS, *guards, cwd=tmp_path) as run:
        address, *options = line_with("join with", run).partition("aionet act")[2].split()
        assert options == ["--token-file", "FILE", "--tls-ca", "FILE"]
        act = ["act", address.replace("127.0.0.1", "localhost"), "--tls-ca", "ca.pem"]
        wait_until(lambda: epochs_in(tmp_path / "run") >= 1)
        for actor in actors_of(run).values():
            assert TOKEN not in str([actor.cmdline(), actor.environ()])
        assert_refused(aionet(*act, cwd=tmp_path, AIONET_TOKEN="wrong"), "AIONET_TOKEN")
        with started(*act, cwd=tmp_path, AIONET_TOKEN=TOKEN) as joiner:
            line_with("Acting in a cartpole run", joiner)
            interrupt(joiner, signal.SIGTERM)
        patient = ["--timeout", PATIENCE]
        status = aionet("status", *act[1:], *patient, cwd=tmp_path, AIONET_TOKEN=TOKEN)
        assert "Snapshots: left to `aionet train`" in status.stdout
        interrupt(run)
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "run").iterdir())

    resume = [*ENDLESS, "--resume"]
    assert_refused(aionet(*resume, *guards[2:], cwd=tmp_path), "--token-file", "require_token")
    assert_refused(aionet(*resume, *guards[:2], cwd=tmp_path), "--tls-cert", "require_tls")
    with started(*resume, *guards[:2], *sets(require_tls="false"), cwd=tmp_path) as run:
        assert line_with("join with", run).endswith(" --token-file FILE\n")


def test_the_invitation_to_a_run_on_every_interface_leaves_the_host_to_fill_in(caplog):
    run = RecipeRun("cartpole", Settings(), None, False, None, security=Security(TOKEN))
    with caplog.at_level(logging.INFO):
        hosting._log_how_to_join(run, Address.parse("tcp://0.0.0.0:7000"))
    assert caplog.messages == ["Actors join with: aionet act tcp://HOST:7000 --token-file FILE"]


@pytest.mark.long
def test_a_run_with_no_actors_says_that_it_waits_for_one(tmp_path):
    with started(*ENDLESS, *sets(actors=0), cwd=tmp_path) as run:
        address = line_with("join with", run).split()[-1]
        line_with("only this machine can reach", run)
        with started("act", address, cwd=tmp_path) as joiner:
            wait_until(lambda: epochs_in(tmp_path / "run"))
            interrupt(joiner)
        line_with("No actor is left", run)


@pytest.fixture
async def server():
    table = Table(rbcore.TransitionBuffer(1000))
    async with ReplayServer("tcp://127.0.0.1:0", {"replay": table}) as server:
        yield server, table


async def act(server, folder, *arguments):
    return await asyncio.to_thread(
        aionet, "act", server.address, *arguments, cwd=folder, PYTHONPATH=str(folder)
    )


async def test_a_server_cannot_have_a_module_imported_unless_it_is_allowed(server, tmp_path):
    server, table = server
    (tmp_path / "mine.py").write_text("open('imported', 'w').close()")
    await server.publish(
        JOB, Job(load_recipe("cartpole"), Settings(env="mine:CartPole-v1")).as_message()
    )
    refusal = await act(server, tmp_path, "--allow-import", "another")
    assert_refused(refusal, "'mine'", "--allow-import")
    assert not (tmp_path / "imported").exists()

    acting = asyncio.create_task(act(server, tmp_path, "--allow-import", "mine"))
    await table.sample(1, timeout=PATIENCE)
    await server.finish()
    assert (await acting).returncode == 0
    assert (tmp_path / "imported").exists()


async def test_each_guest_has_a_name_and_a_seed_of_its_own(server, tmp_path):
    server, _ = server
    await server.publish(JOB, Job(load_recipe("cartpole"), Settings()).as_message())
    acting = asyncio.gather(act(server, tmp_path), act(server, tmp_path))
    await until(
        lambda: sum(bool(each["rows_inserted"]) for each in server.status()["clients"]) == 2
    )
    await server.finish()
    runs = await acting
    assert len({result_line(run.stdout)["name"] for run in runs}) == 2
    assert len({re.search(r"with seed (\d+)", run.stderr)[1] for run in runs}) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"release": "99.0", "settings": {"new": 1}}, ["99.0", release(), "same release"]),
        ({"recipe": "os"}, ["same release"]),
        ({"settings": {"env": 3}}, ["env"]),
    ],
)
async def test_a_job_that_makes_no_sense_here_is_refused(server, tmp_path, change, words):
    await server[0].publish(
        JOB, {**Job(load_recipe("cartpole"), Settings()).as_message(), **change}
    )
    assert_refused(await act(server[0], tmp_path), *words)


async def test_a_server_without_a_run_is_refused(server, monkeypatch, caplog):
    monkeypatch.setattr(remote_actor, "_JOB_SECONDS", 0.01)
    for name in ("aionet", "rbcore.service"):
        caplog.set_level(logging.WARNING, name)  # so that the actor's levels are put back
    joiner = remote_actor.RemoteActor(
        server[0].address, allowed_imports=(), timeout=PATIENCE, token=None, ssl=None
    )
    with pytest.raises(InputError, match=r"no job.*aionet train"):
        await joiner.act()


def test_a_server_that_is_not_there_is_a_failure_with_no_traceback(tmp_path):
    run = aionet("act", "unix://nobody", "--timeout", 0.1, cwd=tmp_path)
    assert run.returncode == 1
    assert re.match("aionet: .*unix://nobody", run.stderr.splitlines()[-1])
    assert "Traceback" not in run.stderr
