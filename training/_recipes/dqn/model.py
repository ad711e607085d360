"""The networks and the loss."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from training._recipes.dqn.environment import Task
from training._recipes.dqn.greedy import OBSERVATION_CLIP
from training._recipes.dqn.settings import DQNSettings


class QNetwork(nn.Module):
    """A dueling network over standardised observations. `GreedyPolicy` is its NumPy twin."""

    obs_count: Tensor
    obs_mean: Tensor
    obs_deviation: Tensor
    obs_variance: Tensor
    first_action: Tensor

    def __init__(self, task: Task, hidden: tuple[int, ...]) -> None:
        super().__init__()
        widths = (task.observation_size, *hidden, 1 + task.actions)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.register_buffer("obs_count", torch.tensor(0))
        self.register_buffer("obs_mean", torch.zeros(task.observation_size))
        self.register_buffer("obs_variance", torch.zeros(task.observation_size))
        self.register_buffer("obs_deviation", torch.ones(task.observation_size))
        self.register_buffer("first_action", torch.tensor(task.first_action))

    def forward(self, obs: Tensor) -> Tensor:
        scaled = (obs - self.obs_mean) / self.obs_deviation
        features = scaled.clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        *hidden, head = self.layers
        for layer in hidden:
            features = layer(features).relu()
        outputs: Tensor = head(features)
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)

    def observe(self, obs: Tensor) -> None:
        """Fold new observations into the mean and deviation of all so far."""
        self.obs_count += len(obs)
        share = len(obs) / int(self.obs_count)
        variance, mean = torch.var_mean(obs.double(), dim=0, correction=0)
        shift = mean - self.obs_mean
        self.obs_mean += share * shift
        self.obs_variance += share * (variance + (1 - share) * shift**2 - self.obs_variance)
        deviation = self.obs_variance.sqrt()
        # A feature that has not varied beyond rounding has no scale to learn.
        varied = deviation > 1e-6 * self.obs_mean.abs()
        self.obs_deviation.copy_(torch.where(varied, deviation, 1.0))


def weights_of(network: nn.Module) -> dict[str, NDArray[Any]]:
    return {key: np.array(value.numpy()) for key, value in network.state_dict().items()}


class QModel(nn.Module):
    """The network that learns, and the slower copy that gives its targets."""

    adam_epsilon = 1e-8

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.online = online
        self.target = copy.deepcopy(online).requires_grad_(False)

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Return "loss", each row's "value", and "priorities" if the buffer has them."""
        raise NotImplementedError

    def adapt(self, batch: Any) -> None:
        """Update module buffers from the last batch before `update_target`."""

    def update_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    def weights(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the online network's state, as `Variant.policy` takes it."""
        return weights_of(self.online)

    @torch.no_grad()
    def _future(self, next_obs: Tensor) -> Tensor:
        """Return the target network's value of the action that the online one would take."""
        best = self.online(next_obs).argmax(dim=1, keepdim=True)
        values: Tensor = self.target(next_obs).gather(1, best)
        return values.squeeze(1)


class DQN(QModel):
    """Double DQN for vector observations."""

    online: QNetwork
    lowest_value: Tensor
    highest_value: Tensor

    def __init__(self, task: Task, settings: DQNSettings) -> None:
        super().__init__(QNetwork(task, settings.hidden))
        self.register_buffer("lowest_value", torch.tensor(0.0))
        self.register_buffer("highest_value", torch.tensor(0.0))
        self._reward_scale = settings.reward_scale

    def adapt(self, batch: Mapping[str, Tensor]) -> None:
        self.online.observe(batch["obs"])

    def losses(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the double-DQN loss, and the values in the environment's own units."""
        future = self._future(batch["next_obs"])
        wanted = self._targets(self._reward_scale * batch["reward"], batch["discount"], future)
        taken = (batch["action"] - self.online.first_action).unsqueeze(1)
        values = self.online(batch["obs"]).gather(1, taken).squeeze(1)
        loss = nn.functional.mse_loss(values, wanted)
        return {"loss": loss, "value": values.detach() / self._reward_scale}

    def _targets(self, reward: Tensor, discount: Tensor, future: Tensor) -> Tensor:
        # No state is worth more than the best row seen, repeated for ever, or less than the worst.
        # Unchecked, bootstrapping runs off to many times those bounds when rewards say little.
        lowest, highest = torch.aminmax(reward / (1 - discount).clamp(min=1e-9))
        self.lowest_value.clamp_(max=lowest)
        self.highest_value.clamp_(min=highest)
        return reward + discount * future.clamp(self.lowest_value, self.highest_value)
