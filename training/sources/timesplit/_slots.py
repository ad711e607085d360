"""Rows of slots: parsed from MultiSlot text in blocks, and cut into batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from training.sources.timesplit._parser import LineScanner

MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """One feature of many rows. Row `i` is `values[offsets[i] : offsets[i + 1]]`.

    `values` is uint64 or float32. `offsets` is int64, starts at 0, and has one entry more than
    there are rows, as `EmbeddingBag(include_last_offset=True)` takes it.
    """

    values: NDArray[Any]
    offsets: NDArray[np.int64]


class SlotBatch(Mapping[str, Slot]):
    """The slots of `rows` rows, by name."""

    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self._slots = dict(slots)
        self.rows = len(next(iter(slots.values())).offsets) - 1

    def __getitem__(self, name: str) -> Slot:
        return self._slots[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return f"<SlotBatch: {self.rows} rows of {len(self)} slots>"

    def _slice(self, start: int, stop: int) -> "SlotBatch":
        """Return the rows `[start:stop]`. Their values are views of this batch's."""
        start, stop, _ = slice(start, stop).indices(self.rows)
        stop = max(start, stop)
        return SlotBatch({name: _cut(slot, start, stop) for name, slot in self._slots.items()})


def _cut(slot: Slot, start: int, stop: int) -> Slot:
    offsets = slot.offsets[start : stop + 1]
    first = offsets.item(0)
    return Slot(slot.values[first : offsets.item(-1)], offsets - first)


def concatenate(blocks: Sequence[SlotBatch]) -> SlotBatch:
    """Join one or more blocks that have the same slots."""
    if len(blocks) == 1:
        return blocks[0]
    return SlotBatch({name: _join([block[name] for block in blocks]) for name in blocks[0]})


def _join(parts: Sequence[Slot]) -> Slot:
    offsets, total = [parts[0].offsets], len(parts[0].values)
    for part in parts[1:]:
        offsets.append(part.offsets[1:] + total)
        total += len(part.values)
    return Slot(np.concatenate([part.values for part in parts]), np.concatenate(offsets))


class Batcher:
    """Cuts blocks of any size into batches. Only a batch that spans blocks is copied."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._parts: list[SlotBatch] = []
        self._rows = 0

    def add(self, block: SlotBatch) -> Iterator[SlotBatch]:
        """Yield the batches that `block` fills. Take them all before adding another."""
        start = 0
        while start < block.rows:
            part = block._slice(start, start + self._batch_size - self._rows)
            self._parts.append(part)
            self._rows += part.rows
            start += part.rows
            if self._rows == self._batch_size:
                yield self._take()

    def finish(self) -> SlotBatch | None:
        """Return the last, short batch, if any rows are left."""
        return self._take() if self._parts else None

    def _take(self) -> SlotBatch:
        parts, self._parts, self._rows = self._parts, [], 0
        return concatenate(parts)


class SlotParser:
    """Parses one file. `slots` maps each name, in the file's order, to "uint64" or "float".

    Once a line is refused, every method raises its `SlotFormatError`.
    """

    def __init__(self, slots: Mapping[str, str], *, max_line_bytes: int = MAX_LINE_BYTES) -> None:
        if not slots:
            raise ValueError("no slots are declared. Name each slot of a line, in order.")
        for name, dtype in slots.items():
            if dtype not in ("uint64", "float"):
                raise ValueError(f"slot {name!r} has dtype {dtype!r}. Use 'uint64' or 'float'.")
        self._names = tuple(slots)
        is_float = tuple(dtype == "float" for dtype in slots.values())
        self._scanner = LineScanner(self._names, is_float, max_line_bytes)

    @property
    def rows(self) -> int:
        """How many rows are parsed and not yet taken."""
        return self._scanner.rows

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        """Parse the file's next bytes, which may end anywhere, without holding the GIL."""
        self._scanner.feed(data)

    def finish(self) -> None:
        """Parse the last line, if it has no newline."""
        self._scanner.feed(b"\n")

    def take(self) -> SlotBatch:
        """Hand over the rows parsed since the last call."""
        columns = zip(self._names, self._scanner.take(), strict=True)
        return SlotBatch({name: Slot(*arrays) for name, arrays in columns})
