"""Training batches from a window of 9x9 Go games, on one thread."""

import importlib
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness import Corrupt, seconds_per_call
from bench.replay.memory import resident_bytes
from training.sources.selfplay._board import Board
from training.sources.selfplay._sgf import Game, format_game, read_games
from training.sources.selfplay._window import Block, PositionWindow

sgfmill_boards = importlib.import_module("sgfmill.boards")  # which has no types

SIZE, POINTS, GAME_MOVES, VISITED, BATCH_SIZE = 9, 81, 75, 20, 256
DISTINCT_GAMES = 40  # An iteration repeats them, but each repeat is read and stored separately.
FIELDS = ("planes", "policy", "value")

Arrays = tuple[NDArray[Any], ...]  # the fields of a sample, or of a batch
Rounds = Iterator[Callable[[float], float]]


def random_record(rng: random.Random) -> str:
    board, moves, visits = Board(SIZE), [], np.zeros((GAME_MOVES, POINTS + 1), int)
    for row in visits:
        moves.append(rng.choice(board.legal().nonzero()[0]))
        board.play(moves[-1])
        row[rng.sample(range(POINTS + 1), VISITED)] = rng.choices(range(1, 40), k=VISITED)
    values = [rng.uniform(-1, 1) for _ in moves]
    return format_game(SIZE, 7.5, moves, result=rng.choice([1, -1]), visits=visits, values=values)


@contextmanager
def saved(moves: int) -> Iterator[Path]:
    rng = random.Random(0)
    records = [random_record(rng) for _ in range(DISTINCT_GAMES)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "iter-0-0.sgf")
        path.write_text("".join(records[n % DISTINCT_GAMES] for n in range(moves // GAME_MOVES)))
        yield path


def distinct_games() -> list[Game]:
    with saved(DISTINCT_GAMES * GAME_MOVES) as path:
        return read_games(path)


def replayed(game: Game, first: int, last: int) -> list[NDArray[Any]]:
    """The boards before moves `first` to `last`, by sgfmill."""
    board, boards, colours = sgfmill_boards.Board(SIZE), [], {"b": 1, "w": -1, None: 0}
    for index, move in enumerate(game.moves[: last + 1].tolist()):
        if index >= first:
            boards.append(np.array([[colours[each] for each in row] for row in board.board]))
        if index < last and move < POINTS:
            board.play(*divmod(move, SIZE), "b" if game.colors[index] == 1 else "w")
    return boards


def plain_sample(game: Game, index: int, boards: list[NDArray[Any]]) -> Arrays:
    mover, history = int(game.colors[index]), np.array(boards[:-9:-1])
    planes, policy = np.zeros((18, SIZE, SIZE), np.float32), np.zeros(POINTS + 1, np.float32)
    planes[0 : 2 * len(history) : 2] = history == mover
    planes[1 : 2 * len(history) : 2] = history == -mover
    planes[16 if mover == 1 else 17] = 1
    visits = slice(*game._visit_offsets[index : index + 2])
    counts = game._visit_counts[visits].astype(float)
    policy[game._visit_moves[visits]] = counts / counts.sum()
    return planes, policy, np.array((game.winner or 0) * mover, np.float32)


def turned(sample: Arrays, symmetry: int) -> Arrays:
    def turn(array: NDArray[Any]) -> NDArray[Any]:
        return np.rot90(array[..., ::-1] if symmetry >= 4 else array, symmetry, (-2, -1))

    planes, policy, value = sample
    return turn(planes), np.append(turn(policy[:-1].reshape(SIZE, SIZE)), policy[-1]), value


def all_samples(games: list[Game]) -> Iterator[Arrays]:
    for game in games:
        boards = replayed(game, 0, GAME_MOVES - 1)
        yield from (plain_sample(game, index, boards[: index + 1]) for index in range(GAME_MOVES))


def stacked(samples: list[Arrays]) -> Arrays:
    return tuple(np.stack(field) for field in zip(*samples, strict=True))


def checker(games: list[Game]) -> Callable[[Arrays], None]:
    def digest(sample: Arrays) -> int:
        return hash(b"".join(field.tobytes() for field in sample))

    true = set(map(digest, all_samples(games)))

    def check(batch: Arrays) -> None:
        samples = list(zip(*batch, strict=True))
        if not all(any(digest(turned(each, way)) in true for way in range(8)) for each in samples):
            raise Corrupt("a sample is not a position of the games, under any symmetry")
        if len(samples) != BATCH_SIZE or len(set(map(digest, samples))) < BATCH_SIZE * 0.8:
            raise Corrupt("a batch has too few distinct samples")

    return check


def filled(games: list[Game], iterations: int, moves: int) -> PositionWindow:
    iteration = [games[number % len(games)] for number in range(moves // GAME_MOVES)]
    return PositionWindow(Block(SIZE, iteration) for _ in range(iterations))


def sampler(window: PositionWindow) -> Callable[[], Arrays]:
    seeds = count()
    return lambda: tuple(map(window.sample(BATCH_SIZE, next(seeds)).__getitem__, FIELDS))


def sgfmill_sampler(games: list[Game]) -> Callable[[], Arrays]:
    rng = random.Random(0)

    def sample() -> Arrays:
        game, index = rng.choice(games), rng.randrange(GAME_MOVES)
        return turned(plain_sample(game, index, replayed(game, index - 7, index)), rng.randrange(8))

    return lambda: stacked([sample() for _ in range(BATCH_SIZE)])


def copying_sampler(games: list[Game]) -> Callable[[], Arrays]:
    """A ceiling: no symmetry, and only the distinct games, since a whole window would be 37 GB."""
    fields, rng = stacked(list(all_samples(games))), np.random.default_rng(0)

    def draw() -> Arrays:
        rows = rng.integers(len(fields[0]), size=BATCH_SIZE)
        return tuple(field.take(rows, axis=0) for field in fields)

    return draw


@contextmanager
def batches(source: str, iterations: int, moves: int) -> Rounds:
    games = distinct_games()
    check = checker(games)
    if source == "training":
        draw = sampler(filled(games, iterations, moves))
    else:
        draw = {"sgfmill + NumPy": sgfmill_sampler, "ready-made": copying_sampler}[source](games)

    def run_round(seconds: float) -> float:
        check(draw())
        return BATCH_SIZE / seconds_per_call(draw, seconds)

    yield run_round


@contextmanager
def memory(iterations: int, moves: int) -> Rounds:
    games = distinct_games()
    check = checker(games)
    before = resident_bytes()
    window = filled(games, iterations, moves)

    def run_round(seconds: float) -> float:
        check(sampler(window)())
        return resident_bytes() - before

    yield run_round


@contextmanager
def loading(iterations: int, moves: int) -> Rounds:
    check = checker(distinct_games())

    def run_round(seconds: float) -> float:
        start = perf_counter()
        window = PositionWindow([Block(SIZE, read_games(path))])
        elapsed = perf_counter() - start
        if len(window) != moves:
            raise Corrupt(f"{len(window)} of {moves} positions were loaded")
        check(sampler(window)())
        return elapsed * iterations

    with saved(moves) as path:
        yield run_round
