import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rbcore
from rbcore.service import BlockingReplayClient, ReplayClient, Table
from tests.rbcore.service.test_blocking import Host

BOX = gym.spaces.Box(0, 10**6, (1,), np.int64)
SPACES = {
    "box": (BOX, lambda n: np.array([n]), lambda obs: obs[..., 0]),
    "dict": (
        gym.spaces.Dict(a=BOX, b=gym.spaces.Tuple([gym.spaces.Discrete(10**6), BOX])),
        lambda n: {"a": np.array([n]), "b": (n, np.array([2 * n]))},
        lambda obs: obs["a"][..., 0] + obs["b"]["1"][..., 0] - 2 * obs["b"]["0"],
    ),
}


class Counting(gym.Env):
    """Counts up from a start that is `gap` higher each episode, and logs its own steps."""

    action_space = gym.spaces.Discrete(5)

    def __init__(self, start, length, space="box", gap=100):
        self.observation_space = SPACES[space][0]
        self.start, self.length, self.space, self.gap = start - gap, length, space, gap
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        self.now = self.start = self.start + self.gap
        self.episodes.append([])
        return SPACES[self.space][1](self.now), {}

    def step(self, action):
        self.now += 1
        ended = self.now - self.start == self.length
        terminated = ended and len(self.episodes) % 2 == 0
        self.episodes[-1].append((self.now - 1, int(action), terminated))
        obs = SPACES[self.space][1](self.now)
        return obs, float(self.now), terminated, ended and not terminated, {}


def make(*envs, cls=SyncVectorEnv, **options):
    return contextlib.closing(cls([functools.partial(Counting, *env) for env in envs], **options))


def expected_rows(episode):
    """Stacks of 2 and returns of 2 steps, with a gamma of 0.5."""
    for index, (obs, action, _) in enumerate(episode):
        summed = episode[index : index + 2]
        reward = sum((step[0] + 1) * 0.5**k for k, step in enumerate(summed))
        last, _, terminated = summed[-1]
        discount = 0 if terminated else 0.5 ** len(summed)
        yield [obs - bool(index), obs], action, reward, [last, last + 1], discount, -action


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    ("cls", "space", "options"),
    [
        (SyncVectorEnv, "box", {"copy": False}),
        (SyncVectorEnv, "dict", {"copy": False}),
        (SyncVectorEnv, "dict", {}),
        (AsyncVectorEnv, "dict", {"copy": False, "context": "spawn"}),
    ],
)
def test_the_rows_are_the_steps_that_each_environment_took(mode, cls, space, options):
    buffer = rbcore.TransitionBuffer(1000, n_step=2, gamma=0.5, frame_stack=2)
    random = np.random.default_rng(0)
    starts = [(0, 1, space), (10_000, 3, space), (20_000, 5, space)]
    with make(*starts, cls=cls, autoreset_mode=mode, **options) as envs:
        recorder = rbcore.VectorRecorder(buffer, envs)
        recorder.reset(seed=0)
        for tick in range(60):
            actions = random.integers(5, size=3)
            _, _, terminated, truncated, _ = recorder.step(actions, extras={"own": -actions})
            mask = (terminated | truncated) & (mode == AutoresetMode.DISABLED)
            mask |= random.random(3) < 0.1
            if tick == 30:
                recorder.reset()
            elif mask.any():
                recorder.reset(options={"reset_mask": mask})
        logs = envs.get_attr("episodes")
    batch, number = buffer.get(range(len(buffer))), SPACES[space][2]
    columns = [number(batch["obs"]), batch["action"], batch["reward"], number(batch["next_obs"])]
    columns += [batch["discount"], batch["own"]]
    expected = [row for log in logs for episode in log for row in expected_rows(episode)]
    assert len(expected) > 100
    assert sorted(zip(*(column.tolist() for column in columns), strict=True)) == sorted(expected)


def test_the_reset_step_gives_no_row_and_the_other_environment_keeps_its_own():
    buffer = rbcore.TransitionBuffer(10)
    with make((0, 2), (50, 9)) as envs:
        recorder = rbcore.VectorRecorder(buffer, envs)
        recorder.reset()
        seen = [recorder.step([0, 0])[0][0, 0] for _ in range(3)]
    batch = buffer.get(range(len(buffer)))
    assert seen == [1, 2, 100]
    assert batch["obs"][:, 0].tolist() == [0, 50, 1, 51, 52]
    assert batch["next_obs"][:, 0].tolist() == [1, 51, 2, 52, 53]


def test_a_reset_to_the_same_observation_still_ends_the_episode():
    buffer = rbcore.TransitionBuffer(10, n_step=2, gamma=1)
    with make((0, 9, "box", 1)) as envs:
        recorder = rbcore.VectorRecorder(buffer, envs)
        for _ in range(2):
            recorder.reset()
            recorder.step([0])
    assert buffer.get([0, 1])["reward"].tolist() == [1, 2]


def test_recorders_that_share_a_buffer_keep_their_episodes():
    buffer = rbcore.TransitionBuffer(10, n_step=2, gamma=1)
    with make((0, 9)) as first, make((50, 9)) as second:
        recorders = [rbcore.VectorRecorder(buffer, envs) for envs in (first, second)]
        for recorder in recorders:
            recorder.reset()
        for recorder in recorders * 2:
            recorder.step([0])
    assert buffer.get([0, 1])["reward"].tolist() == [3, 103]


