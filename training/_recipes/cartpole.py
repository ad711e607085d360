"""DQN for Gymnasium environments with vector observations and discrete actions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from training._recipes.dqn.settings import DQNSettings
from training._recipes.recipe import Outcome, Recipe, Run


async def _train(run: Run[DQNSettings]) -> Outcome:
    from training._recipes.dqn.pipeline import train

    return await train(run)


def _evaluate(
    settings: DQNSettings, folder: Path, episodes: int, seed: int | None
) -> Mapping[str, object]:
    from training._recipes.dqn.evaluation import evaluate_run

    return evaluate_run(settings, folder, episodes, seed)


def _policy(checkpoint: Mapping[str, Any]) -> Callable[[Any], int]:
    from training._recipes.dqn.evaluation import checkpoint_policy

    return checkpoint_policy(checkpoint)


RECIPE = Recipe(DQNSettings(), _train, _evaluate, _policy)
