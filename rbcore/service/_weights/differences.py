"""A piece of weights as its difference from an earlier version: XOR, then zstd."""

import zlib

import numpy as np
import zstandard

from aionet._internal import Line, on_thread
from rbcore.service._weights.frozen import Bytes, Frozen

Difference = tuple[bytes, int]  # with the CRC-32 of the piece that it gives

_KEPT_VERSIONS = 3
_SAMPLE_STRIDE = 1021  # a prime, so that it meets every byte of a number equally often
_ENTRY_BYTES = 256


def is_promising(old: Bytes, new: Bytes) -> bool:
    """A glance at the bytes, which spares weights that change everywhere the whole attempt."""
    return bool(np.mean(old[::_SAMPLE_STRIDE] != new[::_SAMPLE_STRIDE]) < 1 / 3)


def encode(old: Bytes, new: Bytes) -> Difference | None:
    """None unless it is much smaller than `new`."""
    packed = zstandard.ZstdCompressor(level=1).compress((old ^ new).data)
    return (packed, zlib.crc32(new.data)) if len(packed) <= len(new) // 2 else None


def apply(old: Bytes, difference: Difference, new: Bytes) -> bool:
    """Fill `new`, and return whether it came out right."""
    packed, checksum = difference
    try:
        if zstandard.frame_content_size(packed) != len(new):
            return False
        changes = zstandard.ZstdDecompressor().decompress(packed)
    except zstandard.ZstdError:
        return False
    np.bitwise_xor(old, np.frombuffer(changes, np.uint8), out=new)
    return zlib.crc32(new.data) == checksum


class Differences:
    """For one name on a server: the versions that subscribers hold, and differences from them."""

    def __init__(self) -> None:
        self._held: dict[object, Frozen] = {}  # by subscriber, the latest to fetch last
        self._made: dict[tuple[int, int, int, int], Difference | None] = {}
        self._made_bytes = 0
        self._encoding = Line()

    def hold(self, subscriber: object, frozen: Frozen) -> None:
        self.forget(subscriber)
        self._held[subscriber] = frozen
        while len({each.token for each in self._held.values()}) > _KEPT_VERSIONS:
            del self._held[next(iter(self._held))]

    def forget(self, subscriber: object) -> None:
        self._held.pop(subscriber, None)

    def find(self, token: int, size: int) -> Frozen | None:
        held = self._held.values()
        return next((each for each in held if (each.token, len(each.data)) == (token, size)), None)

    def clear(self) -> None:
        self._made, self._made_bytes = {}, 0

    async def between(self, old: Frozen, new: Frozen, start: int, stop: int) -> Difference | None:
        """Subscribers that ask for the same one share the work."""
        key, pieces = (
            (old.token, new.token, start, stop),
            (old.data[start:stop], new.data[start:stop]),
        )
        if not is_promising(*pieces):
            return None
        async with self._encoding:
            if key in self._made:
                return self._made[key]
            difference = await on_thread(lambda: encode(*pieces))
            if self._made_bytes < len(new.data) // 2:
                self._made[key] = difference
                self._made_bytes += _ENTRY_BYTES + (len(difference[0]) if difference else 0)
            return difference
