"""The win rates of a run's best network, and of its first."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from training._recipes.go.judge import Judge
from training._recipes.go.model import GoNetwork, untrained_network
from training._recipes.go.settings import GoSettings
from training._recipes.policy import read_best_checkpoint


def score_run(
    settings: GoSettings, run_dir: Path, games: int, seed: int | Sequence[int] | None
) -> dict[str, object]:
    """Play `games` new games with each network."""
    weights = read_best_checkpoint(run_dir)["model_state_dict"]
    settings = dataclasses.replace(settings, board_size=math.isqrt(len(weights["policy.bias"]) - 1))
    untrained, best = untrained_network(settings), GoNetwork(settings)
    best.load_state_dict(weights)
    judge = Judge(settings.size, settings.komi, np.random.default_rng(seed))
    win_rate, goal = judge.wins(best.evaluate, games) / games, settings.wanted_rate
    return {
        "win_rate": win_rate,
        "untrained_win_rate": judge.wins(untrained.evaluate, games) / games,
        "games": games,
        "goal": goal,
        "goal_reached": None if goal is None else win_rate >= goal,
        "board_size": settings.size,
    }
