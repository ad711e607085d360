"""What a run tells its actors, and what its own actor processes do with that."""

import contextlib
import ssl
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

import aionet
from aionet._internal import get_logger
from rbcore.service import ReplayClient
from training._distribution import release
from training._errors import InputError
from training._recipes import RECIPES, is_copy, load_recipe
from training._recipes.actor import Actor
from training._recipes.recipe_file import FileRecipe
from training._recipes.settings import apply, as_mapping

_log = get_logger(__name__)

# The name under which a run's server publishes its job.
JOB = "aionet.job"
# The table that a run saves, and whose rows count as its actors' steps.
REPLAY = "replay"

_SOURCE = "the server's settings"


@dataclass(frozen=True)
class Job:
    recipe: FileRecipe
    settings: Any
    explored: int = 0  # steps that each actor counts as behind it, after a resume

    def as_message(self) -> dict[str, Any]:
        return {
            "release": release(),
            "recipe": self.recipe.name,
            "digest": self.recipe.digest,
            "settings": as_mapping(self.settings),
            "explored": self.explored,
        }

    @classmethod
    def from_message(cls, message: object, copy: FileRecipe | None) -> Self:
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
                "digest": str(digest),
                "settings": dict(values),
                "explored": int(explored),
            } if (name in RECIPES or is_copy(name)) and all(type(key) is str for key in values):
                if isinstance(recipe := load_recipe(name, copy), FileRecipe):
                    if digest != recipe.digest:
                        _log.warning(
                            f"{recipe.name} differs from the file that the run began with."
                        )
                    return cls(recipe, apply(recipe.defaults, values, _SOURCE), max(explored, 0))
        raise InputError(
            "the server asks for a kind of actor that this release of aionet does not have. "
            "Install the same release on both machines."
        )

    def check_imports(self, allowed: Collection[str]) -> None:
        module, colon, _ = str(getattr(self.settings, "env", "")).rpartition(":")
        if colon and module not in allowed:
            raise InputError(
                f"the server's settings import the module {module!r}, which runs its code "
                "here. If you trust it, name it with --allow-import."
            )


@dataclass(frozen=True)
class Order:
    """What the run's own actors are given. It reaches them through a pipe."""

    job: dict[str, Any]
    copy: Path | None
    rank: int
    address: str
    token: str | None
    certificate: Path | None


async def act_locally(index: int, order: Order) -> None:
    warnings.filterwarnings("ignore", module="gymnasium")  # The learner has shown them.
    job = Job.from_message(order.job, FileRecipe.from_copy(order.copy) if order.copy else None)
    settings = job.settings
    with contextlib.suppress(aionet.PeerLost):  # The learner reports how its run ended.
        async with ReplayClient(
            order.address,
            name=f"actor-{order.rank * settings.actors + index}",
            max_pending_rows=settings.max_pending_rows,
            token=order.token,
            ssl=_trusting(order.certificate) if order.certificate else None,
        ) as client:
            # One that replaces another should neither explore afresh nor repeat its episodes.
            table = (await client.status())["tables"].get(REPLAY, {})
            steps = table.get("rows_inserted", 0) // settings.actors
            rng = np.random.default_rng([settings.seed, order.rank, index, steps])
            await job.recipe.module.act(Actor(settings, client, index, rng, steps))


def _trusting(certificate: Path) -> ssl.SSLContext:
    """Trust the run's own certificate, which is seldom made out to the loopback address."""
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
