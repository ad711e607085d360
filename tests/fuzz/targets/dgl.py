"""The reader of DGL's frames. What decodes must survive being sent on."""

import numpy as np

from aionet._session.dgl_frames import DglParser, encode
from aionet._session.handshake import SIZE
from aionet.dgl import RPCMessage
from tests.fuzz.streams import BLOCK, as_input, fingerprint, read_two_ways, read_valid


def check(data):
    # A DGL stream that is cut is never resumed.
    messages = read_two_ways(data, DglParser, resume_at=None)
    messages = [each for each in messages if all(map(_is_safe_for_dgl, each.tensors))]
    assert fingerprint(read_valid(DglParser, _stream(*messages))) == fingerprint(messages)


def _is_safe_for_dgl(array):
    """The other shapes are read, but never sent."""
    return array.ndim > 0 and (0 not in array.shape or len(array) == 0)


def _stream(*messages):
    pieces = [piece for message in messages for piece in encode(message)]
    return b"".join(piece if isinstance(piece, bytes) else piece.tobytes() for piece in pieces)


def seeds():
    small = [np.ones((2, 1), dtype) for dtype in ("u1", "i2", "i8", "f2", "f4")]
    large = np.frombuffer(BLOCK * 3, "<f4").reshape(3, -1)
    for tensors in ([], small[1:2], small, [np.zeros((0, 3))], [large, small[0]]):
        for data in (b"", b"request", BLOCK * 3):
            message = RPCMessage(1, 2, 3, 4, data, tensors, 5)
            yield as_input(_stream(message))
            yield as_input(_stream(message, message) + SIZE.pack(0), bytes([1, 5, 7, 1, 30, 200]))
