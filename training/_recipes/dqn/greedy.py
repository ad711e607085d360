"""The Q-network's forward pass in NumPy, for actors, evaluation and `load_policy`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A feature that had hardly varied yet would otherwise swamp the network when it does.
OBSERVATION_CLIP = 10.0


class GreedyPolicy:
    """Maps one observation to the action of the highest value.

    `weights` is the state dict of a `QNetwork`, as arrays that nobody changes afterwards.
    """

    def __init__(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._mean = weights["obs_mean"]
        self._deviation = weights["obs_deviation"]
        self._first_action = int(weights["first_action"])
        depth = sum(key.endswith(".bias") for key in weights)
        *self._hidden, self._head = (
            (weights[f"layers.{index}.weight"].T, weights[f"layers.{index}.bias"])
            for index in range(depth)
        )

    def __call__(self, observation: ArrayLike) -> int:
        vector = np.asarray(observation, dtype=np.float32)
        if vector.shape != self._mean.shape:
            raise ValueError(
                f"the observation has shape {vector.shape}, "
                f"but this policy takes one of shape {self._mean.shape}."
            )
        return int(self.actions(vector))

    def actions(self, observations: NDArray[np.float32]) -> NDArray[np.intp]:
        """Return the best action for each observation along the last axis."""
        best: NDArray[np.intp] = self._outputs(observations)[..., 1:].argmax(axis=-1)
        return best + self._first_action

    def _outputs(self, observations: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the state's value, followed by each action's advantage."""
        scaled = (observations - self._mean) / self._deviation
        features = np.minimum(np.maximum(scaled, -OBSERVATION_CLIP), OBSERVATION_CLIP)
        for weight, bias in self._hidden:
            features = np.maximum(features @ weight + bias, 0)
        weight, bias = self._head
        outputs: NDArray[np.float32] = features @ weight + bias
        return outputs
