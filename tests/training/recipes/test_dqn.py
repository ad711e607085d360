import math

import numpy as np
import pytest
import torch

import rbcore
from rbcore.service import Table
from training._recipes.dqn.environment import Task, inspect_task
from training._recipes.dqn.greedy import Evaluator, GreedyPolicy
from training._recipes.dqn.model import DQN, QNetwork, weights_of
from training._recipes.dqn.settings import DQNSettings
from training._recipes.dqn.snapshots import BufferSaver
from training._recipes.recipe import RecipeRun

TASK = Task("", observation_size=3, actions=4, first_action=-1, max_episode_steps=1, goal=None)


@pytest.mark.parametrize("hidden", [(), (8,), (32, 16, 32)])
def test_the_numpy_policy_picks_the_torch_networks_best_action(hidden):
    torch.manual_seed(0)
    network = QNetwork(TASK, hidden)
    for layer in network.layers:
        torch.nn.init.kaiming_normal_(layer.weight)
    network.observe(torch.randn(50, 3) * 3 + 5)
    observations = torch.randn(200, 3) * 30  # some far enough out to be clipped
    expected = (network(observations).argmax(dim=1) - 1).tolist()
    policy = GreedyPolicy(weights_of(network))
    assert len(set(expected)) > 1
    assert policy.actions(observations.numpy()).tolist() == expected
    assert [policy(obs) for obs in observations.tolist()] == expected


def test_the_policy_refuses_an_observation_of_another_shape():
    with pytest.raises(ValueError, match=r"\(1,\).*\(3,\)"):
        GreedyPolicy(weights_of(QNetwork(TASK, ())))([1.0])


def test_observations_are_scaled_by_all_those_seen_and_a_constant_is_left_alone():
    torch.manual_seed(0)
    network = QNetwork(TASK, ())
    observations = torch.randn(300, 3).cumsum(dim=0) * torch.tensor([1e4, 1e-4, 0]) + 0.1
    for part in observations.split([1, 100, 7, 192]):
        network.observe(part)
    deviation = observations.std(dim=0, correction=0)
    np.testing.assert_allclose(network.obs_mean, observations.mean(dim=0), rtol=1e-4)
    np.testing.assert_allclose(network.obs_deviation, [*deviation[:2], 1], rtol=1e-4)


@pytest.mark.parametrize(
    ("estimate", "discount", "target"),
    [(-1.5, 0.5, -1.75), (-100, 0.5, -2), (100, 0.5, -1), (-100, 1, -101)],
)
def test_a_target_stays_within_what_the_rewards_could_add_up_to(estimate, discount, target):
    model = DQN(TASK, DQNSettings(hidden=(), reward_scale=1)).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.target.layers[0].bias[0] = estimate
    row = {"obs": [0.0] * 3, "action": 0, "reward": -1, "next_obs": [0.0] * 3, "discount": discount}
    loss = model.losses({key: torch.tensor([value]) for key, value in row.items()})["loss"]
    assert loss == target**2


def test_the_goal_and_the_time_limit_are_the_environments_own_unless_set():
    own = inspect_task(DQNSettings(env="MountainCar-v0"))
    chosen = inspect_task(DQNSettings(env="MountainCar-v0", goal=0.0, max_episode_steps=9))
    assert (own.goal, own.max_episode_steps) == (-110, 200)
    assert (chosen.goal, chosen.max_episode_steps) == (0, 9)


@pytest.mark.parametrize(
    ("goal", "best", "episodes"), [(-9, 0, 50), (-8, -9, 4), (-8, -math.inf, 20)]
)
def test_an_evaluation_is_cut_short_unless_it_may_reach_the_goal(goal, best, episodes):
    task = inspect_task(DQNSettings(env="MountainCar-v0", max_episode_steps=9))
    policy = GreedyPolicy(weights_of(QNetwork(task, ())))
    with Evaluator(task, np.random.default_rng(0)) as evaluator:
        assert evaluator.screen(policy, 50, goal=goal, best=best) == [-9] * episodes


@pytest.mark.parametrize("is_ours", [True, False])
async def test_a_fresh_start_drops_the_buffer_of_an_earlier_attempt_only(tmp_path, is_ours):
    (tmp_path / "replay.snapshot").touch()
    if is_ours:
        (tmp_path / "checkpoint_last.pth").touch()
    run = RecipeRun("cartpole", DQNSettings(), tmp_path, resume=False, progress=None)
    await BufferSaver(run, Table(rbcore.TransitionBuffer(8))).restore()
    assert (tmp_path / "replay.snapshot").exists() != is_ours
