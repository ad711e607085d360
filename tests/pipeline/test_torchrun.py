"""`aionet train` on several ranks."""

import asyncio
import contextlib
import subprocess
import sys

import psutil
import pytest
import torch

from tests.namespaces import require_namespaces, two_hosts
from tests.training.cli.command import AIONET, environment, result_line, sets


async def torchrun(*arguments, cwd, prefix=(), **variables):
    cwd.mkdir(exist_ok=True)
    process = await asyncio.create_subprocess_exec(
        *(*prefix, sys.executable, "-m", "torch.distributed.run", *map(str, arguments)),
        cwd=cwd,
        env=environment(OMP_NUM_THREADS="1", **variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(), 170)
    except BaseException:
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(process.pid)
            for each in (*launcher.children(), launcher):
                each.kill()
        await process.communicate()
        raise
    return subprocess.CompletedProcess((), process.returncode, stdout.decode(), stderr.decode())


@pytest.fixture
def network():
    require_namespaces()
    with two_hosts() as network:
        yield network


def on_both(network, folder, *arguments):
    """Run one node on each host, each in a folder of its own."""
    return asyncio.gather(
        *(
            torchrun(
                *("--nnodes", 2, "--node-rank", rank, "--master-addr", network.server.ip),
                *("--no-python", AIONET, "train", "cartpole", "--run-dir", "run", *arguments),
                cwd=folder / str(rank),
                prefix=("ip", "netns", "exec", host.namespace),
                GLOO_SOCKET_IFNAME="cable",
            )
            for rank, host in enumerate((network.server, network.client))
        )
    )


@pytest.mark.long
async def test_two_hosts_solve_cartpole_together_and_resume_with_no_shared_files(network, tmp_path):
    first, second = await on_both(network, tmp_path, *sets(actors=1))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    result = result_line(first.stdout)
    assert result["eval_return"] >= 475
    assert result["ranks"] == 2
    # Each rank's own actor gave eight steps for each update.
    assert result["env_steps"] == pytest.approx(2 * 8 * result["updates"], abs=1100)
    assert second.stdout == ""

    budget = result["env_steps"] + 3000
    changes = sets(goal=1000, max_env_steps=budget)
    first, second = await on_both(network, tmp_path, "--resume", *changes)
    assert result_line(first.stdout)["env_steps"] >= budget
    assert "Restored the replay buffer" in first.stderr
    assert "warning: rank 1 is resuming" in second.stderr
    assert list((tmp_path / "1").iterdir()) == []


SPY = """
import os, torch
from training._cli import main
from rbcore.service import ReplayServer
from training._recipes import cartpole

published, models, publish, make_model = [], [], ReplayServer.publish, cartpole.make_model

def spy(server, name, weights):
    if name == "policy":
        published.append({key: value.clone() for key, value in models[0].state_dict().items()})
    return publish(server, name, weights)

ReplayServer.publish = spy
cartpole.make_model = lambda *args: models.append(make_model(*args)) or models[0]
if __name__ == "__main__":
    main(["train", "cartpole", "--set", "max_env_steps=2500", "--set", "actors=1"])
    torch.save(published[:8], f"rank-{os.environ['RANK']}.pth")  # before the first evaluation
"""


async def test_ranks_publish_the_same_weights_and_observation_scales(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    run = await torchrun(
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
        "spy.py",
        cwd=tmp_path,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert len(run.stdout.splitlines()) == 1, run.stderr
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["cartpole-1"]
    first, second = (torch.load(tmp_path / f"rank-{rank}.pth") for rank in range(2))
    assert not torch.equal(first[0]["online.obs_mean"], first[7]["online.obs_mean"])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
