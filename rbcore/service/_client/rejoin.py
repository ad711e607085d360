"""Finding the server that has taken the place of a lost one."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

import aionet
from aionet._internal import Channel, ChannelSettings, Dialer, time_limit
from rbcore.service._errors import ServerFinished
from rbcore.service._protocol import SERVICE, unpack_error

_PAUSE = 0.02  # so that a server which ends every session is not dialled in a tight loop


async def redial(
    address: str, settings: ChannelSettings, name: str | None, lost_at: float
) -> Dialer:
    """Open a new session within `peer_timeout` of `lost_at`. Cancelling it leaves nothing open.

    Raises:
        TimeoutError: no server came in time.
        aionet.Refused: one came, and will not have this client.
    """
    await asyncio.sleep(_PAUSE)
    left = lost_at + settings.peer_timeout - asyncio.get_running_loop().time()
    if left <= 0:
        raise TimeoutError
    settings = dataclasses.replace(settings, connect_timeout=left)
    dialer = Dialer(address, settings, service=SERVICE, name=name)
    await dialer.open()
    return dialer


async def reopen(
    channel: Channel, schemas: Mapping[str, Any], timeout: float
) -> dict[str, dict[str, Any]]:
    """Describe these tables over a channel that is not yet in use, offering each its schema.

    After cancelling it, the channel is of no use.

    Raises:
        KeyError, ValueError: the server lacks a table, or cannot take its schema.
        TimeoutError, aionet.PeerLost: it does not answer, or has gone too.
        ServerFinished: its work is over.
    """
    infos = {}
    async with time_limit(timeout, lambda: "it does not answer"):
        for table, schema in schemas.items():
            await channel.send(("call", -1, "open", (table, schema)))
            infos[table] = await _answer(channel)
    return infos


async def _answer(channel: Channel) -> Any:
    while True:
        match await channel.recv():
            case ("result", _, value):
                return value
            case ("error", _, kind, text):
                raise unpack_error(kind, text)
            case ("finished",):
                raise ServerFinished("the new server has finished its work.")


def final_loss(loss: aionet.PeerLost, obstacle: Exception, rows: int) -> aionet.PeerLost:
    """The error for a client whose search for a new server ended with `obstacle`.

    It counts the unconfirmed `rows`, since a user cannot tell how many a message held.
    """
    if isinstance(obstacle, TimeoutError):
        outcome = "no server took its place within peer_timeout"
    else:
        outcome = f"this client cannot go on with the server that took its place: {obstacle}"
    tail = f"; {rows} rows were written and not confirmed" if rows else ""
    return aionet.PeerLost(f"{loss}; {outcome}{tail}", loss.peer, rows)
