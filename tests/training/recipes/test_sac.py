import copy
import csv

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rbcore
import training
from tests.pipeline.test_torchrun import torchrun
from tests.training.cli.command import AIONET, ROOT, epochs_in, result_line, sets, started
from tests.training.recipes.continuous import ODD
from tests.waiting import PATIENCE, wait_until
from training._recipes import sac

ENVS = "tests.training.recipes.continuous"
SMALL = sets(hidden=[32, 32], batch_size=64, warmup_steps=300, learning_rate=3e-3)
AIM = [*SMALL, *sets(env=f"{ENVS}:Aim-v0", updates_per_epoch=100, goal=-1.5, max_env_steps=9000)]


@pytest.mark.long
def test_pendulum_swings_upright(tmp_path, command):
    quick = sets(hidden=[64, 64], batch_size=128, learning_rate=3e-3, updates_per_epoch=500)
    result = command("train", "sac", "--run-dir", tmp_path, *quick, *sets(max_env_steps=30_000))
    assert (result["env"], result["goal"], result["goal_reached"]) == ("Pendulum-v1", -200, True)
    assert result.keys() == {
        *("env", "eval_return", "goal", "goal_reached", "env_steps", "rows_inserted", "updates"),
        *("ranks", "run_dir", "seconds"),
    }
    assert result["env_steps"] <= 5000 + result["updates"] + 100  # Actors wait for the learner.

    policy, total = training.load_policy(tmp_path), 0.0
    with gymnasium.make("Pendulum-v1") as env:
        for seed in range(40):
            obs, _ = env.reset(seed=seed)
            for _ in range(200):
                obs, reward, *_ = env.step(policy(obs))
                total += reward
    assert total / 40 > -300  # Random play averages -1200, and these episodes are others.
    with pytest.raises(ValueError, match=r"takes \(3,\)"):
        policy([0, 0])

    with (tmp_path / "lc.csv").open() as file:
        columns = next(csv.reader(file))
    manual = (ROOT / "docs/reference/sac.md").read_text()
    assert [name for name in [*columns, *vars(sac.Settings())] if f"`{name}`" not in manual] == []


def test_any_box_is_learnt_from_a_guest_and_the_run_resumes_and_is_scored(tmp_path, command):
    run_dir, address = tmp_path / "run", f"unix://{tmp_path}/socket"
    train = ("train", "sac", "--run-dir", run_dir)
    act = ("act", address, "--timeout", PATIENCE, "--allow-import", ENVS)
    with started(*act, cwd=tmp_path) as guest:
        first = command(*train, *AIM, *sets(actors=0, address=address))
        assert guest.wait(PATIENCE) == 0, guest.stderr.read()
    assert first["goal_reached"]
    action = training.load_policy(run_dir)([0.75])
    assert action in ODD
    assert np.all(abs(action - [[25, -0.15], [5, 0.75]]) <= 0.2 * (ODD.high - ODD.low))
    assert command("eval", run_dir, "--seed", 0)["eval_return"] > -2.5  # Random play gets -9.

    rows, more = len(rbcore.load(run_dir / "replay.snapshot")), first["env_steps"] + 150
    changes = sets(goal=1, max_env_steps=more, actors=1, learning_rate=1e-4)
    assert "Missed the goal" in command(*train, "--resume", *changes, status=1)
    saved = torch.load(run_dir / "checkpoint_last.pth", weights_only=True)
    assert saved["progress"]["steps"] > first["updates"]
    assert saved["optimizer_state_dict"]["param_groups"][0]["lr"] == 1e-4
    assert len(rbcore.load(run_dir / "replay.snapshot")) >= rows + 150


@pytest.mark.long
async def test_two_ranks_learn_together(tmp_path):
    launch = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    train = ("--no-python", AIONET, "train", "sac", *AIM, *sets(actors=1))
    run = await torchrun(
        *launch, "--local-addr=127.0.0.1", *train, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert run.returncode == 0, run.stderr
    assert (result_line(run.stdout)["ranks"], result_line(run.stdout)["goal_reached"]) == (2, True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"env": "CartPole-v1"}, "aionet train cartpole"),
        ({"env": f"{ENVS}:Unbounded-v0"}, "finite bounds"),
        ({"env": f"{ENVS}:Whole-v0"}, "floats"),
        ({"capacity": 10}, "warmup_steps"),
    ],
)
def test_what_cannot_be_learnt_is_refused(tmp_path, command, changes, words):
    assert words in command("train", "sac", "--run-dir", tmp_path / "r", *sets(**changes), status=2)
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize("trains_policy", [True, False])
def test_the_one_loss_has_the_gradients_of_the_three_in_the_paper(trains_policy):
    torch.manual_seed(0)
    model = sac.make_model(3, Box(0, 4, (2,)), (8,))
    with torch.no_grad():
        for weight in (*model.target, model.log_temperature):
            weight += 0.3 * torch.randn_like(weight)
    plain = copy.deepcopy(model)
    obs, next_obs, action = torch.randn(16, 3), torch.randn(16, 3), 4 * torch.rand(16, 2)
    reward, discount = torch.randn(16), torch.rand(16)

    def draw(obs):
        first, last = plain.policy.layers
        mean, log_deviation = last(first(obs).relu()).chunk(2, dim=1)
        policy = TransformedDistribution(Normal(mean, log_deviation.exp()), TanhTransform(1))
        return (action := policy.rsample()), policy.log_prob(action).sum(1)

    def both(critics, obs, action):
        rows = torch.cat([obs, action], 1)
        pairs = zip(*critics, strict=True)
        return [((rows @ w + b).relu() @ v + c)[:, 0] for w, b, v, c in pairs]

    torch.manual_seed(1)
    alpha = plain.log_temperature.exp()
    next_action, next_log_p = draw(next_obs)
    future = torch.minimum(*both(plain.target, next_obs, next_action)) - alpha * next_log_p
    errors = torch.stack(both(plain.critics, obs, action / 2 - 1)) - reward - discount * future
    errors.square().mean().backward(inputs=list(plain.critics))
    (-plain.log_temperature * (next_log_p.detach() - 2).mean()).backward()
    if trains_policy:
        drawn, log_p = draw(obs)
        loss = alpha.detach() * log_p - torch.minimum(*both(plain.critics, obs, drawn))
        loss.mean().backward(inputs=list(plain.policy.parameters()))

    torch.manual_seed(1)
    batch = {"obs": obs, "next_obs": next_obs, "action": action}
    batch |= {"reward": reward, "discount": discount}
    sac.make_losses(model, sac.Settings())(batch, trains_policy)["loss"].backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_actors_explore_within_the_bounds_and_load_no_torch(tmp_path):
    weights = sac.make_model(1, ODD, (8,)).state_dict()
    obs = np.full((500, 1), 1e4)
    obs[:250] = 0
    actions = sac.policy(weights, np.random.default_rng(0))(obs)
    assert all(action in ODD for action in actions)
    assert actions[:250, 0, 0].std() > 1
    assert not np.ptp(sac.policy(weights)(obs[:250]), axis=0).round(4).any()

    endless = sets(goal=1, max_env_steps=10**9, actors=1)
    with started("train", "sac", "--run-dir", "run", *AIM, *endless, cwd=tmp_path) as process:
        wait_until(lambda: epochs_in(tmp_path / "run"))
        [actor] = process.children()
        assert not any("libtorch" in region.path for region in actor.memory_maps())
