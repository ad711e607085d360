"""A run's replay server: what guards it, and how its actors come and go."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aionet._internal import Address, get_logger
from rbcore.service import ReplayServer, Table
from training._actors.actors import Actors, Team
from training._errors import InputError
from training._recipes import is_copy
from training._recipes.job import JOB, Job, Order, act_locally
from training._recipes.ranks import Place
from training._recipes.recipe import RecipeRun

_log = get_logger(__name__)

# How long a finished run waits for the actors that joined it to hear of that, and leave.
_FINISH_SECONDS = 5.0
# For each host that means "every interface", the way to it from this machine.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_NETWORK_LOGGERS = [logging.getLogger(name) for name in ("aionet", "rbcore.service")]


def with_security_required(run: RecipeRun[Any]) -> RecipeRun[Any]:
    """A resume brings the address back, so it must not lose what guarded that."""
    has_token, has_tls = run.security.token is not None, run.security.context is not None
    for key, given, guard, fix in (
        ("require_token", has_token, "a token", "--token-file, or set AIONET_TOKEN"),
        ("require_tls", has_tls, "TLS", "--tls-cert"),
    ):
        if getattr(run.settings, key) and not given:
            raise InputError(
                f"this run's settings require {guard}. Pass {fix}. "
                f"To go on without, add --set {key}=false."
            )
    settings = dataclasses.replace(run.settings, require_token=has_token, require_tls=has_tls)
    return dataclasses.replace(run, settings=settings)


@contextlib.asynccontextmanager
async def serving(
    run: RecipeRun[Any], tables: Mapping[str, Table], job: Job, options: Mapping[str, Any]
) -> AsyncIterator[ReplayServer]:
    def on_peer_lost(_: object) -> None:
        if not run.settings.actors and not _has_clients(server):
            _log.info("No actor is left. The run waits for another.")

    async with contextlib.AsyncExitStack() as stack:
        for logger in _NETWORK_LOGGERS:
            stack.callback(logger.setLevel, logger.level)
        try:
            address = _own_address(run.settings.address, run.place)
            server = ReplayServer(
                address,
                tables,
                on_peer_lost=on_peer_lost,
                token=run.security.token,
                ssl=run.security.context,
                **options,
            )
            await stack.enter_async_context(server)
        except (OSError, ValueError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise InputError(f"{cause}. (The setting is address={run.settings.address}.)") from None
        stack.callback(_silence_dropped_rows)
        await server.publish(JOB, job.as_message())
        _log_how_to_join(run, Address.parse(server.address))
        yield server


@contextlib.asynccontextmanager
async def local_actors(
    run: RecipeRun[Any], job: Job, address: str, *, needs_all: bool
) -> AsyncIterator[Actors]:
    bound, security = Address.parse(address), run.security
    near = str(dataclasses.replace(bound, host=_LOOPBACK.get(bound.host, bound.host)))
    order = Order(
        job.as_message(),
        job.recipe.path,
        run.place.rank,
        near,
        security.token,
        security.certificate,
    )
    with contextlib.redirect_stdout(sys.stderr):  # Standard output carries the result.
        kind = Team if needs_all else Actors
        async with kind(act_locally, run.settings.actors, args=(order,)) as actors:
            yield actors


def _log_how_to_join(run: RecipeRun[Any], address: Address) -> None:
    is_everywhere = address.host in _LOOPBACK
    words = ["aionet act", dataclasses.replace(address, host="HOST") if is_everywhere else address]
    if is_copy(run.recipe):
        words.append("--recipe FILE.py")
    if run.security.token:
        words.append("--token-file FILE")
    if run.security.context:
        words.append("--tls-ca FILE")
    who = "Actors" if run.place.size == 1 else f"Rank {run.place.rank}'s actors"
    _log.info(f"{who} join with: {' '.join(map(str, words))}")
    if not run.settings.actors and address.host in _LOOPBACK.values():
        _log.info(
            "The run waits for them, and only this machine can reach that address. "
            "For others, add --set address=tcp://0.0.0.0:PORT, and a token."
        )


async def finish_remote_actors(server: ReplayServer) -> None:
    _silence_dropped_rows()
    with contextlib.suppress(TimeoutError):
        await server.finish(timeout=_FINISH_SECONDS)


def _silence_dropped_rows() -> None:
    """The actors are always some rows ahead, so dropping those at the end merits no warning."""
    for logger in _NETWORK_LOGGERS:
        logger.setLevel(logging.ERROR)


def _has_clients(server: ReplayServer) -> bool:
    return any(client["connected"] for client in server.status()["clients"])


def _own_address(text: str, place: Place) -> str:
    """Ranks on one machine take consecutive ports, or numbered paths."""
    address = Address.parse(text)
    if place.local_rank and address.path:
        return f"{address}.{place.local_rank}"
    return str(dataclasses.replace(address, port=address.port and address.port + place.local_rank))
