"""Makes a recipe of a `Variant`, without importing anything heavy yet."""

import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from training._recipes.dqn.settings import CommonSettings
from training._recipes.recipe import Acting, Actor, Outcome, Recipe, RecipeRun

S = TypeVar("S", bound=CommonSettings)


def dqn_recipe(defaults: S, variant: str) -> Recipe[S]:
    """`variant` names a subclass of `Variant`, as "module:Class"."""

    async def train(run: RecipeRun[S]) -> Outcome:
        from training._recipes.dqn import pipeline

        run.settings.check()
        return await pipeline.train(run, pkgutil.resolve_name(variant)(run.settings))

    def evaluate(settings: S, folder: Path, episodes: int, seed: int | None) -> dict[str, object]:
        from training._recipes.dqn.variant import evaluate_run

        figures = evaluate_run(pkgutil.resolve_name(variant)(settings), folder, episodes, seed)
        return {"env": settings.env, **figures}

    def policy(checkpoint: Mapping[str, Any]) -> Callable[[Any], int]:
        from training._recipes.dqn.variant import checkpoint_policy

        return checkpoint_policy(pkgutil.resolve_name(variant), checkpoint)

    def make_actor(settings: S, seed: int, explored: int) -> Actor:
        from training._recipes.dqn.actor import DQNActor

        return DQNActor(settings, pkgutil.resolve_name(variant)(settings), seed, explored)

    return Recipe(defaults, train, evaluate, policy, Acting(make_actor, _imports))


def _imports(settings: CommonSettings) -> list[str]:
    module, colon, _ = settings.env.rpartition(":")
    return [module] if colon else []
