"""Drives the framing without sockets."""

from itertools import pairwise

from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet._session.parser import FrameParser

LARGE = 1 << 30


def drain(outbox):
    stream = bytearray()
    while views := outbox.gather():
        chunk = b"".join(views)
        stream += chunk
        outbox.advance(len(chunk))
    return bytes(stream)


def encode(*messages):
    outbox = Outbox(LARGE, LARGE)
    for message in messages:
        assert outbox.put(message, True)
    return drain(outbox)


def feed(reader, data):
    """Give the reader these bytes, and return the control frames among them."""
    data, controls = memoryview(data), []
    while data:
        space = reader.space()
        count = min(len(space), len(data))
        space[:count] = data[:count]
        reader.advance(count)
        data = data[count:]
        controls += iter(reader.parse, None)
    reader.release_buffer()
    return controls


def decode(stream, cuts=(), max_message_bytes=LARGE):
    inbox = Inbox("peer", LARGE)
    reader = FrameParser(inbox, max_message_bytes)
    edges = [0, *sorted(cuts), len(stream)]
    for start, end in pairwise(edges):
        feed(reader, stream[start:end])
    return [inbox.pop() for _ in range(inbox.count)]
