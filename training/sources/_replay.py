"""Batches from a replay buffer, a table or a client, with priorities going back."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from training._errors import SetupError, SetupTypeError, whole_number

if TYPE_CHECKING:
    from rbcore import Batch, ReplayBuffer, TransitionBuffer
    from rbcore.service import ReplayClient, Table


class ReplayBatch(dict[str, Any]):
    """The fields of the drawn rows, as CPU tensors. Nested fields are nested dicts."""

    ids: NDArray[np.int64]
    weights: torch.Tensor
    """Each row's importance weight."""


class ReplayLoader:
    """Draws `batches` batches an epoch. A step's `"priorities"` output goes back to the source.

    A table or a client is waited for as long as its limiter says, until the run is stopped or
    cancelled. A bare buffer is drawn from just before each step, so that a seeded run repeats
    exactly; it raises `rbcore.NotEnoughData` while it is empty.

    Args:
        source: a buffer, a `Table` or a `ReplayClient`.
        table: the table's name, for a client.
        beta: the exponent of the importance weights, or a function that gives it from the
            number of batches before this one. Each earlier epoch counts as `batches`.

    Raises:
        SetupError: the arguments do not fit together.
    """

    def __init__(
        self,
        source: "ReplayBuffer | TransitionBuffer | Table | ReplayClient",
        batch_size: int,
        *,
        batches: int,
        table: str | None = None,
        beta: float | Callable[[int], float] = 0.4,
    ) -> None:
        kind = type(source).__name__
        if not (hasattr(source, "sample") and hasattr(source, "update_priorities")):
            raise SetupTypeError(
                f"source must be a buffer, a Table or a ReplayClient, not a {kind}."
            )
        is_client = hasattr(source, "latest")
        if is_client and table is None:
            raise SetupError(f"a {kind} serves several tables: name one with table=.")
        if table is not None and not is_client:
            raise SetupError(f"table= is for a client, and the source is a {kind}. Leave it out.")
        self._source: Any = source
        self._table = () if table is None else (table,)
        self._batch_size = whole_number("batch_size", batch_size, least=1)
        self._batches = whole_number("batches", batches, least=1)
        self._beta = beta
        self._drawn = 0
        self._in_memory = not inspect.iscoroutinefunction(source.sample)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[ReplayBatch]:
        if not self._in_memory:
            raise TypeError("a table or a client has to be awaited: use `async for`.")
        return (_as_batch(self._sample()) for _ in range(self._batches))

    async def __aiter__(self) -> AsyncIterator[ReplayBatch]:
        """Yield one epoch's batches. It raises and cancels as the source's `sample` does."""
        for _ in range(self._batches):
            if self._in_memory:
                await asyncio.sleep(0)
                yield _as_batch(self._sample())
            else:
                yield _as_batch(await self._sample())

    def set_epoch(self, epoch: int) -> None:
        """Put the schedule of `beta` at the start of an epoch, counted from 1."""
        self._drawn = (epoch - 1) * self._batches

    def _sample(self) -> Any:
        beta = self._beta(self._drawn) if callable(self._beta) else self._beta
        self._drawn += 1
        return self._source.sample(*self._table, self._batch_size, beta=beta)

    def _write_back(self, batch: ReplayBatch, priorities: NDArray[np.float64]) -> Any:
        rows = len(batch.ids)
        if priorities.shape not in ((rows,), (rows, 1)):
            raise SetupError(
                f'"priorities" has shape {priorities.shape}, but the batch has {rows} rows. '
                "Return one for each row."
            )
        return self._source.update_priorities(*self._table, batch.ids, priorities.reshape(rows))


def _as_batch(drawn: "Batch") -> ReplayBatch:
    batch = ReplayBatch(_as_tensors(drawn))
    batch.ids = drawn.ids
    batch.weights = torch.from_numpy(drawn.weights)
    return batch


def _as_tensors(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else _as_tensors(value)
        for name, value in fields.items()
    }
