"""A connection's first frame, as the listener and the dialer read it."""

from contextlib import suppress

from aionet._errors import ProtocolError, Refused
from aionet._session import handshake
from aionet._session.handshake import SIZE, Hello, Refusal, Welcome


def check(data):
    # The size is checked apart from the frame, so that a change in length spoils no input.
    prefix, frame = data[: SIZE.size], data[SIZE.size :][: handshake.MAX_FRAME_BYTES]
    if not frame:
        return
    with suppress(ProtocolError):
        assert 0 < handshake.greeting_size(prefix) <= handshake.MAX_FRAME_BYTES
    with suppress(ProtocolError):
        answer = handshake.decode_answer(frame)
        if isinstance(answer, Refusal):
            assert handshake.printable(answer.reason).isprintable()
    with suppress(ProtocolError):
        _check_admission(handshake.decode_hello(frame))


def _check_admission(hello):
    try:
        handshake.check_hello(hello, "stream", "secret")
    except Refused:
        assert (hello.service, hello.token) != ("stream", "secret")
    else:
        assert (hello.service, hello.token) == ("stream", "secret")


def seeds():
    counts = {"received": 3, "max_message_bytes": 1 << 30}
    hello = handshake.encode(
        Hello(
            service="stream",
            session="abc",
            attempt=1,
            resume=False,
            name="é",
            token="secret",
            **counts,
        )
    )
    yield from (
        hello,
        hello.replace(b"secret", rb"\ud800"),
        hello.replace("é".encode(), rb"\udc00"),
    )
    yield handshake.encode(Welcome(name="a", **counts))
    yield handshake.encode(Refusal(reason="no\x1b", retry=True))
    yield from (b"GET / HTTP/1.1\r\n", b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc")
    yield hello[:17] + b"[" * 3000
