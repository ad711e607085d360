"""One server of several: its present client, and whether it is away."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import aionet
from aionet._internal import Call, get_logger
from rbcore.service._client.client import ReplayClient
from rbcore.service._protocol import ServerFinished

_log = get_logger(__name__)

_ANSWER_SECONDS = 0.9  # which a call's first tenth of a second makes one
_RETRY_SECONDS = 0.2


class Shard:
    """Attributes:
    failure: why it has no open client, once it has had a try. It is None while it has one.
    """

    def __init__(self, index: int, address: str, options: dict[str, Any]) -> None:
        self.index, self.address, self._options = index, address, options
        self.client = self._new_client()  # which checks the arguments
        self.failure: Exception | None = None
        self._is_open = self._is_silent = False
        self._ping: Call | None = None
        self._received, self._heard_at, self._pinged_at = 0, 0.0, 0.0

    @property
    def is_open(self) -> bool:
        """Whether its client takes calls, which wait while the server is out of reach."""
        return self._is_open and self.client._session.connection.caller.failure is None

    @property
    def is_present(self) -> bool:
        if not (self.is_open and self.client._session.connection.can_send()):
            return False
        return not self._is_silent or self._ping is None or self._ping.done

    def look(self, since: float, patience: float) -> bool:
        """Return `is_present`. After `patience` seconds of silence, ask the server for a word."""
        if not self.is_present:
            return False
        connection, now = self.client._session.connection, time.monotonic()
        received = connection.caller.conversation.channel.stats().bytes_received
        if received != self._received:
            self._received, self._heard_at = received, now
        if self._ping is not None and not self._ping.done:
            self._is_silent = now - max(self._heard_at, self._pinged_at) >= _ANSWER_SECONDS
        elif now - max(self._heard_at, since) >= patience and connection.has_slot("explain"):
            self._is_silent = False
            self._ping, self._pinged_at = connection.start(None, "explain", None), now
        return self.is_present

    async def keep(
        self, on_open: Callable[["Shard"], None], on_end: Callable[["Shard"], None]
    ) -> None:
        """Have a client open whenever the server can be reached, until it finishes.

        `on_open` may refuse the server. `on_end` hears of each `failure`.
        """
        while True:
            try:
                await self._stay(on_open)
            except (aionet.Error, TimeoutError, OSError, ValueError) as error:
                if str(error) != str(self.failure) and not isinstance(error, ServerFinished):
                    _log.warning("a shard is away", address=self.address, cause=str(error))
                self.failure = error
                on_end(self)
                if isinstance(error, ServerFinished):
                    return
            await asyncio.sleep(_RETRY_SECONDS)
            self.client = self._new_client()

    async def close(self, error: BaseException | None) -> None:
        """End the session, before `keep` is cancelled. One that is away cannot be told."""
        if self._is_open:
            is_present, self._is_open = self.is_present, False
            away = aionet.Error("the client has left while this server was away")
            await self.client._session.close(error or (None if is_present else away))

    async def _stay(self, on_open: Callable[["Shard"], None]) -> None:
        session = (await self.client.__aenter__())._session
        self._is_open, self._ping, caller = True, None, session.connection.caller
        try:
            caller.check()
            if session.server is None:
                raise aionet.Refused(f"{self.address} is too old to be a shard. Upgrade it.")
            on_open(self)
            self.failure = None
            while caller.failure is None:
                await caller.failed.wait()
            if not self._is_open:
                await asyncio.Event().wait()  # `close` has it in hand
            caller.check()
        except BaseException as error:
            if self._is_open:
                self._is_open = False
                with contextlib.suppress(aionet.Error):
                    await session.close(error)
            raise

    def _new_client(self) -> ReplayClient:
        client = ReplayClient(self.address, **self._options)
        client._session.shard = self.index
        return client
