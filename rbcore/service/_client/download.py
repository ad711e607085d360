"""Gets the bytes of a large version: the server's own copy on its host, or else piece by piece."""

import asyncio
import functools
import mmap
from typing import Any

import numpy as np

from aionet._internal import Mailbox, get_logger, on_thread, together
from rbcore.service._client import connection as connections
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._weights import differences
from rbcore.service._weights.frozen import Bytes, Frozen, from_manifest
from rbcore.service._weights.limits import Limits

_log = get_logger(__name__)

IN_FLIGHT = 3  # pieces
_KEPT_FILES = 2  # a server takes turns between two, and mapping one again costs as much as a copy


def piece_bytes(connection: Connection, limits: Limits) -> int:
    return limits.piece(connection.caller.conversation.channel.outbox.max_message_bytes)


def with_grace(wait: Wait) -> Wait:
    """Let a call of several steps do what it can at once, as one of a single step would."""
    if wait.deadline is not None:
        wait.deadline = max(wait.deadline, asyncio.get_running_loop().time() + connections.GRACE)
    return wait


class Download:
    """For one name. It keeps what makes the next version quicker to get."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._files: dict[int, Bytes] = {}
        self._held: Frozen | None = None

    async def get(
        self, connection: Connection, wait: Wait, answer: dict[str, Any]
    ) -> Frozen | None:
        """Follow up an answer to `weights`. Return None if its session has been lost."""
        if answer["file"] is not None:
            try:
                data = await self._map(connection, wait, answer)
            except OSError as error:  # the socket carries on
                if isinstance(error, TimeoutError) or connection.caller.failure is not None:
                    raise
                data = None
            if data is not None:
                self._held = None
                return from_manifest(answer, answer["version"], data, answer.get("loan"))
        held = self._held
        if held is not None and held.token == answer["token"]:
            return held._replace(version=answer["version"])
        data = np.empty(answer["size"], np.uint8)
        base = held if held is not None and len(held.data) == len(data) else None
        if not await self._fill(connection, wait, answer["handle"], base, data):
            return None
        self._held = from_manifest(answer, answer["version"], data)
        return self._held

    async def _map(
        self, connection: Connection, wait: Wait, answer: dict[str, Any]
    ) -> Bytes | None:
        file, size = answer["file"], answer["size"]
        data = self._files.pop(file, None)
        if data is None:
            with Mailbox() as mailbox:
                if not await connection.call(wait, "share", answer["handle"], mailbox.ticket):
                    return None
                with mailbox.collect(size) as descriptor:
                    data = np.frombuffer(mmap.mmap(descriptor, size, prot=mmap.PROT_READ), np.uint8)
        self._files[file] = data
        while len(self._files) > _KEPT_FILES:
            del self._files[next(iter(self._files))]
        return data

    async def _fill(
        self, connection: Connection, wait: Wait, handle: int, base: Frozen | None, data: Bytes
    ) -> bool:
        step = piece_bytes(connection, self._limits)
        starts = iter(range(0, len(data), step))

        async def fetch_some() -> bool:
            for start in starts:
                stop = min(start + step, len(data))
                ask = functools.partial(connection.call, wait, "piece", handle, start, stop)
                piece = await ask(0 if base is None else base.token)
                if base is not None and isinstance(piece, tuple):
                    parts = base.data[start:stop], piece, data[start:stop]
                    if await on_thread(functools.partial(differences.apply, *parts)):
                        continue
                    _log.warning("a difference of weights failed its checksum", offset=start)
                    piece = await ask(0)
                if piece is None:
                    return False
                data[start:stop] = piece
            return True

        fetchers = [fetch_some() for _ in range(IN_FLIGHT if len(data) > step else 1)]
        return all(await together(fetchers, until=asyncio.FIRST_EXCEPTION))
