"""Concatenating the batches of several loaders, which must have one schema."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rbcore import Ragged
from training._errors import SetupError
from training.sources._replay.batch import ReplayBatch


def join(parts: Sequence[ReplayBatch]) -> ReplayBatch:
    """Return one batch with the rows of all, in order."""
    batch = ReplayBatch(_join_fields(parts, ""))
    batch.ids = np.concatenate([part.ids for part in parts])
    batch.weights = torch.cat([part.weights for part in parts])
    if masks := [part.mask for part in parts if part.mask is not None]:
        batch.mask = torch.cat(masks)
    if parts[0]._row_count is not None:
        batch._row_count = len(batch.ids)
    return batch


def _join_fields(parts: Sequence[Mapping[str, Any]], prefix: str) -> dict[str, Any]:
    first = parts[0]
    for index, part in enumerate(parts[1:], 1):
        for name in (*first, *(name for name in part if name not in first)):
            ours, theirs = _kind(first.get(name)), _kind(part.get(name))
            if ours != theirs:
                raise SetupError(
                    f"field {prefix + name!r} is {_words(*ours)} in loader 0 of the MixedLoader, "
                    f"and {_words(*theirs)} in loader {index}. Give their buffers one schema."
                )
    return {name: _join([part[name] for part in parts], prefix + name) for name in first}


def _join(columns: list[Any], name: str) -> Any:
    first = columns[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(columns)
    if isinstance(first, Ragged):
        zero = torch.zeros(1, dtype=torch.int64)
        lengths = torch.cat([zero, *(column.lengths for column in columns)])
        return Ragged(torch.cat([column.values for column in columns]), lengths.cumsum(0))
    if isinstance(first, list):
        return [value for column in columns for value in column]
    return _join_fields(columns, f"{name}.")


def _kind(column: Any) -> tuple[Any, tuple[int | None, ...] | None]:
    """Return what must agree: `torch.cat` would quietly convert a dtype that does not."""
    if isinstance(column, torch.Tensor):
        return column.dtype, column.shape[1:]
    if isinstance(column, Ragged):
        return column.values.dtype, (None, *column.values.shape[1:])
    if isinstance(column, list):
        return type(column[0]).__name__, None
    return "missing" if column is None else "nested", None


def _words(kind: Any, shape: tuple[int | None, ...] | None) -> str:
    name = str(kind).removeprefix("torch.")
    return name if shape is None else f"{name} of shape {tuple(shape)}"
