"""Taking ready-made stacks of images apart, and putting exactly those together again."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbcore._batch import Batch
from rbcore._buffer import TransitionBuffer

Images = NDArray[np.uint8]


def find_depth(obs: Any, next_obs: Any) -> int:
    """Return how many frames each observation stacks, if these first steps show it, or else 1."""
    if isinstance(obs, dict) or obs.dtype != np.uint8 or obs.ndim < 4:
        return 1
    channels = obs.shape[1]
    for depth in range(channels, 1, -1):
        if channels % depth == 0:
            before, after = (each.reshape(len(obs), depth, -1) for each in (obs, next_obs))
            # A blank picture shifts into itself, and so does a still grey one in colour.
            telling = (after != after[:, :1]).any() or (channels % 3 and np.ptp(after))
            if telling and np.array_equal(before[:, 1:], after[:, :-1]):
                return depth
    return 1


class Episode(NamedTuple):
    stream: int
    blanks: int  # how many of the stack's oldest frames are zeros from before the start
    stack: bytes  # what the frames and `blanks` make of the next step's `obs`
    last: Images | None  # what that `obs` is, unless the episode has ended


class Stacks:
    """Keeps the newest frame of each stack, and the whole of any that its frames do not make.

    A `TransitionBuffer` repeats an episode's first frame, as Gymnasium does. `VecFrameStack` has
    zeros there, which the field `blanks` counts. The attributes are part of the saved format.
    """

    def __init__(self, depth: int, count: int, capacity: int) -> None:
        self.depth, self.capacity = depth, capacity
        self.episodes: list[tuple[Any, ...]] = [(env, 0, b"", None) for env in range(count)]
        self.odd_obs: dict[int, Images] = {}  # by id
        self.odd_next_obs: dict[int, Images] = {}
        self.has_warned = False

    def extend(self, rows: TransitionBuffer, columns: dict[str, Any]) -> None:
        """Add one step of each environment."""
        obs, next_obs, ended = columns["obs"], columns["next_obs"], columns["truncated"]
        width, size = obs.shape[1] // self.depth, obs[0].size // self.depth
        starts = [self._episode(env, stack) for env, stack in enumerate(obs)]
        next_stacks = [stack.tobytes() for stack in next_obs]
        shape = (len(obs), width, *obs.shape[2:])
        frames = {
            "obs": _images([start.stack[-size:] for start, _ in starts], shape),
            "next_obs": _images([stack[-size:] for stack in next_stacks], shape),
            "blanks": np.array([start.blanks for start, _ in starts], np.int32),
        }
        ids = rows.extend(columns | frames, stream=[start.stream for start, _ in starts])
        for env, row in enumerate(ids.tolist()):
            (stream, blanks, stack, _), is_odd = starts[env]
            stack = stack[size:] + next_stacks[env][-size:]
            last = None if ended[env] else next_obs[env].copy(order="K")
            self.episodes[env] = (stream, max(blanks - 1, 0), stack, last)
            self.odd_obs.pop(row - self.capacity, None)
            self.odd_next_obs.pop(row - self.capacity, None)
            if is_odd:
                self.odd_obs[row] = obs[env].copy()
            if stack != next_stacks[env]:
                self.odd_next_obs[row] = next_obs[env].copy()
        if len(self.odd_next_obs) > 1000 and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "the first observations were stacks of frames, but many later ones do not follow "
                "on. Those are kept whole and in memory, without compress or storage_dir. Put "
                "wrappers that change observations inside the one that stacks them.",
                RuntimeWarning,
                stacklevel=3,
            )

    def restore(self, batch: Batch, summed: Any) -> tuple[Images, Images]:
        """Return a batch's `obs` and `next_obs`, which lie `summed` steps apart, as they came."""
        obs, next_obs, blanks = batch["obs"], batch["next_obs"], batch["blanks"]
        for row in blanks.nonzero()[0]:
            obs[row, : blanks[row]] = 0
            next_obs[row, : max((blanks - summed)[row], 0)] = 0
        shape = (len(obs), self.depth * obs.shape[2], *obs.shape[3:])
        obs, next_obs = obs.reshape(shape), next_obs.reshape(shape)
        if self.odd_obs or self.odd_next_obs:
            last_ids = batch.ids + (summed - 1) * len(self.episodes)
            _replace(obs, batch.ids, self.odd_obs)
            _replace(next_obs, last_ids, self.odd_next_obs)
        return obs, next_obs

    def _episode(self, env: int, obs: Images) -> tuple[Episode, bool]:
        """Return the episode that `obs` goes on with or begins, and whether `obs` is odd in it."""
        episode = Episode(*self.episodes[env])
        if episode.last is not None and np.array_equal(obs, episode.last):
            return episode, bool(self.odd_next_obs) and obs.tobytes() != episode.stack
        given = obs.tobytes()
        frame = given[-(len(given) // self.depth) :]
        blanks = 0 if given == frame * self.depth else self.depth - 1
        stack = bytes(len(frame) * blanks) + frame * (self.depth - blanks)
        # On its old stream, a start that shows the last step's frame would pass for its next step.
        return Episode(episode.stream + len(self.episodes), blanks, stack, None), stack != given


def _images(frames: list[bytes], shape: tuple[int, ...]) -> Images:
    return np.frombuffer(b"".join(frames), np.uint8).reshape(shape)


def _replace(stacks: Images, ids: NDArray[np.int64], odd: dict[int, Images]) -> None:
    for index, row in enumerate(ids.tolist()):
        if row in odd:
            stacks[index] = odd[row]
