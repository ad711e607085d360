"""The frame reader, layouts and the decoder. What decodes must survive being sent on."""

import numpy as np

from aionet._session.handshake import SIZE, Kind, control_frame
from aionet._session.parser import FrameParser
from tests.aionet.wire import encode
from tests.fuzz.streams import BLOCK, as_input, fingerprint, read_two_ways, read_valid

_MESSAGE = 1


def check(data):
    messages = read_two_ways(data, FrameParser, _resume_at)
    assert fingerprint(read_valid(FrameParser, encode(*messages))) == fingerprint(messages)


def _resume_at(reader, stream):
    position, left = 0, reader.received
    while left:
        [size] = SIZE.unpack_from(stream, position)
        left -= stream[position + SIZE.size] == _MESSAGE
        position += SIZE.size + size
    return position


def seeds():
    ack = SIZE.pack(9) + b"\2" + SIZE.pack(1)
    ending = ack + control_frame(Kind.ABORT, "why") + SIZE.pack(0) + control_frame(Kind.BYE)
    for value in _values():
        yield as_input(encode(value))
        yield as_input(encode(value, value) + ending, bytes([1, 5, 7, 1, 30, 200]))
    yield from map(as_input, _handwritten_frames())


def _handwritten_frames():
    """A tensor, without torch; then dtypes and keys that NumPy takes and later fails on."""
    yield _frame(b"\x0f\x08bfloat16" + _dtype(b"<i2") + b"\0\1" + SIZE.pack(2), bytes(4))
    for units in ((b"<m8[0s]", b"<m8[s]"), (b"<M8[Y]", b"<M8[as]")):
        entries = b"".join(b"\x0e" + _dtype(text) + b"\0" for text in units)
        yield _frame(b"\x0c\2\0\0\0" + entries, bytes(16))
    record = b'{"names":["a"],"formats":["<i8"],"offsets":[0],"titles":[1],"itemsize":8}'
    for text in (b"<U2", b">U2", record):
        yield _frame(b"\x0e" + _dtype(text), b"\1\0\0\0\xff\xff\xff\xff")


def _frame(layout, values):
    frame = b"\1\xff" + len(layout).to_bytes(4, "little") + bytes(8) + layout + values
    return SIZE.pack(len(frame)) + frame


def _dtype(text):
    return len(text).to_bytes(2, "little") + text


def _values():
    yield from (None, True, 5, -(10**30), 1.5, 2j, "é\ud800", b"ab", bytearray(b"ab"))
    yield from (np.str_("ab"), np.bytes_(b"ab"), [[[(), {}]]], {"a": 1, (2, b"k"): [None], 0.5: 1})
    yield {np.float32(1): 1, np.datetime64(1, "s"): 2, BLOCK: 3}
    inner = np.dtype([("x", "u1"), ("y", ">f4", (2,))], align=True)
    record = np.dtype([(("title", "a"), "<i2"), ("b", inner), ("c", "<U1")])
    for dtype in ("?", "u1", ">i4", "f2", "g", "G", "M8[ns]", "m8[3D]", "S3", "U2", "V3", record):
        yield [np.ones((2, 3), dtype), np.ones((), dtype)[()]]
    yield from (
        np.zeros(()),
        np.zeros((3, 0)),
        np.ones((2, 3), order="F"),
        np.ones((2, 2), inner).T,
    )
    large = np.frombuffer(BLOCK * 2, "<f4").reshape(128, -1)
    yield from (
        BLOCK,
        bytearray(BLOCK),
        large,
        large.T,
        {"a": large, "b": "c", "d": BLOCK, "e": 1j},
    )
    # Keys are never bulk, so this one outgrows the read buffer.
    yield {BLOCK * 9: None}
