"""Requests for rows, windows and groups, which tables and clients check and answer alike."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from aionet._internal import check_count
from rbcore import Batch
from rbcore._buffer import ArrayBuffer
from rbcore._core import Core, check_key, weigh
from rbcore._rows.portable import from_portable
from rbcore.service._table.changes import Change, Ids, Take

Key = str | tuple[str, ...] | None
# Columns, ids, and the streams of steps.
Scanned = tuple[dict[str, Any], Ids, Ids | None]
# Columns, ids, the masses that weights come from (None if all are 1), and the mask of windows.
Drawn = tuple[dict[str, Any], Ids, NDArray[Any] | None, NDArray[np.bool_] | None]


class Draw(msgspec.Struct, frozen=True, gc=False):
    """A request for `count` rows. Its subclasses ask for as many windows or groups.

    Whatever it asks for, the answer is a list of `Drawn`, with one item unless they are groups.
    """

    operation: ClassVar[str] = "sample"

    count: int
    replace: bool

    @classmethod
    def of(cls, batch_size: Any, replace: Any) -> Self:
        return cls(check_count("batch_size", batch_size), bool(replace))

    def args(self) -> tuple[Any, ...]:
        """What `of` takes, which is also how the request travels."""
        return self.count, self.replace

    def __str__(self) -> str:
        return f"{self.count} rows"

    @property
    def rows(self) -> int:
        """How many rows the limiter must allow first."""
        return self.count

    @property
    def size(self) -> int:
        """How many rows its batch has room for, as far as that is known."""
        return self.count

    @property
    def is_released(self) -> bool:
        """Whether a server of the first release knows it."""
        return True

    @property
    def least(self) -> int:
        """The fewest rows that it can turn out to have."""
        return self.count

    def check(self, buffer: ArrayBuffer) -> None:
        """Refuse it, if the buffer could never give it. This takes no lock."""
        self._check_capacity(buffer, distinct=1 if self.replace else self.count)

    @property
    def index(self) -> tuple[Key, int, bool, int] | None:
        """The index that it needs, if any, as `Core.build_index` takes it."""
        return None

    def is_possible(self, core: Core) -> bool:
        return core.can_sample(self.count, self.replace)

    def choose(self, core: Core, most_bytes: int = sys.maxsize) -> list[Drawn]:
        """Draw it, without counting any row as used."""
        return [core.sample(self.count, self.replace, most_bytes=most_bytes)]

    def ids_in(self, drawn: list[Drawn]) -> Ids:
        return drawn[0][1]

    def lease(self, ids: Ids, drawn: bool) -> Change:
        """Return the change that gives a queue's rows to whoever asked."""
        return Take(ids, drawn)

    def batches(self, drawn: list[Drawn], beta: float) -> list[Batch]:
        ((columns, ids, masses, mask),) = drawn
        weights = _ones(len(ids)) if masses is None else _weights(masses, beta)
        return [Batch(from_portable(columns), ids, weights, mask)]

    def _check_capacity(self, buffer: ArrayBuffer, distinct: int) -> None:
        if distinct > buffer.capacity:
            given = "" if self.replace else "with replace=False, "
            cause = f"{given}that takes {distinct} different rows"
        elif buffer.max_uses is not None and self.least > buffer.max_uses * buffer.capacity:
            cause = f"it has max_uses={buffer.max_uses}"
        else:
            return
        raise ValueError(
            f"a buffer of capacity {buffer.capacity} can never give {self}: {cause}. "
            "Draw smaller batches, or use a larger buffer."
        )


class TakeRequest(Draw, frozen=True):
    """A client's `take`. The table makes a draw of its own from these arguments."""

    max_tokens: int | None
    missing: str | None

    @classmethod
    def of(cls, batch_size: Any, max_tokens: Any = None, missing: Any = None) -> Self:
        tokens = None if max_tokens is None else check_count("max_tokens", max_tokens)
        return cls(check_count("batch_size", batch_size), False, tokens, check_missing(missing))

    def __str__(self) -> str:
        return f"{self.count} rows" + (f" that lack {self.missing!r}" if self.missing else "")


def check_missing(missing: Any) -> str | None:
    if not (missing is None or isinstance(missing, str)):
        raise TypeError(f"missing must be the name of one late field, not {missing!r:.100}.")
    return None if missing is None else str(missing)


