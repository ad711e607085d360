"""What a run tells its actors, and the actor process that a run starts for itself."""

import asyncio
import contextlib
import ssl
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import aionet
from rbcore.service import ReplayClient
from training._distribution import release
from training._errors import InputError
from training._recipes import RECIPES, load_recipe
from training._recipes.children import receive_job
from training._recipes.dqn.actor import DQNActor
from training._recipes.dqn.recipe import DQNRecipe
from training._recipes.settings import apply, as_mapping

# The name under which a run's server publishes its job.
JOB = "aionet.job"

_SOURCE = "the server's settings"


@dataclass(frozen=True)
class Job:
    recipe: str
    settings: Any
    explored: int = 0  # steps that each actor counts as behind it, after a resume

    def as_message(self) -> dict[str, Any]:
        return {**vars(self), "settings": as_mapping(self.settings), "release": release()}

    @classmethod
    def from_message(cls, message: object) -> Self:
        """Check what a server sent. This imports nothing but a recipe of this package."""
        match message:
            # Every release must keep this key, so that any two can tell that they differ.
            case {"release": str(theirs)} if theirs != release():
                raise InputError(
                    f"the run uses aionet {theirs[:40]}, but this is aionet {release()}. "
                    "Install the same release on both machines."
                )
            case {
                "release": str(),
                "recipe": str(name),
                "settings": dict(values),
                "explored": int(explored),
            } if name in RECIPES and all(type(key) is str for key in values):
                recipe = load_recipe(name)
                if isinstance(recipe, DQNRecipe):
                    return cls(name, apply(recipe.defaults, values, _SOURCE), max(explored, 0))
        raise InputError(
            "the server asks for a kind of actor that this release of aionet does not have. "
            "Install the same release on both machines."
        )

    def check_imports(self, allowed: Collection[str]) -> None:
        module, colon, _ = self.settings.env.rpartition(":")
        if colon and module not in allowed:
            raise InputError(
                f"the server's settings import the module {module!r}, which runs its code "
                "here. If you trust it, name it with --allow-import."
            )

    def make_actor(self, seed: int) -> DQNActor:
        recipe = load_recipe(self.recipe)
        assert isinstance(recipe, DQNRecipe)
        return DQNActor(self.settings, recipe.variant(self.settings), seed, self.explored)


def _trusting(certificate: str) -> ssl.SSLContext:
    """Trust the run's own certificate, which is seldom made out to the loopback address."""
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


async def _work(name: str, order: dict[str, Any]) -> None:
    job = Job.from_message(order["job"])
    with warnings.catch_warnings(action="ignore"):  # the learner has shown them
        actor = job.make_actor(order["seed"])
    async with ReplayClient(
        order["address"],
        name=name,
        max_pending_rows=job.settings.max_pending_rows,
        token=order["token"],
        ssl=order["certificate"] and _trusting(order["certificate"]),
    ) as client:
        await actor.run(client)


if __name__ == "__main__":
    with contextlib.suppress(aionet.PeerLost):  # the learner reports how its run ended
        asyncio.run(_work(*receive_job()))
