"""AlphaZero on a small Go board: from self-play, or from a folder of records."""

from pathlib import Path
from typing import NoReturn

from training._errors import CheckpointError
from training._recipes.go.settings import GoSettings
from training._recipes.recipe import Outcome, Recipe, RecipeRun


class GoRecipe(Recipe[GoSettings]):
    async def train(self, run: RecipeRun[GoSettings]) -> Outcome:
        from training._recipes.go import pipeline

        return await pipeline.train(run)

    def evaluate(
        self, settings: GoSettings, run_dir: Path, episodes: int, seed: int | None
    ) -> dict[str, object]:
        from training._recipes.go.learner import score_run

        return score_run(settings, run_dir, episodes, seed)

    def policy(self, checkpoint: object) -> NoReturn:
        raise CheckpointError(
            "a go run has no policy of one observation, which cannot tell the legal moves. "
            "Its weights are in model_state_dict, and `aionet eval` plays with them."
        )


RECIPE = GoRecipe(GoSettings())
