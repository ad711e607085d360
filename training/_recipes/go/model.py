"""The policy and value network, and its step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from training._recipes.go.games import Floats
from training._recipes.go.settings import GoSettings

_PLANES = 18
_SUMMARY_WIDTH = 64


class GoNetwork(nn.Module):
    """Gives a logit for each move, and the expected outcome for the player to move."""

    def __init__(self, settings: GoSettings) -> None:
        super().__init__()
        points, channels = settings.size**2, settings.channels
        self.trunk = nn.Sequential()
        for inputs in [_PLANES] + [channels] * (settings.layers - 1):
            self.trunk.append(nn.Conv2d(inputs, channels, 3, padding=1))
            self.trunk.append(nn.ReLU(inplace=True))
        self.local_policy = nn.Linear(channels, 1)
        self.summary = nn.Linear(points * channels, _SUMMARY_WIDTH)
        self.policy = nn.Linear(_SUMMARY_WIDTH, points + 1)
        self.value = nn.Linear(_SUMMARY_WIDTH, 1)

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        # With the channels last, the convolutions need not reorder their inputs.
        features = self.trunk(planes.contiguous(memory_format=torch.channels_last))
        by_point = features.permute(0, 2, 3, 1)
        summary = self.summary(by_point.flatten(1)).relu()
        local = functional.pad(self.local_policy(by_point).flatten(1), (0, 1))
        return local + self.policy(summary), self.value(summary).squeeze(1).tanh()

    def evaluate(self, planes: Floats) -> tuple[Floats, Floats]:
        with torch.inference_mode():
            logits, values = self(torch.from_numpy(planes))
        return logits.numpy(), values.numpy()

    def weights(self) -> dict[str, Floats]:
        return {key: tensor.numpy() for key, tensor in self.state_dict().items()}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})


def untrained_network(settings: GoSettings) -> GoNetwork:
    """Return the run's first network, which its seed decides."""
    torch.set_num_threads(1)  # The network is too small to share out.
    torch.manual_seed(settings.seed)
    return GoNetwork(settings)


def step(model: GoNetwork, arrays: Mapping[str, Floats]) -> dict[str, Tensor]:
    batch = {key: torch.from_numpy(array) for key, array in arrays.items()}
    logits, values = model(batch["planes"])
    policy_loss = functional.cross_entropy(logits, batch["policy"])
    value_loss = (batch["value_weight"] * (values - batch["value"]).square()).mean()
    return {"loss": policy_loss + value_loss, "policy_loss": policy_loss, "value_loss": value_loss}
