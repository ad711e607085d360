"""A click model that trains online on time-split logs, or else on a year of flights."""

from typing import NoReturn

from training._errors import CheckpointError, InputError
from training._recipes.clicks.settings import ClickSettings
from training._recipes.recipe import Outcome, Recipe, RecipeRun


class ClickRecipe(Recipe[ClickSettings]):
    async def train(self, run: RecipeRun[ClickSettings]) -> Outcome:
        from training._recipes.clicks import pipeline

        return await pipeline.train(run)

    def evaluate(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "a clicks run has no episodes to play: it scored each window before training on it. "
            "The figures are in its lc.csv, and `aionet report` draws them."
        )

    def policy(self, checkpoint: object) -> NoReturn:
        raise CheckpointError("a clicks run has no policy. Its weights are in model_state_dict.")


RECIPE = ClickRecipe(ClickSettings())