class WindowDraw(Draw, frozen=True):
    operation: ClassVar[str] = "sample_windows"

    length: int
    by: Key
    pad: bool
    stride: int
    burn_in: int

    @classmethod
    def of(  # type: ignore[override]
        cls,
        batch_size: Any,
        length: Any,
        by: Any,
        pad: Any,
        replace: Any,
        stride: Any = 1,
        burn_in: Any = 0,
    ) -> Self:
        count, length = check_count("batch_size", batch_size), check_count("length", length)
        stride, burn_in = check_count("stride", stride), check_count("burn_in", burn_in, least=0)
        key = None if by is None else check_key(by)
        return cls(count, bool(replace), length, key, bool(pad), stride, burn_in)

    @property
    def is_released(self) -> bool:
        return self.by is not None and (self.stride, self.burn_in) == (1, 0)

    @property
    def size(self) -> int:
        return self.count * (self.burn_in + self.length)

    def args(self) -> tuple[Any, ...]:
        args = self.count, self.length, self.by, self.pad, self.replace
        return args if self.is_released else (*args, self.stride, self.burn_in)

    def __str__(self) -> str:
        return f"{self.count} windows of {self.length}" + (f" by {self.by!r}" if self.by else "")

    @property
    def rows(self) -> int:
        return self.count * self.length

    @property
    def least(self) -> int:
        return self.count if self.pad else self.rows

    def check(self, buffer: ArrayBuffer) -> None:
        buffer._core.check_groups(self.by)
        shortest = 1 if self.pad else self.length
        self._check_capacity(buffer, shortest + (0 if self.replace else self.count - 1))

    @property
    def index(self) -> tuple[Key, int, bool, int]:
        return self.by, self.length, self.pad, self.stride

    def is_possible(self, core: Core) -> bool:
        return core.can_sample_windows(*self.args())

    def choose(self, core: Core, most_bytes: int = sys.maxsize) -> list[Drawn]:
        return [core.sample_windows(*self.args(), most_bytes=most_bytes)]

    def ids_in(self, drawn: list[Drawn]) -> Ids:
        ids = drawn[0][1][:, self.burn_in :]
        return ids[ids >= 0]


class GroupDraw(Draw, frozen=True):
    operation: ClassVar[str] = "sample_groups"

    by: Key

    @classmethod
    def of(cls, count: Any, by: Any, replace: Any) -> Self:  # type: ignore[override]
        return cls(check_count("count", count), bool(replace), check_key(by))

    def args(self) -> tuple[Any, ...]:
        return self.count, self.by, self.replace

    def __str__(self) -> str:
        return f"{self.count} groups by {self.by!r}"

    def check(self, buffer: ArrayBuffer) -> None:
        buffer._core.check_groups(self.by, True)
        Draw.check(self, buffer)

    @property
    def index(self) -> tuple[Key, int, bool, int]:
        return self.by, 0, False, 1

    def is_possible(self, core: Core) -> bool:
        return core.can_sample_groups(*self.args())

    def choose(self, core: Core, most_bytes: int = sys.maxsize) -> list[Drawn]:
        return core.sample_groups(*self.args(), most_bytes=most_bytes)

    def ids_in(self, drawn: list[Drawn]) -> Ids:
        return np.concatenate([group[1] for group in drawn])

    def batches(self, drawn: list[Drawn], beta: float) -> list[Batch]:
        masses = np.array([1.0 if group[2] is None else group[2][0] for group in drawn])
        weights = _weights(masses, beta)
        return [
            Batch(from_portable(columns), ids, np.full(len(ids), weight, np.float32))
            for (columns, ids, _, _), weight in zip(drawn, weights, strict=True)
        ]


DRAWS: dict[str, type[Draw]] = {kind.operation: kind for kind in (Draw, WindowDraw, GroupDraw)}


def _ones(count: int) -> NDArray[np.float32]:
    ones = np.empty(count, np.float32)  # np.ones takes three times as long
    ones.fill(1)
    return ones


async def scanned(
    ids: Ids, batch_size: int, read: Callable[[Ids], Awaitable[Scanned]]
) -> AsyncIterator[Batch]:
    """Yield what `read` gives of these rows, a batch at a time."""
    for start in range(0, len(ids), batch_size):
        columns, held, streams = await read(ids[start : start + batch_size])
        if len(held):
            yield Batch(
                from_portable(columns), held, np.ones(len(held), np.float32), streams=streams
            )


def _weights(masses: NDArray[Any], beta: float) -> NDArray[np.float32]:
    if masses.dtype == np.float64:
        return weigh(masses, beta)
    # In place of masses, a server of the first release gives its weights for a beta of 1.
    weights: NDArray[np.float32] = (masses / masses.max()) ** np.float32(beta)
    return weights
