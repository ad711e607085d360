"""The memory that a server keeps weights in, and that subscribers on its host read."""

import contextlib
import mmap
import os
import weakref

import numpy as np

from aionet._internal import memory_file
from rbcore.service._weights.frozen import Bytes, new_token
from rbcore.service._weights.limits import SMALL_BYTES


class SharedFile:
    """Raises OSError if descriptors or memory have run out.

    Attributes:
        token: tells a subscriber whether it has mapped this file before.
        is_reusable: false once a subscriber has gone that may still be reading it.
    """

    def __init__(self, size: int) -> None:
        self.token, self.is_reusable = new_token(), True
        with memory_file(size) as descriptor:
            os.posix_fallocate(descriptor, 0, size)  # else a lack of memory would be a SIGBUS
            self.mapping = mmap.mmap(descriptor, size)
            self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)


class Memory:
    """Gives a version the file of an earlier one, since that fills several times as fast."""

    def __init__(self, may_share: bool) -> None:
        self._may_share = may_share
        self._spares: dict[str, list[SharedFile]] = {}

    def take(self, name: str, size: int) -> tuple[Bytes, SharedFile | None]:
        """From any thread. The file is taken until the array and all its views have gone."""
        spares, file = self._spares.get(name, []), None
        with contextlib.suppress(IndexError):
            while True:  # the rest are freed here, since that may take too long for the loop
                spare = spares.pop()
                if file is None and spare.is_reusable and len(spare.mapping) == size:
                    file = spare
        if file is None and self._may_share and size > SMALL_BYTES:
            with contextlib.suppress(OSError):
                file = SharedFile(size)
        if file is None:
            return np.empty(size, np.uint8), None
        data = np.frombuffer(file.mapping, np.uint8)
        weakref.finalize(data, self._spares.setdefault(name, spares).append, file)
        return data, file

    def close(self) -> None:
        self._spares.clear()
