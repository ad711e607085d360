"""Drawn rows as tensors, and a step's priorities for them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from training._errors import SetupError

if TYPE_CHECKING:
    from rbcore import Batch


class ReplayBatch(dict[str, Any]):
    """The fields of the drawn rows, as CPU tensors. Nested fields are nested dicts."""

    ids: NDArray[np.int64]
    weights: torch.Tensor
    """Each row's importance weight."""


def as_batch(drawn: "Batch") -> ReplayBatch:
    batch = ReplayBatch(_as_tensors(drawn))
    batch.ids = drawn.ids
    batch.weights = torch.from_numpy(drawn.weights)
    return batch


def one_for_each_row(batch: ReplayBatch, priorities: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = len(batch.ids)
    if priorities.shape not in ((rows,), (rows, 1)):
        raise SetupError(
            f'"priorities" has shape {priorities.shape}, but the batch has {rows} rows. '
            "Return one for each row."
        )
    return priorities.reshape(rows)


def _as_tensors(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else _as_tensors(value)
        for name, value in fields.items()
    }
