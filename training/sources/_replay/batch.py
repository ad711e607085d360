"""Drawn rows as tensors, and a step's priorities for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rbcore import Batch
from training._errors import SetupError

Ids = NDArray[np.int64]
Priorities = NDArray[np.float64]


class ReplayBatch(dict[str, Any]):
    """The fields of the drawn rows, as CPU tensors. Nested fields are nested dicts.

    A field whose length varies is a `Ragged` of tensors, and `str` and `bytes` are lists.
    """

    ids: Ids
    weights: torch.Tensor
    """The importance weight of each row, or of each window."""
    mask: torch.Tensor | None = None
    """For windows, true where there is a row and false in the padding."""
    _row_count: int | None = None
    """Set where some field has no shape that the runner could count the rows by."""


def as_batch(drawn: Batch) -> ReplayBatch:
    tensors: Any = drawn.to_torch()
    batch = ReplayBatch(tensors)
    batch.ids, batch.weights, batch.mask = drawn.ids, tensors.weights, tensors.mask
    if not _only_tensors(batch):
        batch._row_count = len(drawn.ids)
    return batch


def pair_with_ids(
    batch: ReplayBatch, priorities: Priorities, burn_in: int
) -> tuple[Ids, Priorities]:
    """Return a step's priorities, and the rows that get them: of a window, the one drawn."""
    ids, unit = (batch.ids, "row") if batch.ids.ndim == 1 else (batch.ids[:, burn_in], "window")
    count = len(ids)
    if priorities.shape not in ((count,), (count, 1)):
        raise SetupError(
            f'"priorities" has shape {priorities.shape}, but the batch has {count} {unit}s. '
            f"Return one for each {unit}."
        )
    return ids, priorities.reshape(count)


def _only_tensors(fields: Mapping[str, Any]) -> bool:
    return all(
        _only_tensors(value) if isinstance(value, dict) else isinstance(value, torch.Tensor)
        for value in fields.values()
    )
