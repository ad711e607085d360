"""The convolutional network, its loss, and its greedy policy."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from training._recipes.atari.settings import FRAME_SHAPE, FRAME_STACK
from training._recipes.dqn.model import QModel
from training._recipes.dqn.variant import Weights
from training.sources._replay import ReplayBatch

# A row whose priority is zero would never be drawn again.
_LEAST_PRIORITY = 1e-6


class ConvNetwork(nn.Module):
    """Three convolutions and a dueling head, over stacks of uint8 frames."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(FRAME_STACK, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 512),
            nn.ReLU(),
        )
        self.value = nn.Linear(512, 1)
        self.advantages = nn.Linear(512, actions)

    def forward(self, stacks: Tensor) -> Tensor:
        features = self.features(stacks / 255)
        advantages = self.advantages(features)
        values: Tensor = self.value(features) + advantages - advantages.mean(dim=1, keepdim=True)
        return values


class AtariModel(QModel):
    adam_epsilon = 1.5e-4

    def __init__(self, actions: int) -> None:
        super().__init__(ConvNetwork(actions))

    def losses(self, batch: ReplayBatch) -> dict[str, Tensor]:
        """Return the double-DQN loss, with each row's error as its new priority."""
        wanted = batch["reward"] + batch["discount"] * self._future(batch["next_obs"])
        values = self.online(batch["obs"]).gather(1, batch["action"].unsqueeze(1)).squeeze(1)
        losses = nn.functional.huber_loss(values, wanted, reduction="none")
        return {
            "loss": (batch.weights * losses).mean(),
            "value": values.detach(),
            "priorities": (values.detach() - wanted).abs() + _LEAST_PRIORITY,
        }


class StackPolicy:
    """Maps one stack of frames to the action of the highest value."""

    def __init__(self, weights: Weights) -> None:
        with torch.device("meta"):  # no time or random numbers go on weights that are replaced
            self._network = ConvNetwork(len(weights["advantages.bias"]))
        state = {key: torch.from_numpy(value) for key, value in weights.items()}
        self._network.load_state_dict(state, assign=True)

    def __call__(self, observation: ArrayLike) -> int:
        stack, shape = np.array(observation), (FRAME_STACK, *FRAME_SHAPE)
        if stack.shape != shape or stack.dtype != np.uint8:
            raise ValueError(
                f"the observation is {stack.dtype} of shape {stack.shape}, but this policy takes "
                f"uint8 of shape {shape}. Wrap the game in AtariPreprocessing, and then in "
                f"FrameStackObservation(env, {FRAME_STACK})."
            )
        with torch.inference_mode():
            return int(self._network(torch.from_numpy(stack).unsqueeze(0)).argmax())
