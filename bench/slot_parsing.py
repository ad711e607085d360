"""Parsing click logs from memory into arrays, on one thread."""

import importlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import Corrupt, seconds_per_call

Row = list[list[Any]]  # the values of each slot
Column = tuple[NDArray[Any], NDArray[Any]]  # values and offsets
# The timed call, and an untimed one that puts its result in the form that is checked.
Reader = tuple[Callable[[], Any], Callable[[Any], list[Column]]]

DENSE = 13
SLOTS = {"click": "uint64", **{str(slot): "uint64" for slot in range(1, 27)}, "dense": "float"}
DTYPES = [np.float32 if kind == "float" else np.uint64 for kind in SLOTS.values()]


def make_rows(count: int, ids_below: int, most_ids: int) -> list[Row]:
    """Rows shaped like Criteo's: a label, 26 sparse slots, and 13 floats of mixed lengths."""
    rng = random.Random(0)

    def ids() -> list[int]:
        return [rng.randrange(ids_below) for _ in range(rng.randint(1, most_ids))]

    def floats() -> list[float]:
        return [round(rng.random(), rng.choice([1, 3, 6, 12])) for _ in range(DENSE)]

    return [[[rng.randrange(2)], *(ids() for _ in range(26)), floats()] for _ in range(count)]


def multislot(rows: list[Row]) -> bytes:
    lines = (" ".join(str(token) for slot in row for token in (len(slot), *slot)) for row in rows)
    return "\n".join([*lines, ""]).encode()


def ours(rows: list[Row]) -> Reader:
    from training.sources.timesplit._slots import SlotBatch, SlotParser

    text = multislot(rows)

    def parse() -> SlotBatch:
        parser = SlotParser(SLOTS)
        parser.feed(text)
        parser.finish()
        return parser.take()

    return parse, lambda batch: [(slot.values, slot.offsets) for slot in batch.values()]


def split(rows: list[Row]) -> Reader:
    text = multislot(rows)

    def parse() -> list[Column]:
        slots: list[tuple[type, list[Any], list[int]]]
        slots = [(float if kind == "float" else int, [], [0]) for kind in SLOTS.values()]
        for line in text.splitlines():
            tokens, end = line.split(), 0
            for convert, values, offsets in slots:
                start = end + 1
                end = start + int(tokens[end])
                for token in tokens[start:end]:
                    values.append(convert(token))
                offsets.append(len(values))
        return [
            (np.array(values, dtype), np.array(offsets, np.int64))
            for (_, values, offsets), dtype in zip(slots, DTYPES, strict=True)
        ]

    return parse, list


def arrow_csv(rows: list[Row]) -> Reader:
    """CSV has no lists, so it gets a column for each value, and no counts to read."""
    pa, csv = importlib.import_module("pyarrow"), importlib.import_module("pyarrow.csv")
    lines = (",".join(map(str, chain(*row))) for row in rows)
    text = pa.py_buffer("\n".join([*lines, ""]).encode())
    kinds = [pa.uint64()] * (len(SLOTS) - 1) + [pa.float32()] * DENSE
    types = {str(number): kind for number, kind in enumerate(kinds)}
    reading = csv.ReadOptions(use_threads=False, column_names=list(types))
    parsing = csv.ParseOptions(quote_char=False)
    converting = csv.ConvertOptions(column_types=types, null_values=[], check_utf8=False)

    def columns(table: Any) -> list[Column]:
        arrays, steps = [each.to_numpy() for each in table.columns], np.arange(len(table) + 1)
        dense = np.column_stack(arrays[-DENSE:]).ravel()
        return [*((ids, steps) for ids in arrays[:-DENSE]), (dense, steps * DENSE)]

    return lambda: csv.read_csv(pa.BufferReader(text), reading, parsing, converting), columns


READERS = {"training": ours, "Python split": split, "pyarrow CSV": arrow_csv}


@contextmanager
def parse(
    reader: str, count: int, ids_below: int, most_ids: int
) -> Iterator[Callable[[float], float]]:
    distinct = make_rows(count // 10, ids_below, most_ids)
    rows = distinct * 10
    call, to_columns = READERS[reader](rows)
    expected = [
        (np.array([*chain(*slot)], dtype), np.array([0, *accumulate(map(len, slot))]))
        for slot, dtype in zip(zip(*rows, strict=True), DTYPES, strict=True)
    ]

    def run_round(seconds: float) -> float:
        for got, wanted in zip(to_columns(call()), expected, strict=True):
            if got[0].dtype != wanted[0].dtype or not all(map(np.array_equal, got, wanted)):
                raise Corrupt("a slot's values or offsets are not those that were written")
        return count / seconds_per_call(call, seconds)

    yield run_round
