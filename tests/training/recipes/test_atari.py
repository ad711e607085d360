import dataclasses
import itertools
import math

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

import rbcore
import training
from rbcore._internal import restore_table, save_table
from rbcore.service import ReplayClient, ReplayServer, Table
from tests.training.cli.command import aionet, result_line, sets, started
from tests.training.line import read_curve
from tests.waiting import PATIENCE
from training._distribution import missing
from training._errors import InputError
from training._recipes import atari
from training.sources._replay import ReplayBatch

gymnasium.register_envs(ale_py)

# Its rewards are multiples of five, and it moves from the first frame.
GAME = "ALE/SpaceInvaders-v5"
SMALL = atari.Settings(env=GAME, capacity=2000)


def played(choose, count, seed, **changes):
    with atari.environment(dataclasses.replace(SMALL, **changes)) as env:
        rows = atari.as_stored(env.steps(choose, np.random.default_rng(seed)))
        return list(itertools.islice(rows, count))


def gymnasium_game(limit):
    env = AtariPreprocessing(gymnasium.make(GAME, frameskip=1))
    return FrameStackObservation(TimeLimit(env, limit), 4)


def gymnasium_steps(actions, limit, seed):
    """What Gymnasium's own wrappers give for these actions."""
    steps = []
    with gymnasium_game(limit) as env:
        stack, _ = env.reset(seed=seed)
        for action in actions:
            after, reward, terminated, truncated, _ = env.step(action)
            steps.append((stack, reward, after, terminated, truncated))
            stack = env.reset()[0] if terminated or truncated else after
    return steps


@pytest.mark.parametrize(("limit", "count", "dies"), [(90, 300, False), (5000, 900, True)])
async def test_stacks_sampled_after_the_wire_equal_gymnasiums_own(limit, count, dies):
    actions = np.random.default_rng(0).choice(6, count).tolist()
    steps = gymnasium_steps(actions, limit, int(np.random.default_rng(1).integers(2**31)))
    assert any(step[3 if dies else 4] for step in steps)
    assert max(step[1] for step in steps) > 1

    script = iter(zip(actions, steps, strict=True))

    def choose(stack):
        action, step = next(script)
        assert np.array_equal(stack, step[0])
        return action

    table = Table(atari.make_buffer(SMALL, 0))
    async with (
        ReplayServer("tcp://127.0.0.1:0", {"replay": table}) as server,
        ReplayClient(server.address) as client,
    ):
        for row in played(choose, count, 1, max_episode_steps=limit):
            assert row["obs"].shape == row["next_obs"].shape == (84, 84)
            await client.add("replay", row)
        await client.flush()
        batch = await table.sample(count, replace=False)

    for position, index in enumerate(batch.ids - batch.ids.min()):
        span = steps[index : index + SMALL.n_step]
        span = span[: next((k + 1 for k, step in enumerate(span) if any(step[3:])), None)]
        reward = sum(SMALL.gamma**k * np.sign(step[1]) for k, step in enumerate(span))
        discount = 0 if span[-1][3] else SMALL.gamma ** len(span)
        assert np.array_equal(batch["obs"][position], span[0][0])
        assert np.array_equal(batch["next_obs"][position], span[-1][2])
        assert batch["action"][position] == actions[index]
        assert batch["reward"][position] == pytest.approx(reward)
        assert batch["discount"][position] == pytest.approx(discount)


def test_evaluation_counts_the_games_own_score():
    with atari.environment(dataclasses.replace(SMALL, max_episode_steps=200)) as env:
        scores = env.play(lambda stacks: [1], 1, np.random.default_rng(2))
    steps = gymnasium_steps([1] * 200, 200, int(np.random.default_rng(2).integers(2**31)))
    assert scores == [sum(step[1] for step in steps)]
    assert scores[0] >= 5


def test_the_loss_is_weighted_double_dqn_and_the_priorities_are_its_errors():
    model = atari.make_model(2)
    with torch.no_grad():
        for network, advantages in ((model.online, [1.0, -1.0]), (model.target, [-3.0, 3.0])):
            for parameter in network.parameters():
                parameter.zero_()
            network.advantages.bias.copy_(torch.tensor(advantages))
    stacks = torch.zeros(2, 4, 84, 84, dtype=torch.uint8)
    batch = ReplayBatch(obs=stacks, next_obs=stacks, action=torch.tensor([0, 1]))
    batch.update(reward=torch.tensor([1.0, -1.0]), discount=torch.tensor([0.5, 0.0]))
    batch.weights = torch.tensor([0.5, 1.0])
    outputs = atari.step(model, batch)
    # The online network picks action 0, which the target values at -3: 1 - (1 - 1.5) = 1.5.
    assert outputs["priorities"].tolist() == pytest.approx([1.5 + 1e-6, 1e-6])
    assert outputs["loss"].item() == pytest.approx(0.5 * (1.5 - 0.5) / 2)