def test_a_natively_vectorised_environment_is_recorded_through_wrappers():
    buffer = rbcore.TransitionBuffer(1000)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 4))
    recorder = rbcore.VectorRecorder(buffer, envs)
    recorder.reset(seed=0)
    ends = sum(recorder.step(np.ones(4, int))[2].sum() for _ in range(50))
    batch = buffer.get(range(len(buffer)))
    assert (batch["reward"] == 1).all()
    assert (batch["next_obs"][:, 1] > batch["obs"][:, 1]).all()  # each step pushed it right
    assert (batch["discount"] == 0).sum() == ends > 0


@pytest.mark.parametrize("chance", [0, 0.1])
def test_an_environment_that_ignores_the_reset_mask_gives_no_impossible_row(chance):
    buffer = rbcore.TransitionBuffer(2000)
    recorder = rbcore.VectorRecorder(buffer, gym.make_vec("CartPole-v1", 4))
    recorder.reset(seed=0)
    random, resets = np.random.default_rng(0), 0
    for _ in range(500):
        _, _, terminated, truncated, _ = recorder.step(random.integers(2, size=4))
        mask = random.random(4) < chance if chance else terminated | truncated
        if mask.any():
            recorder.reset(options={"reset_mask": mask})
            resets += 1
    assert resets > 20
    assert len(buffer) > 1900 if chance else len(buffer) == 2000
    batch = buffer.get(range(len(buffer)))
    moved = batch["obs"][:, ::2] + 0.02 * batch["obs"][:, 1::2]  # one step of Euler's method
    np.testing.assert_allclose(batch["next_obs"][:, ::2], moved, atol=1e-6)


def test_misuse_is_refused_before_anything_is_stepped():
    buffer = rbcore.TransitionBuffer(10)
    with make((0, 1), (50, 9), autoreset_mode=AutoresetMode.DISABLED) as envs:
        recorder = rbcore.VectorRecorder(buffer, envs)
        with pytest.raises(RuntimeError, match="reset"):
            recorder.step([0, 0])
        recorder.reset()
        for extras in {"reward": [1, 2]}, {"own": [1, 2, 3]}, {"own": 1}:
            with pytest.raises(rbcore.SchemaError):
                recorder.step([0, 0], extras=extras)
        assert recorder.step([0, 0])[0].tolist() == [[1], [51]]
        with pytest.raises(RuntimeError, match=r"environments \[0\] have ended"):
            recorder.step([0, 0])
    assert len(buffer) == 2


def test_what_cannot_be_recorded_is_refused():
    with make((0, 1)) as envs, pytest.raises(TypeError, match="TransitionBuffer"):
        rbcore.VectorRecorder(rbcore.ReplayBuffer(1), envs)
    with pytest.raises(TypeError, match="vector environment"):
        rbcore.VectorRecorder(rbcore.TransitionBuffer(1), Counting(0, 1))
    unlabelled = gym.vector.VectorEnv()
    unlabelled.num_envs = 1
    with pytest.raises(ValueError, match="autoreset mode is None"):
        rbcore.VectorRecorder(rbcore.TransitionBuffer(1), unlabelled)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_client_writes_the_rows_that_a_buffer_gets(mode):
    local, served = (rbcore.TransitionBuffer(999, n_step=2, frame_stack=2) for _ in range(2))
    with Host(Table(served)) as host, BlockingReplayClient(host.address) as client:
        for destination, options in (local, {}), (client, {"table": "t"}):
            with make((0, 3, "dict"), (10_000, 5, "dict"), autoreset_mode=mode) as envs:
                recorder = rbcore.VectorRecorder(destination, envs, **options)
                recorder.reset()
                for tick in range(40):
                    recorder.step([tick % 5, 1], extras={"tick": [tick, tick]})
                    if tick == 21:
                        recorder.reset()
        client.flush()
        assert client.size("t") == len(local) > 60
        rows = client.get("t", client.ids("t"))
    np.testing.assert_equal(dict(rows), dict(local.get(local.ids())))


def test_rows_that_a_table_would_refuse_step_nothing():
    with (
        Host(Table(rbcore.TransitionBuffer(9))) as host,
        BlockingReplayClient(host.address) as client,
        make((0, 9)) as envs,
    ):
        recorder = rbcore.VectorRecorder(client, envs, table="t")
        recorder.reset()
        recorder.step([0])
        with pytest.raises(rbcore.SchemaError, match="late"):
            recorder.step([0], extras={"late": [1]})
        assert recorder.step([0])[0].tolist() == [[2]]


def test_a_wrong_client_or_table_is_refused_at_once():
    with (
        Host(Table(rbcore.ReplayBuffer(9))) as host,
        BlockingReplayClient(host.address) as client,
        make((0, 9)) as envs,
    ):
        with pytest.raises(TypeError, match="'t' holds plain rows"):
            rbcore.VectorRecorder(client, envs, table="t")
        with pytest.raises(KeyError, match="replay"):
            rbcore.VectorRecorder(client, envs)
        with pytest.raises(TypeError, match="BlockingReplayClient, not ReplayClient"):
            rbcore.VectorRecorder(ReplayClient(host.address), envs)
        with pytest.raises(TypeError, match="is for a client"):
            rbcore.VectorRecorder(rbcore.TransitionBuffer(9), envs, table="t")
