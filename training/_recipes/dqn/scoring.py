"""The policy that a run has left, and its score."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from training._recipes.dqn.variant import Policy, Variant
from training._recipes.policy import read_best_checkpoint

_ONLINE = "online."


def checkpoint_policy(variant: Variant | type[Variant], checkpoint: Mapping[str, Any]) -> Policy:
    state = checkpoint["model_state_dict"]
    keys = (key for key in state if key.startswith(_ONLINE))
    return variant.policy({key.removeprefix(_ONLINE): state[key].numpy() for key in keys})


def best_policy(variant: Variant, run_dir: Path) -> Policy:
    return checkpoint_policy(variant, read_best_checkpoint(run_dir))


def evaluate_run(
    variant: Variant, run_dir: Path, episodes: int, seed: int | None
) -> dict[str, object]:
    with variant.judge(np.random.default_rng(seed)) as judge:
        returns = judge.play(best_policy(variant, run_dir), episodes)
    mean = fmean(returns)
    return {
        "eval_return": mean,
        "goal": variant.goal,
        "goal_reached": None if variant.goal is None else mean >= variant.goal,
        "episodes": episodes,
        "min_return": min(returns),
        "max_return": max(returns),
    }
