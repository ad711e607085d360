"""Recording the steps of Gymnasium's vector environments, without importing Gymnasium."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rbcore._buffer import TransitionBuffer
from rbcore._errors import SchemaError
from rbcore._rows.checker import Checker

if TYPE_CHECKING:
    from rbcore.service import BlockingReplayClient

_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = "NextStep", "SameStep", "Disabled"
_OWN_FIELDS = {"obs", "action", "reward", "next_obs", "terminated", "truncated"}

Mask = NDArray[np.bool_]


class VectorRecorder:
    """Steps a Gymnasium vector environment, and adds each true transition to a buffer.

    Call its `reset` and `step` in place of the environment's. It follows the environment's
    autoreset mode, so no row leads from one episode into the next, and an episode's last row has
    its true final observation. Any number of recorders may share a buffer.

    A Dict space becomes nested fields, and a Tuple space the fields "0", "1" and so on.

    Args:
        buffer: a `TransitionBuffer`, or an open `BlockingReplayClient` of a server that has one.
        envs: the vector environment.
        table: with a client, the table to write to. The recorder asks the server about it at once.

    Raises:
        TypeError: `buffer`, or the table's, is not a `TransitionBuffer`.

    Example::

        import gymnasium
        import rbcore

        envs = gymnasium.make_vec("CartPole-v1", num_envs=4)
        steps = rbcore.TransitionBuffer(1000)
        recorder = rbcore.VectorRecorder(steps, envs)
        obs, info = recorder.reset(seed=0)
        obs, reward, terminated, truncated, info = recorder.step(envs.action_space.sample())
        assert len(steps) == 4
    """

    def __init__(
        self, buffer: "TransitionBuffer | BlockingReplayClient", envs: Any, *, table: str = "replay"
    ) -> None:
        if not hasattr(envs, "num_envs"):
            raise TypeError(
                f"envs must be a vector environment, not {type(envs).__name__}. "
                "Make one with gymnasium.make_vec."
            )
        self._envs = envs
        self._mode = _autoreset_mode(envs)
        self._buffer = _destination(buffer, table)
        self._count: int = envs.num_envs
        self._obs: Any = None  # our own copy, since an environment may reuse its arrays
        self._ended: Mask = np.zeros(self._count, bool)  # and not yet reset
        self._streams = _new_streams(self._count)

    def reset(self, *, seed: Any = None, options: Mapping[str, Any] | None = None) -> Any:
        """Reset the environments, and return their observations and info.

        An unfinished episode counts as truncated.

        Args:
            seed: goes to the environment's `reset`.
            options: go there too. `{"reset_mask": mask}` resets only some. If the environment
                ignores the mask and resets them all, every episode counts as truncated.

        Raises:
            RuntimeError: the first reset, or the first after a failure, leaves some out.
        """
        mask = np.array((options or {}).get("reset_mask", np.ones(self._count)), bool)
        if self._obs is None and not mask.all():
            raise RuntimeError("call the recorder's reset() without a reset_mask first.")
        before, self._obs = self._obs, None
        # Gymnasium removes the mask from the dict that it is given.
        given = None if options is None else dict(options)
        obs, info = self._envs.reset(seed=seed, options=given)
        after = _copy(obs, self._envs.single_observation_space)
        restarted = mask
        if not mask.all():
            kept = _select(before, ~mask)
            if "reset_mask" not in (given or {}) or _is_same(kept, _select(after, ~mask)):
                _assign(after, ~mask, kept)
            else:
                # The mask was ignored, or a wrapper changed the observations. As it may be either,
                # an environment that had ended still gives no row for its next step.
                restarted = np.ones_like(mask)
        # On its old stream, an episode that starts where the last one stopped would continue it.
        cut = restarted & ~self._ended
        self._streams = np.where(cut, _new_streams(self._count), self._streams)
        self._ended &= ~mask
        self._obs = after
        return obs, info

    def step(self, actions: Any, *, extras: Mapping[str, Any] | None = None) -> Any:
        """Step the environments, record that, and return their five results unchanged.

        With a client, it waits and raises as the client's `extend` does, once the environments
        have moved.

        Args:
            actions: one for each environment.
            extras: more fields for these rows, each with one value for each environment.

        Raises:
            SchemaError: the actions or extras do not fit the buffer. Nothing is stepped.
            RuntimeError: an environment needs `reset` first.
        """
        columns = self._begin(actions, extras or {})
        self._obs = None  # if the step fails, nobody knows where the environments stand
        result = self._envs.step(actions)
        obs, reward, terminated, truncated, info = result
        ended = np.logical_or(terminated, truncated)
        current = next_obs = _copy(obs, self._envs.single_observation_space)
        if self._mode == _SAME_STEP and ended.any():
            next_obs = self._with_final_obs(obs, ended, info)
        columns |= {"next_obs": next_obs, "reward": reward}
        columns |= {"terminated": terminated, "truncated": truncated}
        # An environment that had ended spent this step on its reset.
        stepped, streams = ~self._ended, self._streams
        if not stepped.all():
            columns, streams = _select(columns, stepped), streams[stepped]
        self._obs = current
        if self._mode != _SAME_STEP:
            self._ended = ended
        self._buffer.extend(columns, stream=streams)
        return result

    def _begin(self, actions: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that are known before a step, once it is sure that they fit."""
        if self._obs is None:
            raise RuntimeError("call the recorder's reset() first, and again after a failed call.")
        if self._mode == _DISABLED and self._ended.any():
            raise RuntimeError(
                f"environments {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is "
                "off. Call the recorder's reset(options={'reset_mask': terminated | truncated})."
            )
        if taken := sorted(_OWN_FIELDS.intersection(extras)):
            raise SchemaError(f"the recorder fills {taken} itself. Give your extras other names.")
        action = _copy(actions, self._envs.single_action_space)
        columns = {"obs": self._obs, "action": action, **_copy(extras, None)}
        blanks = dict.fromkeys(("reward", "terminated", "truncated"), self._ended)
        buffer = self._buffer
        checker = buffer.checker() if isinstance(buffer, _Table) else buffer._core.checker
        checker.rows({**columns, **blanks, "next_obs": self._obs})
        return columns

    def _with_final_obs(self, obs: Any, ended: Mask, info: Any) -> Any:
        if not isinstance(info, Mapping) or "final_obs" not in info:
            raise RuntimeError(
                "an episode ended in same-step autoreset mode, but info has no 'final_obs'. "
                "Remove the wrapper that drops it, or correct metadata['autoreset_mode']."
            )
        space = self._envs.single_observation_space
        next_obs, finals = _copy(obs, space), info["final_obs"]
        for index in np.flatnonzero(ended):
            final = _select(finals, index) if isinstance(finals, Mapping) else finals[index]
            _assign(next_obs, index, _copy(final, space))
        return next_obs


