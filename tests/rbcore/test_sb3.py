"""rbcore.sb3.ReplayBuffer, against Stable-Baselines3's own buffers and inside its algorithms."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rbcore
from rbcore.sb3 import ReplayBuffer

FIXTURE = Path(__file__).parents[1] / "fixtures/sb3-v1.pkl"
VECTOR = spaces.Box(-9, 9, (3,), np.float32)
STACK = spaces.Box(0, 255, (4, 5, 6), np.uint8)
OBSERVATIONS = [
    VECTOR,
    spaces.Box(-9, 9, (2, 2), np.float64),
    spaces.Discrete(3),
    spaces.MultiDiscrete([2, 5]),
    spaces.MultiBinary(3),
    spaces.Box(0, 255, (3, 4, 4), np.uint8),
    spaces.Dict(image=STACK, place=spaces.Discrete(4), speed=VECTOR),
]
ACTIONS = [spaces.Discrete(4), spaces.Box(-1, 1, (2,), np.float64), spaces.MultiDiscrete([2, 3])]


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def draw(space, rng, count):
    if isinstance(space, spaces.Dict):
        return {key: draw(part, rng, count) for key, part in space.items()}
    return rng.uniform(0, 2, (count, *space.shape)).astype(space.dtype)


def where(mask, new, old):
    if isinstance(new, dict):
        return {key: where(mask, new[key], old[key]) for key in new}
    return np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def outcome(rng, count):
    done = rng.random(count) < 0.2
    infos = [{"TimeLimit.truncated": bool(each and rng.random() < 0.5)} for each in done]
    return rng.normal(size=count), done, infos


def plain_steps(rng, space, action_space, count):
    obs = draw(space, rng, count)
    while True:
        next_obs, (reward, done, infos) = draw(space, rng, count), outcome(rng, count)
        yield obs, next_obs, draw(action_space, rng, count), reward, done, infos
        obs = where(done, draw(space, rng, count), next_obs)


def stacked_steps(rng, count, *, width=1, zeros=True, odd=0.0, breaks=0.0):
    """Stacks of four. A share of them is `odd`, and `breaks` start afresh without a `done`."""

    def frames(depth=1):  # few enough kinds that they often repeat
        picture = np.arange(width * 30, dtype=np.uint8).reshape(width, 5, 6)
        return np.concatenate(
            [picture * rng.integers(0, 3, (count, 1, 1, 1), np.uint8) for _ in range(depth)], 1
        )

    def start(frame):
        return np.concatenate([frame * (not zeros)] * 3 + [frame], 1)

    obs, share = start(rng.integers(0, 256, (count, width, 5, 6), np.uint8)), 0
    while True:
        next_obs = np.concatenate([obs[:, width:], frames()], 1)
        next_obs = where(rng.random(count) < share, frames(4), next_obs)
        reward, done, infos = outcome(rng, count)
        yield obs, next_obs, rng.integers(4, size=count), reward, done, infos
        share = odd
        fresh = where(rng.random(count) < odd, frames(4), start(frames()))
        obs = where(done | (rng.random(count) < breaks), fresh, next_obs)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same(list(ours.values()), [theirs[key] for key in ours])
    elif theirs is not None:
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)


def assert_same_batches(ours, theirs, env=None, size=64):
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    np.random.seed(ours.pos)
    batch = ours.sample(size, env)
    np.random.seed(ours.pos)
    assert_same(batch, theirs.sample(size, env))


def pair(rng, space, action_space, count, folder, n_steps):
    given = (int(rng.integers(1, 30)), space, action_space, "cpu", count)
    options = {"handle_timeout_termination": bool(rng.random() < 0.7)}
    kind = buffers.DictReplayBuffer if isinstance(space, spaces.Dict) else buffers.ReplayBuffer
    if n_steps > 1:
        kind, options = buffers.NStepReplayBuffer, {**options, "n_steps": n_steps, "gamma": 0.9}
    own = {"compress": ["obs"] * rng.integers(2), "storage_dir": [None, folder][rng.integers(2)]}
    return ReplayBuffer(*given, **options, **own), kind(*given, **options)


def compare(rng, ours, theirs, steps):
    for _ in range(50):
        step = next(steps)
        ours.add(*step)
        theirs.add(*copy.deepcopy(step))
        assert_same_batches(ours, theirs)
        if rng.random() < 0.05:
            ours = pickle.loads(pickle.dumps(ours))
        if rng.random() < 0.02:
            ours.reset()
            theirs.reset()
    return ours


@pytest.mark.parametrize("seed", range(21))
def test_the_same_steps_give_the_same_batches_as_sb3s_buffer(seed, tmp_path):
    rng = np.random.default_rng(seed)
    space, action_space = OBSERVATIONS[seed % 7], ACTIONS[seed % 3]
    count = int(rng.integers(1, 4))
    n_steps = 1 if isinstance(space, spaces.Dict) else int(rng.choice([1, 2, 5]))
    ours, theirs = pair(rng, space, action_space, count, tmp_path, n_steps)
    compare(rng, ours, theirs, plain_steps(rng, space, action_space, count))


@pytest.mark.parametrize("seed", range(24))
def test_stacks_come_back_exactly_even_where_they_do_not_follow_on(seed, tmp_path):
    rng = np.random.default_rng(seed)
    count, width, n_steps = int(rng.integers(1, 4)), int(rng.choice([1, 3])), [1, 3, 6][seed % 3]
    space = spaces.Box(0, 255, (4 * width, 5, 6), np.uint8)
    ours, theirs = pair(rng, space, ACTIONS[0], count, tmp_path, n_steps)
    odd = rng.choice([0, 0.15])
    breaks = 0.1 if n_steps == 1 else 0  # SB3 sums rewards across those
    steps = stacked_steps(rng, count, width=width, zeros=seed % 2, odd=odd, breaks=breaks)
    compare(rng, ours, theirs, steps)


@pytest.mark.parametrize("zeros", [True, False])
@pytest.mark.parametrize("width", [1, 3])
def test_each_frame_of_a_true_stack_is_stored_once(width, zeros):
    space = spaces.Box(0, 255, (4 * width, 5, 6), np.uint8)
    buffer = ReplayBuffer(100, space, ACTIONS[0], n_envs=2)
    steps = stacked_steps(np.random.default_rng(0), 2, width=width, zeros=zeros, breaks=0.1)
    for _ in range(80):
        buffer.add(*next(steps))
    assert next(buffer._rows.scan())["obs"].shape[1:] == (width, 5, 6)
    assert buffer._stacks.odd_obs == buffer._stacks.odd_next_obs == {}


@pytest.mark.parametrize(("channels", "picture"), [(3, np.eye(5)), (4, np.zeros((5, 5)))])
def test_a_still_grey_or_blank_picture_is_not_taken_for_a_stack(channels, picture):
    buffer = ReplayBuffer(9, spaces.Box(0, 255, (channels, 5, 5), np.uint8), ACTIONS[0])
    obs = np.broadcast_to(picture, (1, channels, 5, 5))
    buffer.add(obs, obs, [0], [0], [False], [{}])
    assert buffer._rows.frame_stack == 1


def test_stacks_that_stop_following_on_warn_and_stay_bounded():
    buffer = ReplayBuffer(1100, STACK, ACTIONS[0], n_envs=50)
    steps = stacked_steps(np.random.default_rng(0), 50, odd=1)
    with pytest.warns(RuntimeWarning, match="kept whole") as caught:
        [buffer.add(*next(steps)) for _ in range(60)]
    assert len(caught) == 1
    assert len(buffer._stacks.odd_next_obs) <= 1100 >= len(buffer._stacks.odd_obs)


def test_returns_of_dict_observations_stop_at_a_reset_that_had_no_done():
    space = spaces.Dict(x=spaces.Discrete(9))
    buffer = ReplayBuffer(9, space, ACTIONS[0], "cpu", n_steps=3, gamma=0.5)
    for x in (0, 1, 5):
        buffer.add({"x": [x]}, {"x": [x + 1]}, [0], [1], [False], [{}])
    batch = buffer.sample(200)
    columns = batch.observations["x"], batch.next_observations["x"], *batch[3:]
    assert torch.cat(columns, 1).unique(dim=0).tolist() == [
        [0, 2, 0, 1.5, 0.25],
        [1, 2, 0, 1, 0.5],
        [5, 6, 0, 1, 0.5],
    ]


class Screen(gym.Env):
    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        rng = self.np_random
        frame = rng.integers(0, 256, (36, 36, 1), np.uint8)
        return frame, float(action), rng.random() < 0.1, rng.random() < 0.1, {}


def pendulum(count=1):
    return make_vec_env("Pendulum-v1", count, env_kwargs={"max_episode_steps": 7})


def in_a_dict(env):
    space = spaces.Dict(all=env.observation_space, side=spaces.Discrete(2))
    return gym.wrappers.TransformObservation(
        env, lambda x: {"all": x, "side": int(x[0] > 0)}, space
    )


def normalized_dicts():
    envs = make_vec_env(
        "Pendulum-v1", 2, wrapper_class=in_a_dict, env_kwargs={"max_episode_steps": 7}
    )
    return VecNormalize(envs, norm_obs_keys=["all"])


SETUPS = {
    "dqn": (DQN, "MlpPolicy", lambda: make_vec_env("CartPole-v1", 3), 1),
    "dqn-frames": (DQN, "CnnPolicy", lambda: VecFrameStack(make_vec_env(Screen, 2), 4), 3),
    "sac-dict": (SAC, "MultiInputPolicy", normalized_dicts, 1),
    "sac-clipped": (SAC, "MlpPolicy", lambda: VecNormalize(pendulum(2), clip_reward=0.5), 3),
    "td3": (TD3, "MlpPolicy", pendulum, 1),
}
SMALL = {"buffer_size": 40, "learning_starts": 20, "batch_size": 8, "train_freq": 4, "seed": 0}


def model_of(setup, **options):
    algorithm, policy, make, _ = SETUPS[setup]
    return algorithm(
        policy, make(), device="cpu", policy_kwargs={"net_arch": [8]}, **SMALL, **options
    )


@pytest.mark.parametrize("setup", SETUPS)
def test_an_algorithm_ends_on_the_same_weights_as_with_its_own_buffer(setup, tmp_path):
    n_steps = SETUPS[setup][3]
    theirs = model_of(setup, n_steps=n_steps).learn(96)
    options = {"n_steps": n_steps, "gamma": 0.99, "compress": ["obs"], "storage_dir": tmp_path}
    ours = model_of(setup, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options).learn(96)
    assert ours._n_updates > 0
    assert_same(ours.policy.state_dict(), theirs.policy.state_dict())
    assert ours.replay_buffer._rows.frame_stack == (4 if setup == "dqn-frames" else 1)


@pytest.mark.parametrize("setup", ["dqn-frames", "sac-dict", "td3"])
def test_a_saved_model_and_buffer_load_and_go_on(setup, tmp_path):
    algorithm, _, make, _ = SETUPS[setup]
    options = {"compress": ["obs"], "storage_dir": tmp_path}
    model = model_of(setup, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options).learn(
        32
    )
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = algorithm.load(tmp_path / "model", make(), device="cpu")
    assert (type(loaded.replay_buffer), loaded.replay_buffer.size()) == (ReplayBuffer, 0)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_same_batches(loaded.replay_buffer, model.replay_buffer)
    assert loaded.replay_buffer._rows._core.space.folder == os.fspath(tmp_path)
    assert loaded.learn(16, reset_num_timesteps=False).replay_buffer.full
    assert sorted(os.listdir(tmp_path)) == ["buffer.pkl", "model.zip"]


def filled(kind, **options):
    buffer = kind(20, STACK, ACTIONS[0], "cpu", 2, n_steps=3, gamma=0.99, **options)
    # RandomState's numbers never change, unlike a Generator's.
    state = np.random.RandomState(0)
    obs = np.zeros((2, 4, 5, 6), np.uint8)
    for step in range(14):
        next_obs = np.concatenate([obs[:, 1:], state.randint(256, size=(2, 1, 5, 6))], 1) + (
            step == 9
        )
        done = np.array([step % 5 == 4, False])
        buffer.add(obs, next_obs, np.array([step % 4, 1]), state.rand(2), done, [{}, {}])
        obs = where(done, next_obs * np.array([0, 0, 0, 1])[:, None, None], next_obs)
    return buffer


def test_a_buffer_of_the_first_format_loads_even_without_its_folder():
    assert_same_batches(pickle.loads(FIXTURE.read_bytes()), filled(buffers.NStepReplayBuffer))


def test_a_newer_or_damaged_saved_buffer_is_refused():
    state = filled(ReplayBuffer).__getstate__()
    for change in ({"_format": 2}, {"_rows": state["_rows"][:-40]}, {"_rows": b"not zstd"}):
        with pytest.raises(rbcore.SnapshotError):
            ReplayBuffer.__new__(ReplayBuffer).__setstate__(state | change)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"n_sampled_goal": 4}, ValueError, "HER"),
        ({"optimize_memory_usage": True}, ValueError, "remove optimize_memory_usage"),
        ({"compres": ["obs"]}, TypeError, "compres'.*compress"),
        ({"compress": ["observations"]}, ValueError, "observations"),
        ({"compress": True}, TypeError, "compress"),
        ({"n_steps": 0}, ValueError, "n_steps"),
        ({"n_steps": 3}, ValueError, "the algorithm's gamma"),
        ({"gamma": 2}, ValueError, "gamma"),
        ({"storage_dir": __file__}, OSError, "test_sb3"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, words):
    with pytest.raises(error, match=words):
        ReplayBuffer(10, VECTOR, ACTIONS[0], **options)


def test_bad_calls_are_explained_and_change_nothing():
    buffer = filled(ReplayBuffer)
    step = next(stacked_steps(np.random.default_rng(0), 2))
    for index, value in enumerate([step[0][:1], step[1].swapaxes(1, 3), [1], "ab", [True]]):
        with pytest.raises(rbcore.SchemaError, match="n_envs=2"):
            buffer.add(*step[:index], value, *step[index + 1 :])
    assert_same_batches(buffer, filled(buffers.NStepReplayBuffer))
    with pytest.raises(AttributeError, match="sample"):
        _ = buffer.observations
    buffer.reset()
    with pytest.raises(rbcore.NotEnoughData):
        buffer.sample(1)


def test_only_this_module_needs_the_extra():
    code = """
import sys, rbcore
assert not {"torch", "stable_baselines3"} & set(sys.modules)
sys.modules["stable_baselines3"] = None
import rbcore.sb3
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: rbcore.sb3 needs the 'sb3' extra" in result.stderr
