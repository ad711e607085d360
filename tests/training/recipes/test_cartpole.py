import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import rbcore
from rbcore.service import Table
from training._recipes import cartpole, load_recipe
from training._recipes.recipe import RecipeRun
from training._recipes.snapshots import BufferSaver
from training.recipes import Run, Scoreboard


def model_of(hidden):
    torch.manual_seed(0)
    return cartpole.make_model(3, Discrete(4, start=-1), hidden)


def run_in(folder):
    return RecipeRun("cartpole", cartpole.Settings(), folder, resume=False, progress=None)


@pytest.mark.parametrize("hidden", [(), (8,), (32, 16, 32)])
def test_the_policy_picks_the_best_action_of_torchs_own_layers(hidden):
    model = model_of(hidden)
    for layer in model.online.layers:
        torch.nn.init.kaiming_normal_(layer.weight)
    cartpole.observe(model.online, torch.randn(50, 3) * 3 + 5)
    observations = torch.randn(200, 3) * 30  # some far enough out to be clipped
    features = ((observations - model.online.obs_mean) / model.online.obs_deviation).clamp(-10, 10)
    for layer in model.online.layers[:-1]:
        features = layer(features).relu()
    expected = (model.online.layers[-1](features)[:, 1:].argmax(dim=1) - 1).tolist()
    policy = cartpole.policy(model.state_dict())
    assert len(set(expected)) > 1
    assert policy(observations.numpy()) == expected
    assert [policy(obs) for obs in observations.tolist()] == expected


def test_the_policy_refuses_an_observation_of_another_shape():
    with pytest.raises(ValueError, match=r"\(1,\).*\(3,\)"):
        cartpole.policy(model_of(()).state_dict())([1.0])


def test_observations_are_scaled_by_all_those_seen_and_a_constant_is_left_alone():
    network = model_of(()).online
    observations = torch.randn(300, 3).cumsum(dim=0) * torch.tensor([1e4, 1e-4, 0]) + 0.1
    for part in observations.split([1, 100, 7, 192]):
        cartpole.observe(network, part)
    deviation = observations.std(dim=0, correction=0)
    np.testing.assert_allclose(network.obs_mean, observations.mean(dim=0), rtol=1e-4)
    np.testing.assert_allclose(network.obs_deviation, [*deviation[:2], 1], rtol=1e-4)


@pytest.mark.parametrize(
    ("estimate", "discount", "target"),
    [(-1.5, 0.5, -1.75), (-100, 0.5, -2), (100, 0.5, -1), (-100, 1, -101)],
)
def test_a_target_stays_within_what_the_rewards_could_add_up_to(estimate, discount, target):
    model = model_of(()).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.target.layers[0].bias[0] = estimate
    row = {"obs": [0.0] * 3, "action": 0, "reward": -1, "next_obs": [0.0] * 3, "discount": discount}
    batch = {key: torch.tensor([value]) for key, value in row.items()}
    assert cartpole.make_losses(model, 1)(batch)["loss"] == target**2


def test_the_goal_and_the_time_limit_are_the_environments_own_unless_set():
    def goal_and_return(**changes):
        with cartpole.environment(cartpole.Settings(env="MountainCar-v0", **changes)) as env:
            return env.goal, env.evaluate(lambda obs: [0], 1, 0)["eval_return"]

    assert goal_and_return() == (-110, -200)
    assert goal_and_return(goal=0.0, max_episode_steps=9) == (0, -9)


@pytest.mark.parametrize(
    ("goal", "best", "episodes"), [(-9, 0, 50), (-8, -9, 4), (-8, -math.inf, 20)]
)
def test_an_evaluation_is_cut_short_unless_it_may_reach_the_goal(tmp_path, goal, best, episodes):
    settings = cartpole.Settings(env="MountainCar-v0", max_episode_steps=9, goal=goal)
    run = Run(run_in(tmp_path), load_recipe("cartpole"))
    with cartpole.environment(settings) as env:
        board = Scoreboard(run, None, env, cartpole.policy, budget=1, episodes=50)
        options = board.runner_options(None)
        options["state"]["score"].best_return = best
        model = cartpole.make_model(2, env.action_space, ())
        assert options["scores"]["replay", "EvalReturn"](model) == -9
        assert options["scores"]["replay", "EvalEpisodes"](model) == episodes


@pytest.mark.parametrize("is_ours", [True, False])
async def test_a_fresh_start_drops_the_buffer_of_an_earlier_attempt_only(tmp_path, is_ours):
    (tmp_path / "replay.snapshot").touch()
    if is_ours:
        (tmp_path / "checkpoint_last.pth").touch()
    await BufferSaver(run_in(tmp_path), Table(rbcore.TransitionBuffer(8))).restore()
    assert (tmp_path / "replay.snapshot").exists() != is_ours
