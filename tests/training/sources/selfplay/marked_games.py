"""One-move games whose move says which file a sampled row came from."""

import numpy as np

from training.sources.selfplay import SelfPlayLoader

SIZE = 5
# One point from each class that the symmetries keep apart, and the pass.
_POINTS = ["aa", "ba", "ca", "bb", "cb", "cc", ""]
_MARKS = {(0, 0): 0, (0, 1): 1, (0, 2): 2, (1, 1): 3, (1, 2): 4, (2, 2): 5}


def games(mark, count=1, result="RE[B+1]"):
    return f"(;GM[1]SZ[{SIZE}]{result};B[{_POINTS[mark]}])\n" * count


def write(folder, iteration, mark, *, node=0, count=1):
    (folder / f"iter-{iteration}-{node}.sgf").write_text(games(mark, count))


def marks(batches):
    moves = np.concatenate([batch["policy"].argmax(1) for batch in batches])
    return {_mark(int(move)) for move in moves}


def _mark(move):
    if move == SIZE * SIZE:
        return 6
    return _MARKS[tuple(sorted(min(x, SIZE - 1 - x) for x in divmod(move, SIZE)))]


def loader_for(folder, **options):
    defaults = {"board_size": SIZE, "batch_size": 64, "batches": 3, "moves_per_iter": 10}
    return SelfPlayLoader(folder, **defaults | options)


async def one_pass(loader):
    return [batch async for batch in loader]


def logged(caplog, event):
    return [record.fields for record in caplog.records if getattr(record, "event", "") == event]
