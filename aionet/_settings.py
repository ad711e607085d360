"""The limits, time-outs and credentials that both ends of a channel take, and their checks."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from ssl import SSLContext

QUEUE_BYTES = 16 << 20
MAX_MESSAGE_BYTES = 1 << 30
PEER_TIMEOUT = 30.0
CONNECT_TIMEOUT = 30.0

MAX_TOKEN_BYTES = 1024
LARGEST_LIMIT = 1 << 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    queue_bytes: int = QUEUE_BYTES
    max_message_bytes: int = MAX_MESSAGE_BYTES
    peer_timeout: float = PEER_TIMEOUT
    connect_timeout: float = CONNECT_TIMEOUT
    token: str | None = field(default=None, repr=False)
    ssl: SSLContext | None = None

    def __post_init__(self) -> None:
        for key in ("queue_bytes", "max_message_bytes"):
            object.__setattr__(self, key, check_count(key, getattr(self, key)))
        for key in ("peer_timeout", "connect_timeout"):
            seconds = _as_seconds(key, getattr(self, key), for_ever="math.inf")
            if not seconds > 0:
                raise ValueError(f"{key} must be a positive number of seconds, not {seconds:g}")
            object.__setattr__(self, key, seconds)
        if self.token is not None:
            _check_token(self.token)
        if self.ssl is not None and not isinstance(self.ssl, SSLContext):
            raise TypeError(f"ssl must be an ssl.SSLContext or None, not {type(self.ssl).__name__}")


def check_timeout(timeout: object) -> float | None:
    """Return a call's `timeout=` as a float, or None for no limit."""
    if timeout is None:
        return None
    seconds = _as_seconds("timeout", timeout, for_ever="None")
    if not seconds >= 0:
        raise ValueError(
            f"timeout must be 0 or more seconds, or None to wait for ever, not {seconds:g}"
        )
    return None if seconds == math.inf else seconds


def check_count(what: str, value: object) -> int:
    """Return `value` as an int, if it is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if not 1 <= int(value) <= LARGEST_LIMIT:
        raise ValueError(f"{what} must be from 1 to 2**60, not {value}")
    return int(value)


def _as_seconds(what: str, value: object, *, for_ever: str) -> float:
    # The concrete types come first because they are much quicker to test for.
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(
            f"{what} must be a number of seconds, or {for_ever} to wait for ever, not {value!r}"
        )
    return float(value)


def _check_token(token: object) -> None:
    if not isinstance(token, str):
        raise TypeError(f"token must be a string or None, not {type(token).__name__}")
    # This also keeps a hello within its frame: JSON takes six bytes for a control character.
    if not token.isprintable():
        raise ValueError(
            "token must be one line of printable text; call .strip() on one read from a file"
        )
    if not 0 < len(token.encode()) <= MAX_TOKEN_BYTES:
        raise ValueError(f"token must be None, or a string of 1 to {MAX_TOKEN_BYTES} bytes")
