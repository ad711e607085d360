"""The client's end of publishing weights, and of publishing them again after a restart."""

import asyncio
from collections import deque
from typing import Any

from aionet._internal import Call, Line, Tasks, get_logger, on_thread, time_limit
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.download import IN_FLIGHT, piece_bytes, with_grace
from rbcore.service._client.loans import Loans
from rbcore.service._weights.frozen import Frozen, Plan
from rbcore.service._weights.limits import TURN_BYTES, Limits
from rbcore.service._weights.store import Claim, check_version

_log = get_logger(__name__)


class Publisher:
    """Sends one set of weights at a time, in the order of the calls."""

    def __init__(self, limits: Limits, loans: Loans) -> None:
        self._limits, self._loans = limits, loans
        self._newest: dict[str, Frozen] = {}
        self._line = Line()
        self._republishing: asyncio.Task[None] | None = None

    def plan(self, weights: Any) -> Plan:
        plan = Plan(weights)
        plan.check(self._limits, "client")
        return plan

    async def publish(
        self,
        connection: Connection,
        name: str,
        weights: Any,
        version: int | None,
        timeout: float | None,
        kind: str = "new",
    ) -> int:
        """`weights` may be `Frozen` already."""
        version = check_version(version)
        wait = with_grace(Wait(f"publishing weights {name!r}", None, timeout))
        weights = weights if isinstance(weights, Frozen) else self.plan(weights)
        if isinstance(weights, Plan) and weights.size <= TURN_BYTES:
            weights = weights.freeze()
        patience = (
            None if wait.deadline is None else wait.deadline - asyncio.get_running_loop().time()
        )
        async with time_limit(patience, lambda: "an earlier publish of this client has not ended"):
            await self._line.__aenter__()
        try:
            frozen = await on_thread(weights.freeze) if isinstance(weights, Plan) else weights
            after = self._newest[name].version if name in self._newest else 0
            return await self._send(connection, wait, name, frozen, Claim(version, after, kind))
        finally:
            await self._line.__aexit__()

    def restart(self, connection: Connection, tasks: Tasks) -> None:
        """Offer the newest weights to the server of a new session."""
        if self._republishing is not None:
            self._republishing.cancel()
        if self._newest:
            self._republishing = tasks.spawn(self._republish(connection))

    def close(self) -> None:
        self._newest.clear()

    async def _republish(self, connection: Connection) -> None:
        async with self._line:
            for name, frozen in list(self._newest.items()):
                claim = Claim(frozen.version, frozen.version, "again")
                try:
                    await self._send(connection, Wait("", None, None), name, frozen, claim)
                except Exception as error:
                    if connection.caller.failure is None:
                        _log.warning("weights not published again", name=name, reason=str(error))

    async def _send(
        self, connection: Connection, wait: Wait, name: str, frozen: Frozen, claim: Claim
    ) -> int:
        def keep(version: int | None) -> None:
            if version and claim.kind != "again" and connection.caller.failure is None:
                self._newest[name] = frozen._replace(version=version)

        while True:  # once for each session that it takes
            if not connection.has_pieces:
                raise ValueError(
                    "the server is too old to take weights from clients. Upgrade the server."
                )
            draft = await self._loans.call(
                connection, wait, "draft", name, frozen.manifest(), *claim
            )
            if "version" in draft:
                keep(draft["version"])
                return int(draft["version"])
            if await self._upload(connection, wait, draft["handle"], frozen):
                call = await connection.submit(wait, "publish", draft["handle"])
                call.on_done.append(lambda call: keep(call.value))  # even if nobody waits any more
                if version := await connection.outcome(call, wait):
                    return int(version)
                claim = claim._replace(kind="retry") if claim.kind == "new" else claim

    async def _upload(
        self, connection: Connection, wait: Wait, handle: int, frozen: Frozen
    ) -> bool:
        """Return False if the server has lost the draft."""
        step, calls = piece_bytes(connection, self._limits), deque[Call]()
        for start in range(0, len(frozen.data), step):
            if len(calls) == IN_FLIGHT and not await connection.outcome(calls.popleft(), wait):
                return False
            piece = frozen.data[start : start + step]
            calls.append(await connection.submit(wait, "upload", handle, piece))
        return True  # or else `publish`, which follows these calls, will say
