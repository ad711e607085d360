"""How large weights may be, and the sizes at which they are handled in another way."""

from typing import NamedTuple

from aionet._internal import LARGEST_LIMIT, MAX_MESSAGE_BYTES, check_count

MAX_WEIGHT_BYTES = 32 << 30
SMALL_BYTES = 256 << 10  # up to here, more round trips would cost more than they could save
PIECE_BYTES = 4 << 20
TURN_BYTES = 64 << 20  # up to here, no other task sees a model while it is half copied


class _Default(int):
    """A number that the user has not given."""


DEFAULT_MESSAGE_BYTES: int = _Default(MAX_MESSAGE_BYTES)


class Limits(NamedTuple):
    """`setting` names the argument that `weights` came from."""

    weights: int = MAX_WEIGHT_BYTES
    message: int = MAX_MESSAGE_BYTES
    setting: str = "max_weight_bytes"

    @classmethod
    def of(cls, max_weight_bytes: int | None, max_message_bytes: int) -> "Limits":
        message = int(max_message_bytes)
        if max_weight_bytes is not None:
            return cls(
                check_count("max_weight_bytes", max_weight_bytes, most=LARGEST_LIMIT), message
            )
        if isinstance(max_message_bytes, _Default):
            return cls()
        return cls(message, message, "max_message_bytes")

    def check(self, size: int, whose: str) -> None:
        if size > self.weights:
            raise ValueError(
                f"the weights take {size} bytes, but the {whose}'s {self.setting} is "
                f"{self.weights}. Give it a larger max_weight_bytes."
            )

    def piece(self, peers_message: int) -> int:
        """The bytes in a piece, which leave room for the rest of its message."""
        return max(1, min(PIECE_BYTES, self.message // 2, peers_message // 2))
