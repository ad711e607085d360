"""A replay buffer in a checkpoint: its snapshot, as a tensor of bytes."""

import io
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rbcore._internal import ArrayBuffer, overwrite_from_snapshot, write_snapshot


class BufferState:
    """Saves a buffer, and restores it in place, so that its loaders go on drawing from it."""

    def __init__(self, buffer: ArrayBuffer) -> None:
        self._buffer = buffer

    def state_dict(self) -> dict[str, torch.Tensor]:
        file = io.BytesIO()
        write_snapshot(self._buffer, file)
        return {"snapshot": torch.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))}

    def load_state_dict(self, state: Any, /) -> None:
        """Replace the buffer's contents. One with other settings is refused, and keeps its rows."""
        if not isinstance(state, dict) or "snapshot" not in state:
            raise ValueError("what was saved under this name is not a buffer")
        # A script that fills its buffer before the run has just done so again.
        file = io.BufferedReader(_ArrayFile(state["snapshot"].numpy()))
        overwrite_from_snapshot(self._buffer, file)


class _ArrayFile(io.RawIOBase):
    """Reads an array where it lies. `BytesIO` would copy it whole, with the GIL held."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def readinto(self, target: Any, /) -> int:
        room = np.frombuffer(target, np.uint8)
        part = self._data[self._position : self._position + len(room)]
        room[: len(part)] = part
        self._position += len(part)
        return len(part)
