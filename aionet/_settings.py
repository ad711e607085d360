"""The limits, time-outs and credentials that both ends of a channel take, and their checks."""

from dataclasses import dataclass, field
from ssl import SSLContext

from aionet._checks import LARGEST_LIMIT, check_count, check_seconds

QUEUE_BYTES = 16 << 20
MAX_MESSAGE_BYTES = 1 << 30
PEER_TIMEOUT = 30.0
CONNECT_TIMEOUT = 30.0

MAX_TOKEN_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class ChannelSettings:
    queue_bytes: int = QUEUE_BYTES
    max_message_bytes: int = MAX_MESSAGE_BYTES
    peer_timeout: float = PEER_TIMEOUT
    connect_timeout: float = CONNECT_TIMEOUT
    token: str | None = field(default=None, repr=False)
    ssl: SSLContext | None = None
    shared_memory: bool = True
    # How much the peer may acknowledge late, where no caller waits for acknowledgements.
    late_bytes: int = 0

    def __post_init__(self) -> None:
        for key in ("queue_bytes", "max_message_bytes"):
            object.__setattr__(self, key, check_count(key, getattr(self, key), most=LARGEST_LIMIT))
        for key in ("peer_timeout", "connect_timeout"):
            seconds = check_seconds(key, getattr(self, key), for_ever="math.inf")
            if not seconds > 0:
                raise ValueError(f"{key} must be a positive number of seconds, not {seconds:g}")
            object.__setattr__(self, key, seconds)
        if self.token is not None:
            _check_token(self.token)
        if self.ssl is not None and not isinstance(self.ssl, SSLContext):
            raise TypeError(f"ssl must be an ssl.SSLContext or None, not {type(self.ssl).__name__}")
        if not isinstance(self.shared_memory, bool):
            raise TypeError(f"shared_memory must be True or False, not {self.shared_memory!r}")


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
