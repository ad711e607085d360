"""The kinds of message, each with its check. Both ends make the same ones from a seed."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

BATCHES = 3
BATCH_BYTES = 64 * 1024
BATCH_MESSAGES = 256
SAMPLED_BYTES = 16
FLOAT, FLAG = np.dtype(np.float32), np.dtype(bool)


class Payload(ABC):
    """A cycle of distinct messages, cut into batches that are checked together.

    Checking a batch at once keeps Python calls out of the loop over messages.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.batch_length = max(1, min(BATCH_MESSAGES, BATCH_BYTES // size))
        random = np.random.default_rng(0)
        self.batches = [
            [self._make(random) for _ in range(self.batch_length)] for _ in range(BATCHES)
        ]

    @abstractmethod
    def _make(self, random: np.random.Generator) -> Any: ...

    @abstractmethod
    def is_intact(self, received: list[Any], number: int) -> bool:
        """Compare everything with batch `number`."""

    def is_in_order(self, received: list[Any], number: int) -> bool:
        """Compare enough of each message to tell which it is. This runs while the clock does."""
        return self.is_intact(received, number)

    def count_in(self, queue_bytes: int) -> int:
        """Convert a queue's bound for a library that counts messages. Two let its ends overlap."""
        return max(2, queue_bytes // self.size)

    def encoded(self, messages: list[Any]) -> Iterable[bytes | memoryview]:
        """Convert messages for a library that carries only bytes."""
        return messages

    def decoded(self, frames: list[Any]) -> list[Any]:
        return frames


class Bytes(Payload):
    def _make(self, random: np.random.Generator) -> bytes:
        return random.bytes(self.size)

    def is_intact(self, received: list[Any], number: int) -> bool:
        return received == self.batches[number]


class Array(Payload):
    """One large array. Both ends know its type, so the peers send nothing but its bytes."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._stride = (size - 1) // (SAMPLED_BYTES - 1)
        self._samples = [self._samples_of(batch) for batch in self.batches]

    def _make(self, random: np.random.Generator) -> Any:
        return random.integers(256, size=self.size, dtype=np.uint8)

    def is_intact(self, received: list[Any], number: int) -> bool:
        pairs = zip(received, self.batches[number], strict=True)
        return all(got.dtype == sent.dtype and np.array_equal(got, sent) for got, sent in pairs)

    def is_in_order(self, received: list[Any], number: int) -> bool:
        return self._samples_of(received) == self._samples[number]

    def encoded(self, messages: list[Any]) -> Iterable[memoryview]:
        return map(memoryview, messages)

    def decoded(self, frames: list[Any]) -> list[Any]:
        return [np.frombuffer(frame, np.uint8) for frame in frames]

    def _samples_of(self, batch: list[Any]) -> list[tuple[int, bytes]]:
        return [(array.size, array[:: self._stride].tobytes()) for array in batch]


class Transition(Payload):
    """A dict of five small arrays."""

    def __init__(self) -> None:
        super().__init__(size=(17 + 6 + 1 + 17) * 4 + 1)
        self._rewards = [self._rewards_of(batch) for batch in self.batches]

    def _make(self, random: np.random.Generator) -> dict[str, Any]:
        return {
            "obs": random.random(17, np.float32),
            "action": random.random(6, np.float32),
            "reward": random.random(1, np.float32),
            "next_obs": random.random(17, np.float32),
            "done": random.random(1) < 0.5,
        }

    def is_intact(self, received: list[Any], number: int) -> bool:
        return self._contents_of(received) == self._contents_of(self.batches[number])

    def is_in_order(self, received: list[Any], number: int) -> bool:
        return self._rewards_of(received) == self._rewards[number]

    def encoded(self, messages: list[Any]) -> Iterable[bytes]:
        # The default protocol, as in `send_pyobj`. Protocol 5 is no faster for small arrays.
        return map(pickle.dumps, messages)

    def decoded(self, frames: list[Any]) -> list[Any]:
        return list(map(pickle.loads, frames))

    @staticmethod
    def _rewards_of(batch: list[Any]) -> list[float]:
        return [message["reward"].item() for message in batch]

    @staticmethod
    def _contents_of(batch: list[Any]) -> list[dict[str, Any]]:
        return [{k: (v.dtype, v.shape, v.tobytes()) for k, v in m.items()} for m in batch]


class PackedTransition(Transition):
    """The same dicts without pickle: both ends know the layout, so only the values travel."""

    def encoded(self, messages: list[Any]) -> Iterable[bytes]:
        return [b"".join(message.values()) for message in messages]

    def decoded(self, frames: list[Any]) -> list[Any]:
        return list(map(self._unpacked, frames))

    @staticmethod
    def _unpacked(frame: bytes) -> dict[str, Any]:
        floats = np.frombuffer(frame, FLOAT, 41)  # slicing it costs less than a call for each field
        return {
            "obs": floats[:17],
            "action": floats[17:23],
            "reward": floats[23:24],
            "next_obs": floats[24:],
            "done": np.frombuffer(frame, FLAG, 1, 41 * 4),
        }


KINDS: dict[str, Callable[..., Payload]] = {
    "bytes": Bytes,
    "array": Array,
    "transition": Transition,
    "packed transition": PackedTransition,
}


def make_payload(kind: str, **params: Any) -> Payload:
    return KINDS[kind](**params)
