"""One rank's part of a run: a replay server, actor processes that fill it, and the learner."""

import asyncio
import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from aionet._internal import Address, together
from rbcore.service import ReplayServer, SamplesPerInsert, Table
from training._errors import InputError
from training._recipes.children import Children
from training._recipes.dqn.hosting import (
    LOOPBACK,
    finish_remote_actors,
    serving,
    with_security_required,
)
from training._recipes.dqn.settings import CommonSettings
from training._recipes.dqn.snapshots import BufferSaver
from training._recipes.dqn.variant import Variant
from training._recipes.job import Job
from training._recipes.ranks import Place
from training._recipes.recipe import Outcome, RecipeRun

if TYPE_CHECKING:
    from training._recipes.dqn.learner import DQNLearner

# How far the table may run ahead of the learner or behind it.
_SLACK_UPDATES = 8


async def train(run: RecipeRun[Any], variant: Variant) -> Outcome:
    """Train until the goal is reached or the budget is spent.

    Cancelling it ends the actors, and leaves the buffer and the last checkpoint.

    Raises:
        InputError: the settings or the address cannot be used.
        RunFailed: every local actor has died.
        RankError: another rank has failed or gone.
    """
    run = with_security_required(run)
    table = _make_table(run.settings, variant, run.place)
    saver = BufferSaver(run, table)
    await saver.restore()
    restored_rows = table.rows_inserted
    job = Job(run.recipe, run.settings, explored=restored_rows // max(run.settings.actors, 1))
    async with serving(run, table, job) as server:
        with actor_processes(run, job, server.address) as actors:
            learning = _learn(run, variant, table, server, restored_rows)
            (outcome,) = await together(
                [learning, actors.watch(), saver.keep_saved()], until=asyncio.FIRST_COMPLETED
            )
        await finish_remote_actors(server)
    return outcome


def actor_processes(run: RecipeRun[Any], job: Job, address: str) -> Children:
    """The token reaches them through a pipe, where no other user can read it."""
    bound, security = Address.parse(address), run.security
    order = {
        "job": job.as_message(),
        "address": str(dataclasses.replace(bound, host=LOOPBACK.get(bound.host, bound.host))),
        "token": security.token,
        "certificate": security.certificate and str(security.certificate),
    }
    count = run.settings.actors
    seeds = np.random.SeedSequence([run.settings.seed, run.place.rank, job.explored])
    numbered = enumerate(seeds.generate_state(count).tolist(), start=run.place.rank * count)
    orders = {f"actor-{number}": {**order, "seed": seed} for number, seed in numbered}
    return Children("training._recipes.job", orders)


def _make_table(settings: CommonSettings, variant: Variant, place: Place) -> Table:
    try:
        buffer = variant.make_buffer(settings.seed + place.rank)
    except MemoryError:
        raise InputError(f"capacity {settings.capacity:,} does not fit in memory.") from None
    limiter = SamplesPerInsert(
        settings.batch_size / settings.steps_per_update,
        min_size=settings.warmup_steps,
        tolerance=_SLACK_UPDATES * settings.batch_size,
    )
    return Table(buffer, limiter=limiter)


async def _learn(
    run: RecipeRun[Any], variant: Variant, table: Table, server: ReplayServer, restored_rows: int
) -> Outcome:
    def build() -> "DQNLearner":
        from training._recipes.dqn.learner import DQNLearner

        return DQNLearner(run, variant, table, server, restored_rows)

    # Loading torch takes seconds, in which the loop greets the actors and takes their first rows.
    learner = await asyncio.to_thread(build)
    return await learner.run()
