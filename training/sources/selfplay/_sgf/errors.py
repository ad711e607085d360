"""A fault in one game, before the reader adds the file and the game's number."""

_SHOWN_BYTES = 40


class RecordError(Exception):
    """`move` counts from 1, and is None for a fault of the whole game."""

    def __init__(self, cause: str, move: int | None = None) -> None:
        super().__init__(cause)
        self.move = move


def shown(name: str, value: bytes) -> str:
    """A property, short and safe to print."""
    text = repr(value[:_SHOWN_BYTES].decode("utf-8", "replace"))[1:-1]
    return f"{name}[{text}{'...' if len(value) > _SHOWN_BYTES else ''}]"
