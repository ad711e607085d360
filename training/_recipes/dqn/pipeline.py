"""The whole run: a replay server, actor processes that fill it, and the learner."""

import asyncio
import contextlib
import dataclasses
import logging
from typing import TYPE_CHECKING

import numpy as np

import rbcore
from rbcore.service import ReplayServer, SamplesPerInsert, Table
from training._recipes.children import Children
from training._recipes.dqn.environment import Task, inspect_task
from training._recipes.dqn.settings import TABLE, DQNSettings
from training._recipes.errors import InputError
from training._recipes.race import race
from training._recipes.recipe import Outcome, Run
from training._recipes.settings import as_mapping

if TYPE_CHECKING:
    from training._recipes.dqn.learner import Learner

# How far the table may run ahead of the learner or behind it.
_SLACK_UPDATES = 8


async def train(run: Run[DQNSettings]) -> Outcome:
    """Train until the goal is reached or the budget is spent.

    Cancelling it ends the actors, and leaves the checkpoint of the last whole epoch.

    Raises:
        InputError: the settings, the environment or the address cannot be used.
        RunFailed: every actor has died.
    """
    settings = run.settings
    settings.check()
    task = inspect_task(settings)
    table = _make_table(settings, task)
    service_log = logging.getLogger("rbcore.service")
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(service_log.setLevel, service_log.level)
        try:
            server = await stack.enter_async_context(ReplayServer(settings.address, {TABLE: table}))
        except (OSError, ValueError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise InputError(f"{cause}. (The setting is address={settings.address}.)") from None
        # The actors are always some rows ahead, so dropping those at the end merits no warning.
        stack.callback(service_log.setLevel, logging.ERROR)
        actors = stack.enter_context(actor_processes(settings, task, server.address))
        return await race(_learn(run, task, table, server), actors.watch())


def actor_processes(settings: DQNSettings, task: Task, address: str) -> Children:
    seeds = np.random.SeedSequence(settings.seed).generate_state(settings.actors).tolist()
    job = {"settings": as_mapping(settings), "task": dataclasses.asdict(task), "address": address}
    jobs = {f"actor-{index}": {**job, "seed": seed} for index, seed in enumerate(seeds)}
    return Children("training._recipes.dqn.actor", jobs)


def _make_table(settings: DQNSettings, task: Task) -> Table:
    try:
        buffer = rbcore.TransitionBuffer(
            settings.capacity,
            n_step=settings.n_step,
            gamma=settings.gamma,
            schema={"obs": ("float32", (task.observation_size,)), "action": ("int64", ())},
            seed=settings.seed,
        )
    except MemoryError:
        raise InputError(f"capacity {settings.capacity:,} does not fit in memory.") from None
    limiter = SamplesPerInsert(
        settings.batch_size / settings.steps_per_update,
        min_size=settings.warmup_steps,
        tolerance=_SLACK_UPDATES * settings.batch_size,
    )
    return Table(buffer, limiter=limiter)


async def _learn(run: Run[DQNSettings], task: Task, table: Table, server: ReplayServer) -> Outcome:
    def build() -> "Learner":
        from training._recipes.dqn.learner import Learner

        return Learner(run, task, table, server)

    # Loading torch takes seconds, in which the loop greets the actors and takes their first rows.
    learner = await asyncio.to_thread(build)
    return await learner.run()
