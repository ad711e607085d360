"""Timing a loop's steps, and checking that it learns exactly what the bare loop learns."""

import importlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import nn

from bench.harness import Corrupt
from bench.runner.loops import bare
from bench.runner.workload import make_loader, make_model

STEPS = 50

Train = Callable[[nn.Module, Any], tuple[float, float]]


class Epochs:
    """Trains the same first epoch again and again."""

    def __init__(self, width: int, rows: int) -> None:
        torch.set_num_threads(1)
        self._width = width
        self._expected = make_model(width)
        self._loss, _ = bare.train(self._expected, make_loader("list", STEPS, rows))

    def seconds_a_step(self, train: Train, loader: Any) -> float:
        model = make_model(self._width)
        loss, seconds = train(model, loader)
        if not all(map(torch.equal, model.parameters(), self._expected.parameters())):
            raise Corrupt("the weights differ from the bare loop's")
        if not math.isclose(loss, self._loss, rel_tol=1e-12):
            raise Corrupt(f"the mean loss is {loss}, and the bare loop's is {self._loss}")
        return seconds / STEPS


@contextmanager
def step_time(loop: str, loader: str, width: int, rows: int) -> Iterator[Callable[[float], float]]:
    train, epochs = importlib.import_module(loop).train, Epochs(width, rows)
    batches = make_loader(loader, STEPS, rows)

    def run_round(seconds: float) -> float:
        return median(epochs.seconds_a_step(train, batches) for _ in _for_about(seconds))

    yield run_round


@contextmanager
def overhead(loop: str, width: int, rows: int) -> Iterator[Callable[[float], dict[str, float]]]:
    """Give a step's time, and its excess over the bare loop's in the same process."""
    train, epochs = importlib.import_module(loop).train, Epochs(width, rows)
    batches = make_loader("list", STEPS, rows)

    def run_round(seconds: float) -> dict[str, float]:
        pairs = [
            (epochs.seconds_a_step(train, batches), epochs.seconds_a_step(bare.train, batches))
            for _ in _for_about(seconds)
        ]
        return {
            "value": median(own for own, _ in pairs),
            "overhead": median(own - base for own, base in pairs),
        }

    yield run_round


def _for_about(seconds: float) -> Iterator[None]:
    end = perf_counter() + seconds
    yield
    while perf_counter() < end:
        yield
