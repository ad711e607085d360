"""A replay buffer for Stable-Baselines3. Importing this module loads that library, and torch."""

# Saved models and buffers name `rbcore.sb3.ReplayBuffer`, so the class must stay in this file.

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from aionet._internal import check_count
from rbcore._buffer import TransitionBuffer
from rbcore._errors import NotEnoughData, SchemaError, SnapshotError
from rbcore.sb3._saving import pack, unpack
from rbcore.sb3._stacks import Stacks, find_depth

try:
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.vec_env import VecNormalize
except ImportError as error:
    raise ImportError(
        f"rbcore.sb3 needs the 'sb3' extra ({error}). Run: pip install 'stable-baselines3>=2.7,<3'",
        name="stable_baselines3",
    ) from error

__all__ = ["ReplayBuffer"]

_FORMAT = 1
_HER_OPTIONS = {"env", "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"}
_ARRAYS = {"observations", "next_observations", "actions", "rewards", "dones", "timeouts"}


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class=` for Stable-Baselines3's DQN, SAC, TD3 and DDPG.

    It holds the transitions that SB3's own buffers would, and under one seed draws the same
    batches. It stores each observation once, and of stacked uint8 images each frame once.

    The algorithm passes the first six arguments. The rest go in `replay_buffer_kwargs`.

    Args:
        buffer_size: the most transitions that it holds, over all environments.
        observation_space: any that SB3 takes, a Dict too.
        action_space: any that SB3 takes.
        device: where batches go.
        n_envs: the number of environments in each `add`.
        optimize_memory_usage: must be false. That saving is always made.
        handle_timeout_termination: bootstrap at a time limit, rather than count it as the end.
        n_steps: how many rewards to sum. SB3 does not pass on the algorithm's own `n_steps`.
        gamma: the algorithm's discount, which SB3 does not pass on either. `n_steps` needs it.
        compress: `["obs"]` to compress observations without loss, or `[("obs", key)]` for one
            entry of a Dict.
        storage_dir: a folder for scratch files that hold the rows, so that they may exceed memory.
        refused: any other option is an error, which says what to do.

    Raises:
        ValueError: an option is missing or out of range, or is for HER or for saving memory.
        TypeError: an option is unknown, or of the wrong type.
        OSError: `storage_dir` cannot be used.

    Example::

        from rbcore.sb3 import ReplayBuffer
        from stable_baselines3 import DQN

        model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer)
        model.learn(100)
        assert model.replay_buffer.size() == 100
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        compress: Collection[str | tuple[str, ...]] = (),
        storage_dir: str | os.PathLike[str] | None = None,
        **refused: Any,
    ) -> None:
        _refuse(refused, optimize_memory_usage)
        self.n_steps = check_count("n_steps", n_steps)
        if gamma is None and self.n_steps > 1:
            raise ValueError(
                "n_steps needs the algorithm's gamma, which SB3 does not pass on. "
                'Add it to replay_buffer_kwargs, as in {"n_steps": 3, "gamma": 0.99}.'
            )
        if gamma is not None and not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {gamma}.")
        n_envs = check_count("n_envs", n_envs)
        size = max(check_count("buffer_size", buffer_size) // n_envs, 1)
        # The class in between would allocate SB3's arrays.
        buffers.BaseBuffer.__init__(self, size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.gamma = 1.0 if gamma is None else gamma  # one reward is never discounted
        shape: Any = self.obs_shape
        self._obs_type: Any = (observation_space.dtype, shape)
        if isinstance(observation_space, spaces.Dict):
            self._obs_type = {key: (observation_space[key].dtype, shape[key]) for key in shape}
        self._action_type = (self._maybe_cast_dtype(action_space.dtype), (self.action_dim,))
        self._compress = compress
        self._storage_dir = None if storage_dir is None else os.path.abspath(storage_dir)
        self._open(1, 1)  # to refuse bad options now
        self.reset()

    def reset(self) -> None:
        """Forget all transitions."""
        super().reset()
        # The first step shows whether observations are stacks, so the rows' buffer waits for it.
        self._rows: TransitionBuffer | None = None
        self._stacks: Stacks | None = None
        self._added = 0  # calls of `add`. A row's id is its call's number * n_envs + its env's.

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Copy in one step of each environment, as SB3's algorithms hand it over.

        Args:
            obs, next_obs: each environment's observation before and after the step.
            action, reward: one for each environment.
            done: whether each episode ended, in either way.
            infos: a dict for each environment, whose "TimeLimit.truncated" marks a time limit.

        Raises:
            SchemaError: a value does not fit its space, or `n_envs`. Nothing is changed.
            OSError: the disk of `storage_dir` is full.
        """
        count = self.n_envs
        terminated = ended = _cast("done", done, (np.bool_, ()), count)
        if self.handle_timeout_termination:
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
            if any(timeouts):
                cut = _cast("infos", timeouts, (np.bool_, ()), count)
                terminated, ended = ended & ~cut, ended | cut
        columns = {
            "obs": _cast("obs", obs, self._obs_type, count),
            "next_obs": _cast("next_obs", next_obs, self._obs_type, count),
            "action": _cast("action", action, self._action_type, count),
            "reward": self._spread(_cast("reward", reward, (np.float32, ()), count)),
            "terminated": terminated,
            "truncated": ended,
        }
        if self._rows is None:
            depth = find_depth(columns["obs"], columns["next_obs"])
            self._rows = self._open((self.buffer_size + depth - 1) * count, depth)
            self._stacks = Stacks(depth, count, self.buffer_size * count) if depth > 1 else None
        if self._stacks is None:
            self._rows.extend(columns, stream=np.arange(count))
        else:
            self._stacks.extend(self._rows, columns)
        self._added += 1
        self.pos = self._added % self.buffer_size
        self.full = self._added >= self.buffer_size

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw a batch of tensors uniformly, from NumPy's global generator, which SB3 seeds.

        Args:
            batch_size: how many transitions.
            env: normalizes the observations and rewards, with its present statistics.

        Raises:
            NotEnoughData: the buffer is empty.
        """
        if not self._added:
            raise NotEnoughData("the replay buffer is empty. Add a step before sampling.")
        return self._get_samples(np.random.randint(0, self.size(), size=batch_size), env)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Any:
        assert self._rows is not None
        count, newest = self.n_envs, self._added - 1
        ids = steps = newest - (newest - batch_inds) % self.buffer_size
        if count > 1:
            ids = steps * count + np.random.randint(0, count, size=len(steps))
        batch = self._rows.get(ids)
        rewards, summed, discounts = self._sum(batch["reward"], steps, env)
        obs, next_obs = batch["obs"], batch["next_obs"]
        if self._stacks is not None:
            obs, next_obs = self._stacks.restore(batch, summed)
        nested = isinstance(obs, dict)
        kind: Any = (
            type_aliases.DictReplayBufferSamples if nested else type_aliases.ReplayBufferSamples
        )
        return kind(
            observations=self._tensors(self._normalize_obs(obs, env)),
            actions=self._tensors(batch["action"]),
            next_observations=self._tensors(self._normalize_obs(next_obs, env)),
            dones=self._tensors(1 - batch["discount"][:, None]),
            rewards=self._tensors(rewards),
            discounts=None if discounts is None else self._tensors(discounts),
        )

    def _open(self, capacity: int, depth: int) -> TransitionBuffer:
        schema = {"obs": self._obs_type, "action": self._action_type}
        if depth > 1:
            dtype, (channels, *area) = self._obs_type
            schema |= {"obs": (dtype, (channels // depth, *area)), "blanks": (np.int32, ())}
        if self.n_steps > 1:
            schema["reward"] = (np.float32, (self.n_steps + 1,))
        return TransitionBuffer(
            capacity,
            n_step=self.n_steps,
            gamma=1,
            frame_stack=depth,
            schema=schema,
            compress=self._compress,
            storage_dir=self._storage_dir,
        )

    def _spread(self, reward: NDArray[Any]) -> NDArray[Any]:
        """Give each of `n_steps` steps in a row its own element, and count them in a last one.

        `VecNormalize` clips each reward as it is drawn, so their sum has to keep them apart.
        """
        if self.n_steps == 1:
            return reward
        spread = np.zeros((self.n_envs, self.n_steps + 1), np.float32)
        spread[:, self._added % self.n_steps], spread[:, -1] = reward, 1
        return spread

    def _sum(
        self, stored: NDArray[Any], steps: NDArray[Any], env: VecNormalize | None
    ) -> tuple[Any, Any, Any]:
        """Return the returns, how many steps each has, and their discounts if those vary."""
        if self.n_steps == 1:
            return self._normalize_reward(stored[:, None], env), 1, None
        ahead = np.arange(self.n_steps)
        in_order = stored[np.arange(len(steps))[:, None], (steps[:, None] + ahead) % self.n_steps]
        terms = self._normalize_reward(in_order, env) * self.gamma ** ahead.astype(np.float32)
        summed = stored[:, -1]
        return terms.sum(1, keepdims=True), summed.astype(np.int64), self.gamma ** summed[:, None]

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.to_torch(part, copy=False) for key, part in value.items()}
        return self.to_torch(value, copy=False)

    def __getstate__(self) -> dict[str, Any]:
        stacks = self._stacks and vars(self._stacks)
        rows = None if self._rows is None else pack(self._rows)
        return {**vars(self), "_format": _FORMAT, "_rows": rows, "_stacks": stacks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_format"] > _FORMAT:
            raise SnapshotError("this replay buffer is from a newer release. Upgrade aionet-rl.")
        vars(self).update(state)
        if self._storage_dir is not None and not os.path.isdir(self._storage_dir):
            self._storage_dir = None  # as on another host
        if state["_rows"] is not None:
            self._rows = unpack(state["_rows"], self._storage_dir)
        if state["_stacks"] is not None:
            self._stacks = Stacks.__new__(Stacks)
            vars(self._stacks).update(state["_stacks"])

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _ARRAYS:
                raise AttributeError(
                    f"rbcore.sb3.ReplayBuffer has no array {name!r}, because it packs its rows. "
                    "Read them with sample(), or use SB3's own buffer."
                )
            return object.__getattribute__(self, name)


def _refuse(options: Mapping[str, Any], optimize_memory_usage: bool) -> None:
    if her := sorted(_HER_OPTIONS.intersection(options)):
        raise ValueError(
            f"rbcore.sb3.ReplayBuffer does not do hindsight experience replay (HER), which {her} "
            "asks for. Keep replay_buffer_class=HerReplayBuffer."
        )
    if options:
        raise TypeError(
            f"rbcore.sb3.ReplayBuffer does not take {sorted(options)}. replay_buffer_kwargs may "
            "have compress, storage_dir, n_steps, gamma and handle_timeout_termination."
        )
    if optimize_memory_usage:
        raise ValueError(
            "remove optimize_memory_usage=True: rbcore.sb3.ReplayBuffer always stores each "
            "observation once, and that option makes SB3 write to arrays that it does not have."
        )


def _cast(name: str, value: Any, kind: Any, count: int) -> Any:
    """Cast as SB3 does, by NumPy's rules: environments often stray from their spaces' dtypes."""
    try:
        if isinstance(kind, dict):
            return {key: _cast(name, value[key], part, count) for key, part in kind.items()}
        array, shape = np.asarray(value, kind[0]), (count, *kind[1])
        if array.shape == shape:
            return array
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(f"its shape is {array.shape}, and should be {shape}")
        return array.reshape(shape)
    except SchemaError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise SchemaError(
            f"{name} does not fit a replay buffer of these spaces and n_envs={count}: {error!r}. "
            "A loaded buffer needs the spaces and the number of environments that it was made with."
        ) from None
