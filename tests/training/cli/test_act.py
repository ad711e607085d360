"""Actors that join a run by its address."""

import asyncio
import signal

import pytest
import trustme

import rbcore
from rbcore.service import ReplayServer, Table
from tests.training.cli.command import (
    actors_of,
    aionet,
    epochs_in,
    result_line,
    sets,
    started,
    wait_until,
)
from tests.training.cli.test_bad_input import assert_refused
from tests.training.cli.test_train import ENDLESS, interrupt
from training._recipes.dqn.settings import DQNSettings
from training._recipes.job import JOB, OVER, Job

TOKEN = "correct-horse-battery"


def address_of(process):
    return next(line for line in process.stderr if "aionet act" in line).split()[-1]


def test_guests_alone_feed_a_run_follow_it_through_a_resume_and_end_with_it(tmp_path):
    address = f"unix://{tmp_path.parent}/guests"
    train = [*ENDLESS, *sets(actors=0, address=address)]
    with (
        started("act", address, "--timeout", 120, cwd=tmp_path) as first,
        started("act", address, "--timeout", 120, cwd=tmp_path) as second,
    ):
        with started(*train, cwd=tmp_path) as run:
            greetings = [guest.stderr.readline().split() for guest in (first, second)]
            wait_until(lambda: epochs_in(tmp_path / "run") >= 1)
            assert not run.children()
            assert not any("libtorch" in region.path for region in first.memory_maps())
            interrupt(run)
        budget = 512 * epochs_in(tmp_path / "run") + 4000
        resumed = aionet(*train, "--resume", *sets(max_env_steps=budget), cwd=tmp_path)
        outputs = [guest.communicate(timeout=60) for guest in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    one, other = (result_line(stdout) for stdout, _ in outputs)
    assert one["name"] != other["name"]
    assert greetings[0][-1] != greetings[1][-1]  # the seeds
    assert one["env_steps"] + other["env_steps"] >= result_line(resumed.stdout)["env_steps"]
    assert result_line(resumed.stdout)["env_steps"] >= budget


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
        act = ["act", address_of(run).replace("127.0.0.1", "localhost"), "--tls-ca", "ca.pem"]
        wait_until(lambda: epochs_in(tmp_path / "run") >= 1)
        for actor in actors_of(run).values():
            assert TOKEN not in str([actor.cmdline(), actor.environ()])
        assert_refused(aionet(*act, cwd=tmp_path, AIONET_TOKEN="wrong"), "token")
        with started(*act, cwd=tmp_path, AIONET_TOKEN=TOKEN) as guest:
            assert guest.stderr.readline().startswith("Acting in a cartpole run")
            interrupt(guest, signal.SIGTERM)
        interrupt(run)
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "run").iterdir())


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
    await server.publish(JOB, Job("cartpole", DQNSettings(env="mine:CartPole-v1")).as_message())
    refusal = await act(server, tmp_path, "--allow-import", "another")
    assert_refused(refusal, "'mine'", "--allow-import")
    assert not (tmp_path / "imported").exists()

    acting = asyncio.create_task(act(server, tmp_path, "--allow-import", "mine"))
    await table.sample(1, timeout=120)
    await server.publish(JOB, OVER)
    assert (await acting).returncode == 0
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("change", "word"),
    [({"recipe": "os"}, "release"), ({"format": 2}, "release"), ({"settings": {"env": 3}}, "env")],
)
async def test_a_job_that_makes_no_sense_is_refused(server, tmp_path, change, word):
    await server[0].publish(JOB, {**Job("cartpole", DQNSettings()).as_message(), **change})
    assert_refused(await act(server[0], tmp_path), word)


async def test_a_server_without_a_run_is_refused(server, tmp_path):
    assert_refused(await act(server[0], tmp_path, "--timeout", 2), "no job", "aionet train")


def test_a_server_that_is_not_there_is_a_failure_in_one_line(tmp_path):
    run = aionet("act", "unix://nobody", "--timeout", 0.1, cwd=tmp_path)
    [line] = run.stderr.splitlines()
    assert (run.returncode, "unix://nobody" in line) == (1, True)