class _Table:
    """A server's table, through a blocking client."""

    def __init__(self, client: "BlockingReplayClient", name: str) -> None:
        self._client, self._name = client, name
        self._checker = self._ask()

    def extend(self, columns: Any, *, stream: NDArray[np.int64]) -> None:
        self._client.extend(self._name, columns, stream=stream)

    def checker(self) -> Checker:
        if not self._checker.has_schema:  # some writer's first row will set it
            self._checker = self._ask()
        return self._checker

    def _ask(self) -> Checker:
        layout = self._client._call(self._client._client._describe, self._name)["layout"]
        if layout["kind"] != "steps":
            raise TypeError(
                f"table {self._name!r} holds plain rows, and the recorder writes steps. "
                "Give the table a TransitionBuffer, or name another with table=."
            )
        return Checker(layout)


def _destination(buffer: Any, table: str) -> TransitionBuffer | _Table:
    if isinstance(buffer, TransitionBuffer):
        if table != "replay":
            raise TypeError(f"table={table!r} is for a client. With a buffer, leave it out.")
        return buffer
    from rbcore.service import BlockingReplayClient  # which imports this package

    if not isinstance(buffer, BlockingReplayClient):
        raise TypeError(
            "buffer must be a TransitionBuffer or a BlockingReplayClient, "
            f"not {type(buffer).__name__}."
        )
    return _Table(buffer, table)


def _autoreset_mode(envs: Any) -> str:
    # Before Gymnasium copied `metadata`, the newest vector environment overwrote the others'.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    if getattr(mode, "value", mode) not in _MODES:
        mode = getattr(envs, "metadata", {}).get("autoreset_mode")
    name = getattr(mode, "value", mode)
    if name not in _MODES:
        raise ValueError(
            f"the environment's autoreset mode is {mode!r}, and a guess would corrupt the rows. "
            "Set envs.metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        )
    return str(name)


def _new_streams(count: int) -> NDArray[np.int64]:
    """Return streams that no other recorder has, nor had before a snapshot."""
    return np.random.default_rng().integers(-(2**63), -(2**32), count)


def _copy(value: Any, space: Any) -> Any:
    """Return a space's value as new arrays, in nested dicts."""
    parts = getattr(space, "spaces", None)
    if isinstance(value, Mapping):
        return {key: _copy(part, parts and parts.get(key)) for key, part in value.items()}
    if isinstance(parts, tuple):
        return {str(index): _copy(value[index], part) for index, part in enumerate(parts)}
    return np.asarray(value).copy()


def _select(columns: Any, where: Any) -> Any:
    if isinstance(columns, Mapping):
        return {key: _select(column, where) for key, column in columns.items()}
    return np.asarray(columns)[where]


def _is_same(columns: Any, others: Any) -> bool:
    if isinstance(columns, Mapping):
        return all(_is_same(column, others[key]) for key, column in columns.items())
    return np.array_equal(columns, others, equal_nan=columns.dtype.kind in "fc")


def _assign(columns: Any, where: Any, values: Any) -> None:
    if isinstance(columns, Mapping):
        for key, column in columns.items():
            _assign(column, where, values[key])
    else:
        columns[where] = values
