import logging
import socket
import ssl

import numpy as np
import pytest

import aionet
from tests.aionet.pairs import LOOPBACK, events, pair, received
from tests.aionet.values import assert_same


async def test_tls_carries_small_and_large_messages(tls):
    sent = [*range(5000), np.arange(1 << 21), b"end"]
    options = {"queue_bytes": 1 << 26, "token": "t"}
    async with pair(sender={"ssl": tls.client}, receiver={"ssl": tls.server}, **options) as both:
        for value in sent:
            await both[0].send(value)
        assert_same(await received(both[1], len(sent)), sent)


async def test_tls_survives_a_queue_that_is_always_full(tls):
    async with pair(sender={"ssl": tls.client}, receiver={"ssl": tls.server, "queue_bytes": 1}) as (
        sender,
        receiver,
    ):
        for number in range(200):
            await sender.send((number, bytes(5000)))
        assert [number for number, _ in await received(receiver, 200)] == list(range(200))


@pytest.mark.parametrize("mistake", ["untrusted", "no client certificate", "no ssl", "stray ssl"])
async def test_a_tls_mismatch_is_refused_at_once(tls, mistake):
    strict = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.authority.issue_cert("127.0.0.1").configure_cert(strict)
    tls.authority.configure_trust(strict)
    strict.verify_mode = ssl.CERT_REQUIRED
    server, client = {
        "untrusted": (tls.server, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)),
        "no client certificate": (strict, tls.client),
        "no ssl": (tls.server, None),
        "stray ssl": (None, tls.client),
    }[mistake]
    async with aionet.Receiver(LOOPBACK, senders=1, ssl=server) as receiver:
        with pytest.raises(aionet.Refused, match=f"{receiver.address}.*ssl="):
            await aionet.Sender(receiver.address, ssl=client, connect_timeout=5).__aenter__()
        assert receiver.stats() == {}


async def test_a_certificate_for_another_host_is_refused(tls):
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.authority.issue_cert("elsewhere.example").configure_cert(server)
    async with aionet.Receiver(LOOPBACK, senders=1, ssl=server) as receiver:
        with pytest.raises(aionet.Refused, match="mismatch"):
            await aionet.Sender(receiver.address, ssl=tls.client).__aenter__()


def test_a_context_for_the_wrong_side_is_refused(tls):
    with pytest.raises(ValueError, match="client's context"):
        aionet.Receiver(LOOPBACK, senders=1, ssl=tls.client)
    with pytest.raises(ValueError, match="server's context"):
        aionet.Sender("tcp://127.0.0.1:1", ssl=tls.server)


async def test_a_wrong_token_is_refused_and_no_token_is_ever_logged(caplog):
    caplog.set_level(logging.DEBUG)
    async with aionet.Receiver(LOOPBACK, senders=1, token="right-é-secret") as receiver:
        for token in ("wrong-secret", None):
            with pytest.raises(aionet.Refused, match="token is wrong or missing") as refusal:
                await aionet.Sender(receiver.address, token=token).__aenter__()
            assert "secret" not in str(refusal.value)
        async with aionet.Sender(receiver.address, token="right-é-secret") as sender:
            await sender.send(1)
        assert await received(receiver, 1) == [1]
    assert len(events(caplog, "refused")) == 2
    assert "secret" not in caplog.text


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_a_message_past_either_sides_limit_raises_at_send(side):
    async with pair(**{side: {"max_message_bytes": 1000}}) as (sender, receiver):
        with pytest.raises(ValueError, match="max_message_bytes is 1000"):
            await sender.send(bytes(1000))
        await sender.send(bytes(900))
        assert await received(receiver, 1) == [bytes(900)]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("address", ["tcp://localhost:0", "tcp://[::1]:0", "unix://{}/a b.sock"])
async def test_every_form_of_address_works_without_a_warning(address, tmp_path, caplog):
    if "::1" in address and not has_ipv6():
        pytest.skip("IPv6 is switched off")
    async with pair(address.format(tmp_path)) as (sender, receiver):
        await sender.send(np.arange(100_000))
        assert_same(await received(receiver, 1), [np.arange(100_000)])
    assert not list(tmp_path.iterdir())
    assert not caplog.records


async def test_a_stale_socket_file_is_replaced_but_a_live_one_or_a_plain_file_is_not(tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "stale"))
    (tmp_path / "notes").write_text("keep")
    async with pair(f"unix://{tmp_path}/stale"):
        for name in ("stale", "notes"):
            with pytest.raises(OSError, match="in use"):
                await aionet.Receiver(f"unix://{tmp_path}/{name}", senders=1).__aenter__()
    assert (tmp_path / "notes").read_text() == "keep"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1:5", "tcp://127.0.0.1", "tcp://:5", "tcp://h:65536", "tcp://::1:5", "unix://"),
        *("http://h:5", "tcp://*:5", "tcp://h:5/", "tcp://[h]:5", "tcp://a..b:5", ""),
    ],
)
def test_a_malformed_address_is_refused_with_the_right_form(address):
    for make in (aionet.Sender, lambda each: aionet.Receiver(each, senders=1)):
        with pytest.raises(ValueError, match="tcp://host:port"):
            make(address)


@pytest.mark.parametrize(
    "option",
    [
        *({"senders": 0}, {"senders": True}, {"senders": 1.5}, {"queue_bytes": 0}, {"token": ""}),
        *({"peer_timeout": float("nan")}, {"max_message_bytes": "1"}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        aionet.Receiver(LOOPBACK, **{"senders": 1} | option)
