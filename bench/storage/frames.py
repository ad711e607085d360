"""The memory and the sampling time of Atari steps, as the mean over some games."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from bench.harness import Corrupt, seconds_per_call
from bench.replay.memory import resident_bytes
from bench.storage.games import Game

Rounds = Iterator[Callable[[float], Mapping[str, float]]]

BATCH_SIZE = 32
CHECKED_BATCHES = 4


@contextmanager
def memory(
    kind: str, options: Mapping[str, Any], games: Sequence[str], recorded: int, capacity: int
) -> Rounds:
    """Report the resident bytes that each step of a full buffer costs."""

    def bytes_a_step(name: str) -> float:
        game, make = Game(name, recorded, capacity), _find(kind)
        before = resident_bytes()
        buffer = make(game, **options)
        check_stacks(buffer, game)
        return (resident_bytes() - before) / capacity

    figures = _with_mean({name: bytes_a_step(name) for name in games})
    yield lambda seconds: figures


@contextmanager
def sample(kind: str, options: Mapping[str, Any], games: Sequence[str], recorded: int) -> Rounds:
    """Draw uniform batches of stacked transitions from a full buffer of each game."""
    played = {name: Game(name, recorded, recorded) for name in games}
    buffers = {name: _find(kind)(game, **options) for name, game in played.items()}

    def run_round(seconds: float) -> Mapping[str, float]:
        times = {}
        for name, buffer in buffers.items():
            times[name] = seconds_per_call(buffer.sampler(BATCH_SIZE), seconds / len(games))
            check_stacks(buffer, played[name])
        return _with_mean(times)

    yield run_round


def check_stacks(buffer: Any, game: Game) -> None:
    """Require true transitions from all over the buffer, in batches that later draws leave be."""
    draw = buffer.sampler(BATCH_SIZE)
    batches = [draw() for _ in range(CHECKED_BATCHES)]
    numbers = [n for batch in batches for n in game.check(buffer.columns(batch), BATCH_SIZE)]
    if len({4 * number // game.capacity for number in numbers}) < 4:
        raise Corrupt("a quarter of the buffer is never drawn")


def _find(kind: str) -> Any:
    return pkgutil.resolve_name(f"bench.storage.libraries.{kind}")


def _with_mean(figures: Mapping[str, float]) -> dict[str, float]:
    return {"value": fmean(figures.values()), **figures}
