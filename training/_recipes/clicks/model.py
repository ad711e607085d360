"""A factorisation machine over hashed ids, and its step."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from training._errors import SetupError
from training.sources.timesplit import Slot

_FIRST_SPREAD = 0.01


class ClickModel(nn.Module):
    """Gives each row's log-odds: a weight for each id, and a dot product for each pair of slots.

    A float counts as the id of its place in the slot, times its signed logarithm.
    """

    def __init__(self, features: Sequence[str], buckets: int, embedding_dim: int) -> None:
        super().__init__()
        self._features = list(features)
        self._salts = _mixed(np.arange(1, len(features) + 1, dtype=np.uint64))
        # Column 0 is the id's own weight, and the rest are its vector.
        table = torch.randn(buckets, 1 + embedding_dim) * _FIRST_SPREAD
        table[:, 0] = 0
        self.table = nn.Parameter(table)
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, batch: Mapping[str, Slot]) -> Tensor:
        bags = self._bags([batch[name] for name in self._features])
        weights, vectors = bags[..., 0], bags[..., 1:]
        pairs = (vectors.sum(0).square() - vectors.square().sum(0)).sum(1) / 2
        return self.bias + weights.sum(0) + pairs

    def _bags(self, slots: list[Slot]) -> Tensor:
        """Return the sum of each slot's embeddings in each row: [slots, rows, 1 + dim]."""
        sizes = [len(slot.values) for slot in slots]
        starts = np.cumsum([0, *sizes[:-1]])
        offsets = np.stack([slot.offsets[:-1] for slot in slots]) + starts[:, None]
        ids, scales = map(np.concatenate, zip(*map(_ids_and_scales, slots), strict=True))
        places = _mixed(ids ^ self._salts.repeat(sizes)) % np.uint64(len(self.table))
        bags = functional.embedding_bag(
            torch.from_numpy(places.view(np.int64)),
            self.table,
            torch.from_numpy(offsets.ravel()),
            mode="sum",
            per_sample_weights=torch.from_numpy(scales),
        )
        return bags.view(*offsets.shape, -1)


def step(model: ClickModel, batch: Mapping[str, Slot], *, label: str) -> dict[str, Tensor]:
    logits, labels = model(batch), _labels(batch[label], label)
    loss = functional.binary_cross_entropy_with_logits(logits, labels)
    return {"loss": loss, "logit": logits, "label": labels}


def _labels(slot: Slot, name: str) -> Tensor:
    values = slot.values
    if len(values) != len(slot.offsets) - 1 or ((values != 0) & (values != 1)).any():
        raise SetupError(
            f"the label slot {name!r} must hold one 0 or 1 on every line. "
            "Check the label setting, and the order of slots."
        )
    return torch.from_numpy(values.astype(np.float32))


def _ids_and_scales(slot: Slot) -> tuple[NDArray[np.uint64], NDArray[np.float32]]:
    values, offsets = slot.values, slot.offsets
    if values.dtype == np.uint64:
        return np.asarray(values, np.uint64), np.ones(len(values), np.float32)
    places = np.arange(len(values)) - offsets[:-1].repeat(np.diff(offsets))
    return places.astype(np.uint64), np.copysign(np.log1p(np.abs(values)), values)


def _mixed(ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, so that all 64 bits of an id choose its bucket."""
    ids = (ids ^ ids >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    ids = (ids ^ ids >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ids ^ ids >> np.uint64(31)
