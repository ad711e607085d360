"""The handshake's part in sharing memory. Where any step fails, the socket carries everything."""

import contextlib
import resource
from collections.abc import Iterator

from aionet._channels.channel import Channel
from aionet._codec.segment import SEGMENT_BYTES, Segment
from aionet._log import get_logger
from aionet._sockets.link import Link
from aionet._sockets.memory_files import Mailbox, hand_over, memory_file

_log = get_logger(__name__)


@contextlib.contextmanager
def asking(channel: Channel, link: Link) -> Iterator[Mailbox | None]:
    """On the client, around a handshake: give the mailbox that its hello names, if any."""
    mailbox = None
    with _optional(channel):
        mailbox = Mailbox() if _wants(channel, link) else None
    with mailbox or contextlib.nullcontext():
        yield mailbox


def grant(channel: Channel, link: Link, ticket: str) -> bool:
    """On the server, before its welcome: return whether the client's mailbox now has a segment."""
    with _optional(channel):
        if ticket and _wants(channel, link):
            with memory_file(SEGMENT_BYTES) as descriptor:
                segment = Segment(descriptor, is_client=False)
                hand_over(descriptor, ticket)
            channel.share(segment)
            return True
    return False


def accept(channel: Channel, mailbox: Mailbox) -> None:
    """On the client, after a welcome that grants it. Raises ProtocolError for an unsafe file."""
    with _optional(channel), mailbox.collect(SEGMENT_BYTES) as descriptor:
        channel.share(Segment(descriptor, is_client=True))


def _wants(channel: Channel, link: Link) -> bool:
    # Under a limit on address space, a segment would take what the program needs.
    has_space = resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
    return channel.may_share and not channel.shares_memory and has_space and link.is_local


@contextlib.contextmanager
def _optional(channel: Channel) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _log.debug("memory is not shared", peer=channel.peer, cause=str(error))
