"""Frames whose arrays lie in shared memory, while another thread writes all over that."""

import contextlib
import functools
import mmap
import threading

import numpy as np

from aionet._codec.segment import SEGMENT_BYTES, Segment, unshared
from aionet._errors import ProtocolError
from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet._session.parser import FrameParser
from aionet._sockets.memory_files import memory_file
from tests.aionet.wire import LARGE, drain, feed
from tests.fuzz.streams import BLOCK, MAX_MESSAGE_BYTES

HALF, UNIT = SEGMENT_BYTES // 2, 16384


def _pair():
    with memory_file(SEGMENT_BYTES) as descriptor:
        ends = Segment(descriptor, is_client=True), Segment(descriptor, is_client=False)
        return *ends, np.frombuffer(mmap.mmap(descriptor, SEGMENT_BYTES), np.uint8)


@functools.cache
def _under_attack():
    """Return the server's segment, and the address of the half that it reads."""
    _, server, memory = _pair()
    start = server.draft((len(BLOCK),), np.dtype("u1")).ctypes.data - UNIT - HALF
    threading.Thread(target=_scribble, args=(memory,), daemon=True).start()
    return server, start


def _scribble(memory):
    rng = np.random.default_rng(0)
    while True:
        for half in (0, HALF):  # the marks, and the units that valid frames use
            size = int(rng.integers(1, 40 * UNIT))
            memory[half : half + size] = rng.integers(4 if size % 2 else 256, size=size, dtype="u1")


def check(data):
    segment, start = _under_attack()
    inbox = Inbox("peer", LARGE)
    parser = FrameParser(inbox, MAX_MESSAGE_BYTES)
    parser.share(segment)
    with contextlib.suppress(ProtocolError):
        feed(parser, data)
    outbox = Outbox(LARGE, LARGE)
    outbox.segment = segment  # Sending reads marks, which are the peer's to change too.
    for message in [inbox.pop() for _ in range(inbox.count)]:
        for array in _arrays(message):
            if array.flags.owndata or not start - HALF <= array.ctypes.data < start + 2 * HALF:
                continue
            assert start + UNIT <= array.ctypes.data <= start + HALF - array.nbytes
        assert outbox.put(message, True)
        unshared(message)
    drain(outbox)
    segment.trim()


def _arrays(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays(part)


def seeds():
    large = np.frombuffer(BLOCK * 2, "<f4").reshape(128, -1)
    for value in (BLOCK, bytearray(BLOCK), large, large.T, {"a": large, "b": "c", "d": BLOCK}):
        outbox = Outbox(LARGE, LARGE)
        outbox.segment = _pair()[0]
        for message in (value, [1, large.view("U4")], value):
            outbox.put(message, True)
            yield b"".join(outbox.gather())
