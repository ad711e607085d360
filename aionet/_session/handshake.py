"""The control frames of a session, and the checks on them. It does no I/O."""

import hmac
import json
import struct
from dataclasses import asdict, dataclass, field, fields
from enum import IntEnum
from typing import Any, TypeVar

from aionet._checks import LARGEST_LIMIT
from aionet._errors import ProtocolError, Refused

VERSION = 1
MAX_FRAME_BYTES = 4096
MAX_NAME_BYTES = 255
SIZE = struct.Struct("<q")

_MAGIC = b"aionet"
_MAX_REASON_CHARACTERS = 500
_HTTP_VERBS = (b"GET ", b"POST ", b"PUT ", b"HEAD ", b"OPTIONS ", b"DELETE ", b"PRI ", b"HTTP/")


class Kind(IntEnum):
    HELLO = 3
    WELCOME = 4
    REFUSAL = 5
    # The sender has seen the acknowledgement of its end-of-stream.
    BYE = 6
    # The listening side left its block normally.
    CLOSE = 7
    ABORT = 8


@dataclass(frozen=True, kw_only=True)
class Hello:
    service: str
    session: str
    # Rises with each connection, so that one which was delayed cannot displace a newer one.
    attempt: int
    resume: bool
    received: int
    max_message_bytes: int
    name: str
    token: str = field(repr=False)
    # Offers to stay the same client from one session to the next. 0 is left out.
    identity: int = 0
    # Asks for shared memory, with the ticket of the mailbox that is to get it.
    mailbox: str = field(default="", repr=False)
    late_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Welcome:
    name: str
    received: int
    max_message_bytes: int
    identity: int = 0  # the client's, if it is accepted
    shared_memory: bool = False
    late_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Refusal:
    reason: str
    retry: bool = False


# Keys that the first release lacks. With these values they are left out.
_ADDED = {"identity": 0, "mailbox": "", "shared_memory": False, "late_bytes": 0}
_Greeting = TypeVar("_Greeting", Hello, Welcome, Refusal)
_KINDS = {Hello: Kind.HELLO, Welcome: Kind.WELCOME, Refusal: Kind.REFUSAL}


def control_frame(kind: Kind, reason: str = "") -> bytes:
    return _frame(kind, reason[:_MAX_REASON_CHARACTERS].encode(errors="replace"))


def encode(greeting: Hello | Welcome | Refusal) -> bytes:
    values = {key: each for key, each in asdict(greeting).items() if key not in _ADDED or each}
    body = json.dumps(values, ensure_ascii=False).encode(errors="replace")
    return _frame(_KINDS[type(greeting)], _MAGIC + struct.pack("<H", VERSION) + body)


def is_tls(first_bytes: bytes) -> bool:
    return first_bytes[:2] in (b"\x16\x03", b"\x15\x03") and first_bytes[2:3] != b"\0"


def greeting_size(prefix: bytes) -> int:
    """The size of a connection's first frame, which is small or refused."""
    size: int = SIZE.unpack(prefix)[0]
    if 0 < size <= MAX_FRAME_BYTES:
        return size
    if prefix.startswith(_HTTP_VERBS):
        raise ProtocolError("it speaks HTTP, not aionet; check the port")
    if is_tls(prefix):
        raise ProtocolError("it speaks TLS; pass ssl= on both sides or on neither")
    raise ProtocolError(
        f"its first frame announces {size} bytes, but a handshake has 1 to {MAX_FRAME_BYTES}"
    )


def decode_hello(frame: bytes) -> Hello:
    hello = _decode(Hello, frame)
    if hello.name and not is_valid_name(hello.name):
        raise ProtocolError(f"its name is not 1 to {MAX_NAME_BYTES} bytes of printable text")
    return hello


def decode_answer(frame: bytes) -> Welcome | Refusal:
    return _decode(Refusal, frame) if frame[0] == Kind.REFUSAL else _decode(Welcome, frame)


def check_hello(hello: Hello, service: str, token: str | None) -> None:
    """Raises Refused unless this peer may use this service."""
    offered = hello.token.encode(errors="surrogatepass")
    if not hmac.compare_digest(offered, (token or "").encode()):
        if token is None:
            problem = "the client gave a token, but the server has none"
        else:
            problem = "the token is wrong" if offered else "the token is missing"
        raise Refused(f"{problem}; pass the same token= on both sides")
    if hello.service != service:
        fix = "a Sender needs a Receiver, a Client a Server, and a ReplayClient a ReplayServer"
        if hello.service.partition("/")[0] == service.partition("/")[0]:
            fix = "upgrade the older aionet"
        raise Refused(f"this address serves {service!r}, not {hello.service[:40]!r}; {fix}")


def is_valid_name(name: str) -> bool:
    return name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES


def printable(text: str) -> str:
    """A peer's words, made safe for a terminal or a log."""
    return "".join(c if c.isprintable() else "?" for c in text[:_MAX_REASON_CHARACTERS])


def _frame(kind: Kind, body: bytes) -> bytes:
    return SIZE.pack(1 + len(body)) + bytes([kind]) + body


def _decode(greeting: type[_Greeting], frame: bytes) -> _Greeting:
    if frame[:7] != bytes([_KINDS[greeting]]) + _MAGIC or len(frame) < 9:
        raise ProtocolError("its first frame is no aionet handshake; DGL needs protocol='dgl'")
    version = int.from_bytes(frame[7:9], "little")
    # A refusal reads the same in every version, so that a mismatch can be explained.
    if version != VERSION and frame[0] != Kind.REFUSAL:
        client, server = (version, VERSION) if greeting is Hello else (VERSION, version)
        raise ProtocolError(
            f"the client speaks version {client} of the protocol, and the server version {server}; "
            "upgrade the older aionet"
        )
    try:
        body = _ADDED | json.loads(frame[9:])
        # Unknown keys are ignored, which leaves room for additions.
        values: dict[str, Any] = {each.name: body[each.name] for each in fields(greeting)}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ProtocolError("its handshake is not JSON with the required keys") from None
    for each in fields(greeting):
        value = values[each.name]
        if type(value) is not each.type or (type(value) is int and not 0 <= value <= LARGEST_LIMIT):
            raise ProtocolError(f"its handshake has a bad {each.name!r}")
    return greeting(**values)
