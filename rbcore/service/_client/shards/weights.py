"""Weights on several shards: published to all under one number, and read from any."""

import asyncio
import contextlib
import secrets
from typing import Any

from aionet._internal import Line, Tasks, on_thread, time_limit
from rbcore.service._client.connection import Wait
from rbcore.service._client.loans import Loans
from rbcore.service._client.shards.fleet import TICK, Fleet, seconds_left
from rbcore.service._client.shards.shard import Shard
from rbcore.service._client.subscriber import Key, News, Subscriber
from rbcore.service._weights.frozen import Frozen, Plan
from rbcore.service._weights.limits import TURN_BYTES, Limits
from rbcore.service._weights.store import check_version

# An actor waits for weights most of its life, and should not keep asking for signs of life.
_SILENT_SECONDS = 1.0


class ShardSubscriber(Subscriber):
    """Readers spread over the shards, and never go back to an older version."""

    def __init__(self, fleet: Fleet, limits: Limits) -> None:
        super().__init__(limits, Loans(Tasks()))
        self._fleet = fleet
        self._first = secrets.randbelow(len(fleet.shards))
        self._seen: dict[str, int] = {}

    async def fetch(
        self,
        connection: Any,
        key: Key,
        after: int,
        timeout: float | None,
        *,
        times_transfer: bool = True,
    ) -> News:
        wait = Wait(f"waiting for weights {key[0]!r} newer than version {after}", None, timeout)
        after = max(after, self._seen.get(key[0], 1) - 1)

        async def read(shard: Shard) -> News:
            session, left = shard.client._session, seconds_left(wait)
            return await session.subscriber.fetch(
                await session.begin(), key, after, left, times_transfer=times_transfer
            )

        news = await self._fleet.ask_one(wait, read, first=self._first, patience=_SILENT_SECONDS)
        self._seen[key[0]] = max(news[0], self._seen.get(key[0], 0))
        return news


class ShardPublisher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._newest: dict[str, Frozen] = {}
        self._line = Line()
        self._behind: dict[Shard, asyncio.Task[None]] = {}

    def plan(self, weights: Any) -> Plan:
        return self._fleet.shards[0].client._session.publisher.plan(weights)

    async def publish(
        self, name: str, weights: Any, version: int | None, timeout: float | None
    ) -> int:
        version, wait = check_version(version), Wait(f"publishing weights {name!r}", None, timeout)
        weights = weights if isinstance(weights, Frozen) else self.plan(weights)
        if isinstance(weights, Plan) and weights.size <= TURN_BYTES:
            weights = weights.freeze()
        async with time_limit(timeout or None, lambda: "an earlier publish has not ended"):
            await self._line.__aenter__()
        try:
            frozen = await on_thread(weights.freeze) if isinstance(weights, Plan) else weights
            return await self._publish(name, frozen, version, wait)
        finally:
            await self._line.__aexit__()

    async def _publish(self, name: str, frozen: Frozen, version: int | None, wait: Wait) -> int:
        async def version_of(shard: Shard) -> int:
            return int(
                await shard.client._session.connection.call(Wait("", None, None), "version", name)
            )

        versions = await self._fleet.ask_some(wait, version_of)
        last = max(*versions.values(), self._newest[name].version if name in self._newest else 0)
        if version is not None and version <= last:
            raise ValueError(
                f"version={version} does not rise: the weights {name!r:.100} are at version "
                f"{last}. Give a higher one, or leave it out. Nothing was published."
            )
        frozen, reached = frozen._replace(version=version or last + 1), set()

        async def send(shard: Shard) -> None:
            await _send(shard, name, frozen, seconds_left(wait))
            reached.add(shard)

        try:
            await self._fleet.ask_some(wait, send)
        finally:
            if reached:  # Then all must get it, even if this call has been cancelled.
                self._newest[name] = frozen
                for shard in set(self._fleet.shards) - reached:
                    self.catch_up(shard)
        return frozen.version

    def catch_up(self, shard: Shard) -> None:
        """Give a shard the newest weights once it is present."""
        if self._newest and self._fleet.is_open and shard not in self._behind:
            self._behind[shard] = self._fleet.tasks.spawn(self._catch_up(shard))

    async def _catch_up(self, shard: Shard) -> None:
        async def send(_: Shard) -> None:
            for name, frozen in list(self._newest.items()):
                with contextlib.suppress(ValueError):  # It has later ones, from another publisher.
                    await _send(shard, name, frozen, None)

        def versions() -> list[int]:
            return [frozen.version for frozen in self._newest.values()]

        try:
            while True:
                sent = versions()
                if shard.is_present and await self._fleet.ask([shard], send) and sent == versions():
                    return
                await asyncio.sleep(TICK)
        finally:
            del self._behind[shard]


async def _send(shard: Shard, name: str, frozen: Frozen, timeout: float | None) -> None:
    session = shard.client._session
    connection = await session.begin()
    await session.publisher.publish(connection, name, frozen, frozen.version, timeout, "retry")