async def test_a_buffer_that_was_saved_without_compression_is_restored(tmp_path):
    old = rbcore.TransitionBuffer(
        SMALL.capacity,
        n_step=SMALL.n_step,
        gamma=SMALL.gamma,
        frame_stack=4,
        sampler=rbcore.Prioritized(alpha=SMALL.alpha),
        schema={"obs": ("uint8", (84, 84)), "action": ("int64", ())},
    )
    ids = [old.add(row) for row in played(lambda stack: 1, 40, 0)]
    await save_table(Table(old), tmp_path / "replay.snapshot")

    table = Table(atari.make_buffer(SMALL, 0))
    await restore_table(table, tmp_path / "replay.snapshot")
    np.testing.assert_equal(dict(table.buffer.get(table.buffer.ids())), dict(old.get(ids)))

    # A snapshot's header names the fields that its buffer compressed.
    assert b"compress" not in (tmp_path / "replay.snapshot").read_bytes()
    await save_table(table, tmp_path / "replay.snapshot")
    assert b"compress" in (tmp_path / "replay.snapshot").read_bytes()


def test_beta_rises_to_one_over_the_budget():
    settings = dataclasses.replace(SMALL, max_env_steps=4000)
    assert [atari.beta_at(settings, n) for n in (0, 500, 1000, 2000)] == pytest.approx(
        [0.4, 0.7, 1, 1]
    )


def test_a_game_with_no_idle_action_can_be_played():
    assert played(lambda stack: 0, 1, 0, env="ALE/Backgammon-v5")[0]["obs"].shape == (84, 84)


@pytest.mark.parametrize(
    ("env", "cause"),
    [("CartPole-v1", "not an Atari game.*aionet train cartpole"), ("ALE/Pnog-v5", "Pong")],
)
def test_an_environment_that_is_no_game_is_refused(env, cause):
    with pytest.raises(InputError, match=cause):
        atari.environment(atari.Settings(env=env))


@pytest.mark.parametrize("module", ["ale_py", "cv2"])
@pytest.mark.long
def test_a_missing_extra_gives_the_install_command_in_one_line(tmp_path, module):
    (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module {module}')")
    result = aionet("train", "atari", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert module in line
    assert line.endswith(missing("atari", "the atari recipe"))
    assert not (tmp_path / "runs").exists()


@pytest.mark.long
def test_a_short_run_writes_priorities_back_leaves_a_policy_and_resumes_with_a_guest(tmp_path):
    run = tmp_path / "run"
    budget = sets(max_env_steps=600, warmup_steps=100, steps_per_update=16, capacity=2000)
    pace = sets(batch_size=8, updates_per_epoch=20, publish_every=5, target_every=10)
    game = sets(env=GAME, actors=1, max_episode_steps=50, eval_episodes=1, epsilon_steps=100)
    pace += sets(snapshot_interval=0)  # The buffer is still saved at the end.
    trained = aionet("train", "atari", "--run-dir", run, *budget, *pace, *game, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert "leaked" not in trained.stderr
    result = result_line(trained.stdout)
    assert result["env_steps"] >= 600
    assert result["updates"] >= 20
    assert all(0 < float(row["replay_Loss"]) < math.inf for row in read_curve(run))

    # Until one is written back, all priorities are equal, and so every weight is 1.
    buffer = rbcore.load(run / "replay.snapshot")
    assert len(set(buffer.sample(len(buffer), beta=1, replace=False).weights)) > 10

    model, policy = atari.make_model(6), training.load_policy(run)
    saved = torch.load(run / "checkpoint_best.pth", weights_only=True)
    model.load_state_dict(saved["model_state_dict"])
    stack = gymnasium_steps([0], 50, 0)[0][0]
    assert policy(stack) == model.online(torch.from_numpy(stack)[None]).argmax()
    for wrong in (stack[0], stack / 255):
        with pytest.raises(ValueError, match=r"uint8 of shape \(4, 84, 84\)"):
            policy(wrong)

    scored = aionet("eval", run, "--episodes", 2, "--seed", 0, cwd=tmp_path)
    assert scored.returncode == 0, scored.stderr
    figures = result_line(scored.stdout)
    assert (figures["env"], figures["episodes"]) == (GAME, 2)
    assert 0 <= figures["min_return"] <= figures["eval_return"] <= figures["max_return"]

    address = "unix://socket"
    changes = sets(max_env_steps=result["env_steps"] + 400, actors=0, address=address)
    with started("act", address, "--timeout", PATIENCE, cwd=tmp_path) as guest:
        resumed = aionet("train", "atari", "--run-dir", run, "--resume", *changes, cwd=tmp_path)
        assert resumed.returncode == 0, resumed.stderr
        played, said = guest.communicate(timeout=PATIENCE)
    assert guest.returncode == 0, said
    assert "leaked" not in said
    assert f"Restored the replay buffer, with {len(buffer):,} steps" in resumed.stderr
    later = result_line(resumed.stdout)
    assert result_line(played)["env_steps"] >= later["rows_inserted"] >= 400
    assert later["updates"] > result["updates"]
