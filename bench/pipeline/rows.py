"""The rows that actors send. Each is a function of its number, which is its `reward`."""

import numpy as np

from bench.harness import Corrupt
from bench.replay.rows import EPISODE_ROWS, Columns, Numbers, require_equal, vector_rows
from bench.replay.steps import frames


def vector(numbers: Numbers) -> Columns:
    return {name: column for name, column in vector_rows(numbers).items() if name != "next_obs"}


def atari(numbers: Numbers) -> Columns:
    film = frames(numbers)
    film[:, :-8] = 87  # real frames are mostly background, and Reverb compresses them
    return {
        "obs": film,
        "action": numbers % 18,
        "reward": numbers.astype(np.float32),
        "done": numbers % EPISODE_ROWS == EPISODE_ROWS - 1,
    }


SCHEMAS = {"vector": vector, "atari": atari}


def example(schema: str) -> Columns:
    return {name: column[0] for name, column in SCHEMAS[schema](np.arange(1)).items()}


def checked_numbers(schema: str, batch: Columns, issued: int) -> Numbers:
    """Return the numbers of the rows in `batch`, or raise `Corrupt`."""
    rewards = batch["reward"].ravel()
    if not np.all((rewards >= 0) & (rewards < issued)):
        raise Corrupt("a batch has a row that was never added")
    numbers = rewards.astype(np.int64)
    require_equal(batch, SCHEMAS[schema](numbers))
    return numbers
