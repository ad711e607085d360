"""AlphaZero on a small Go board: from self-play, or from a folder of records."""

from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from training._errors import CheckpointError
from training._recipes.go.settings import GoSettings
from training._recipes.recipe import Outcome, Recipe, RecipeRun


async def _train(run: RecipeRun[GoSettings]) -> Outcome:
    from training._recipes.go import pipeline

    return await pipeline.train(run)


def _evaluate(
    settings: GoSettings, run_dir: Path, games: int, seed: int | None
) -> Mapping[str, object]:
    from training._recipes.go.learner import score_run

    return score_run(settings, run_dir, games, seed)


def _policy(_: object) -> NoReturn:
    raise CheckpointError(
        "a go run has no policy of one observation, which cannot tell the legal moves. "
        "Its weights are in model_state_dict, and `aionet eval` plays with them."
    )


RECIPE = Recipe(GoSettings(), _train, _evaluate, _policy)
