"""Makes a recipe of a `Variant`, without importing anything heavy yet."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from training._recipes.dqn.settings import CommonSettings
from training._recipes.recipe import Outcome, Recipe, RecipeRun

if TYPE_CHECKING:
    from training._recipes.dqn.variant import Variant


@dataclass(frozen=True)
class DQNRecipe(Recipe[CommonSettings]):
    variant_name: str  # a subclass of `Variant`, as "module:Class"

    @property
    def variant(self) -> type["Variant"]:
        variant: type[Variant] = pkgutil.resolve_name(self.variant_name)
        return variant

    async def train(self, run: RecipeRun[CommonSettings]) -> Outcome:
        from training._recipes.dqn import pipeline

        run.settings.check()
        return await pipeline.train(run, self.variant(run.settings))

    def evaluate(
        self, settings: CommonSettings, run_dir: Path, episodes: int, seed: int | None
    ) -> dict[str, object]:
        return {"env": settings.env, **self.variant(settings).evaluate(run_dir, episodes, seed)}

    def policy(self, checkpoint: Mapping[str, Any]) -> Callable[[Any], int]:
        return self.variant.stored_policy(checkpoint)
