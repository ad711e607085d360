"""The limits, time-outs and credentials that both ends of a channel take."""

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
            size = getattr(self, key)
            if not isinstance(size, Integral) or not 0 < int(size) <= LARGEST_LIMIT:
                raise ValueError(f"{key} must be a positive whole number of bytes, not {size!r}")
            object.__setattr__(self, key, int(size))
        for key in ("peer_timeout", "connect_timeout"):
            seconds = getattr(self, key)
            if not isinstance(seconds, Real) or not float(seconds) > 0:
                raise ValueError(f"{key} must be a positive number of seconds, not {seconds!r}")
        if self.token is not None and not (
            isinstance(self.token, str) and 0 < len(self.token.encode()) <= MAX_TOKEN_BYTES
        ):
            raise ValueError(f"token must be None, or a string of 1 to {MAX_TOKEN_BYTES} bytes")
        if self.ssl is not None and not isinstance(self.ssl, SSLContext):
            raise TypeError(f"ssl must be an ssl.SSLContext or None, not {type(self.ssl).__name__}")
