import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.training.sources.selfplay.rules_oracle import Oracle, eight_ways
from training.sources.selfplay._window import Block, PositionWindow

KEYS = ("planes", "policy", "value", "value_weight")


def record(size, moves, **fields):
    defaults = {
        "colors": [(-1) ** index for index in range(len(moves))],
        "winner": 1,
        "_visit_offsets": [0] * (len(moves) + 1),
    }
    empty = ("_setup_before", "_setup_points", "_setup_colors", "_visit_moves", "_visit_counts")
    return SimpleNamespace(size=size, moves=moves, **dict.fromkeys(empty, ()) | defaults | fields)


def key(*sample):
    return b"".join(np.asarray(part, np.float32).tobytes() for part in sample)


def random_game(rng, size, length, winner):
    """A record with set-up, passes and repeated colours, and every sample that it can give."""
    points, oracle, samples = size * size, Oracle(size), set()
    game = record(size, [], colors=[], winner=winner, _visit_offsets=[0])
    for index in range(length):
        if index in (0, 9):
            changed = rng.sample(range(points), points // 2)
            oracle.set_up(changed[::3], changed[1::3], changed[2::3])
            game._setup_before += (index,) * len(changed)
            game._setup_points += tuple(changed)
            game._setup_colors += ((1, -1, 0) * points)[: len(changed)]
        colour, empty = rng.choice([1, -1]), np.flatnonzero(oracle.stones() == 0).tolist()
        move = points if rng.random() < 0.1 else rng.choice([*empty, points])
        # Shares in eighths are exact, so that samples can be compared bit for bit.
        counts = rng.choice([(), (0,), (7,), (3, 1), (0.5, 2.5, 0, 1)])
        visited = tuple(rng.choice([move, points, rng.randrange(points)]) for _ in counts)
        policy = np.zeros(points + 1)
        np.add.at(policy, list(visited), counts)
        policy[move] += not policy.any()
        policy /= policy.sum()
        grids = eight_ways(policy[:-1].reshape(size, size))
        for planes, grid in zip(eight_ways(oracle.planes(colour)), grids, strict=True):
            samples.add(key(planes, grid, policy[-1], (winner or 0) * colour, winner is not None))
        oracle.play(colour, move)
        game.colors.append(colour)
        game.moves.append(move)
        game._visit_moves += visited
        game._visit_counts += counts
        game._visit_offsets.append(len(game._visit_moves))
    return game, samples


@pytest.mark.parametrize("size", [2, 3, 5, 8, 9, 19, 25])
def test_samples_are_exactly_the_oracles_under_all_eight_symmetries(size):
    rng = random.Random(size)
    shapes = [(14, 1), (3, None), (0, 1), (1, 0), (11, -1)]
    games, expected = zip(*(random_game(rng, size, *shape) for shape in shapes), strict=True)
    window = PositionWindow([Block(size, games[:2]), Block(size, []), Block(size, iter(games[2:]))])
    drawn = set()
    for seed in range(25):
        batch = window.sample(100, seed)
        drawn.update(map(key, *(batch[name] for name in KEYS)))
    assert len(window) == 29
    assert drawn == set().union(*expected)


def test_positions_are_uniform_over_unequal_games_and_blocks():
    def passes(first, length):
        """A game whose positions are numbered by the share of visits that the pass gets."""
        counts = [[number, 128 - number] for number in range(first, first + length)]
        visits = {"_visit_moves": [4, 0] * length, "_visit_counts": np.ravel(counts)}
        return record(2, [4] * length, _visit_offsets=range(0, 2 * length + 1, 2), **visits)

    games = [[passes(0, 1)], [passes(1, 60), passes(61, 2)], [passes(63, 7)], [passes(70, 1)]]
    window = PositionWindow(Block(2, each) for each in games)
    policy = np.concatenate([window.sample(20, seed)["policy"] for seed in range(1000)])
    cells = (policy[:, 4] * 128).astype(int) * 4 + policy[:, :4].argmax(1)
    assert chisquare(np.bincount(cells, minlength=71 * 4)).pvalue > 0.001


def test_the_seed_alone_decides_a_batch_on_any_thread():
    window = PositionWindow([Block(9, [record(9, range(40))])])
    seeds = [0, 1, 2**32, 2**64 - 1]

    def draw(seed):
        return key(*window.sample(64, seed).values())

    alone = [draw(seed) for seed in seeds]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, seeds * 8)) == alone * 8
    assert len(set(alone)) == len(seeds)


def test_a_default_window_fits_in_two_gigabytes():
    visits = {"_visit_moves": [*range(20)] * 50, "_visit_counts": [1] * 1000}
    block = Block(9, [record(9, range(50), _visit_offsets=range(0, 1001, 20), **visits)] * 200)
    assert (block.games, len(block)) == (200, 10_000)
    assert PositionWindow([block] * 600).nbytes == 600 * block.nbytes < 2e9


def visits(offsets, moves, counts):
    return {"_visit_offsets": offsets, "_visit_moves": moves, "_visit_counts": counts}


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (record(3, [0, 0]), "move 2 is onto a stone"),
        (record(3, [10]), "move 1 is off the board"),
        (record(4, [0]), "size 4, not 3"),
        (record(3, [0], winner=2), "winner is 2"),
        (record(3, [0], colors=[]), "do not agree in length"),
        (record(3, [0], _setup_before=[0], _setup_points=[9], _setup_colors=[1]), "set-up off"),
        (record(3, [0], **visits([0, 1], [10], [1])), "visits off the board"),
        (record(3, [0], **visits([0, 2], [1], [1])), "out of order"),
        (record(3, [0, 1], **visits([0, 1, 0], [1], [1])), "out of order"),
        (record(3, [0], **visits([0, 1], [1], [-1])), "count of -1"),
        (record(3, [0], **visits([0, 1], [1], [np.nan])), "count of nan"),
    ],
)
def test_a_bad_game_is_refused_by_its_number(game, message):
    with pytest.raises(ValueError, match=f"game 2: .*{message}"):
        Block(3, [record(3, [0]), game])


def test_a_window_needs_positions_of_one_size():
    with pytest.raises(ValueError, match="no positions"):
        PositionWindow([Block(3, [record(3, [])])])
    with pytest.raises(ValueError, match="cannot mix sizes 3 and 4"):
        PositionWindow([Block(size, [record(size, [0])]) for size in (3, 4)])
