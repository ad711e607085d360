"""An actor that joins a run from outside, knowing only its address."""

import asyncio
import functools
import logging
import os
import secrets
import socket
from collections.abc import Collection
from ssl import SSLContext

import numpy as np

import aionet
from aionet._internal import Address, get_logger, together
from rbcore.service import ReplayClient, ServerFinished
from training._errors import InputError, RunFailed
from training._recipes.actor import Actor
from training._recipes.job import JOB, Job
from training._recipes.recipe_file import FileRecipe

_log = get_logger(__name__)

# A run publishes its job as soon as it listens.
_JOB_SECONDS = 10.0


class JobEnded(Exception):
    """Ends a client's block without waiting for rows that the run no longer wants.

    A server that goes on logs this name as the reason.
    """


class RemoteActor:
    def __init__(
        self,
        address: str,
        *,
        allowed_imports: Collection[str],
        timeout: float,
        token: str | None,
        ssl: SSLContext | None,
        copy: FileRecipe | None = None,
    ) -> None:
        try:
            Address.parse(address)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        self._address, self._copy = address, copy
        self._allowed_imports = allowed_imports
        self._timeout = timeout
        self._name = f"{socket.gethostname()[:32]}-{os.getpid()}-{secrets.token_hex(3)}"
        self._steps = 0
        self._client = functools.partial(
            ReplayClient,
            address,
            name=self._name,
            connect_timeout=timeout,
            peer_timeout=timeout,
            token=token,
            ssl=ssl,
        )

    async def act(self) -> dict[str, object]:
        """Act until the run is over, through any resume. Cancelling it drops unconfirmed rows.

        Raises:
            InputError: the server refuses this actor, or asks for what it may not or cannot do.
            RunFailed: the server cannot be reached, or went without ending its run.
        """
        logging.getLogger("rbcore.service").setLevel(logging.ERROR)  # rows are dropped by design
        logging.getLogger("aionet").setLevel(logging.INFO)  # to say when it waits for the server
        try:
            while True:
                await self._do_job()
                _log.info("The run has started again.")
        except ServerFinished:
            _log.info("The run is over.")
        except aionet.Refused as error:
            raise InputError(str(error)) from None
        except (aionet.Error, TimeoutError) as error:
            raise RunFailed(str(error).replace("peer_timeout", "--timeout")) from None
        return {"name": self._name, "env_steps": self._steps}

    async def _do_job(self) -> None:
        """Do the server's present job, until another takes its place."""
        async with self._client() as client:
            _, message = await self._ask(client)
        job = Job.from_message(message, self._copy)
        job.check_imports(self._allowed_imports)
        seed = secrets.randbits(63)
        _log.info(f"Acting in a {job.recipe.name} run as {self._name}, with seed {seed}.")
        # The job says how far an actor may run ahead, so acting takes a client of its own.
        client = self._client(max_pending_rows=job.settings.max_pending_rows)
        actor = Actor(job.settings, client, None, np.random.default_rng(seed), job.explored)
        try:
            async with client:
                await self._work(job, actor, message)
                raise JobEnded
        except JobEnded:
            pass
        finally:
            self._steps += actor.steps - job.explored

    async def _work(self, job: Job, actor: Actor, message: object) -> None:
        """Act for as long as `message` is the job."""

        async def act() -> None:
            await job.recipe.module.act(actor)
            await actor.client.flush()
            await asyncio.Event().wait()  # It has done its part of this job.

        version, present = await self._ask(actor.client)
        if present == message:
            next_job = actor.client.latest(JOB, newer_than=version)
            await together([next_job, act()], until=asyncio.FIRST_COMPLETED)

    async def _ask(self, client: ReplayClient) -> tuple[int, object]:
        try:
            return await client.latest(JOB, timeout=min(self._timeout, _JOB_SECONDS))
        except TimeoutError:
            raise InputError(
                f"the server at {self._address} has no job for actors. Give the address that "
                "`aionet train` prints; a server from `aionet serve` needs actors of your own."
            ) from None
