import logging
import re
import shutil
import socket
import ssl
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import trustme

import aionet
from tests.aionet.pairs import LOOPBACK, events, pair, received
from tests.aionet.values import assert_same
from tests.waiting import until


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


def server_context(authority, *names, clients_of=None, **validity):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*names, **validity).configure_cert(context)
    if clients_of is not None:
        clients_of.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(authority, *, certified_by=None, **attributes):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    if certified_by is not None:
        certified_by.issue_cert("actor.example").configure_cert(context)
    for name, value in attributes.items():
        setattr(context, name, value)
    return context


def only_tls_1_3(context):
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


HERE = "127.0.0.1"
LONG_AGO = {"not_before": datetime(2001, 1, 1), "not_after": datetime(2002, 1, 1)}
REJECTED = "the client does not accept the server's certificate; the client's error says why"
# Both contexts, made from one authority; then what the client raises and the server logs.
TLS_MISTAKES = {
    "no ssl": (
        lambda ca: (server_context(ca, HERE), None),
        *["the server uses TLS and the client does not; pass ssl="] * 2,
    ),
    "stray ssl": (
        lambda ca: (None, client_context(ca)),
        "the client uses TLS and the server does not; pass ssl=",
        "it speaks TLS; pass ssl=",
    ),
    "untrusted": (
        lambda ca: (server_context(trustme.CA(), HERE), client_context(ca)),
        "the client does not trust the server's certificate; pass ssl= with that certificate",
        REJECTED,
    ),
    "another host": (
        lambda ca: (server_context(ca, "elsewhere.example"), client_context(ca)),
        "does not name 127.0.0.1; connect to a host that it names, or make one with "
        "subjectAltName=IP:127.0.0.1",
        REJECTED,
    ),
    "expired": (
        lambda ca: (server_context(ca, HERE, **LONG_AGO), client_context(ca)),
        "the server's certificate is not valid now; renew it",
        REJECTED,
    ),
    "no server certificate": (
        lambda ca: (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), client_context(ca)),
        *["call load_cert_chain on the server's context"] * 2,
    ),
    "no client certificate": (
        lambda ca: (server_context(ca, HERE, clients_of=ca), client_context(ca)),
        *["call load_cert_chain on the client's context"] * 2,
    ),
    "untrusted client": (
        lambda ca: (
            server_context(ca, HERE, clients_of=ca),
            client_context(ca, certified_by=trustme.CA()),
        ),
        "the server does not accept the client's certificate",
        "the server does not trust the client's certificate",
    ),
    "versions": (
        lambda ca: (
            only_tls_1_3(server_context(ca, HERE)),
            client_context(ca, maximum_version=ssl.TLSVersion.TLSv1_2),
        ),
        *["no TLS version in common"] * 2,
    ),
}


@pytest.mark.parametrize(
    ("contexts", "raised", "logged"), TLS_MISTAKES.values(), ids=list(TLS_MISTAKES)
)
async def test_a_tls_mistake_is_refused_with_its_cause_and_fix_on_both_sides(
    tls, caplog, contexts, raised, logged
):
    server, client = contexts(tls.authority)
    async with aionet.Receiver(LOOPBACK, senders=1, ssl=server) as receiver:
        with pytest.raises(aionet.Refused, match=receiver.address) as refusal:
            await aionet.Sender(receiver.address, ssl=client).__aenter__()
        assert raised in str(refusal.value)
        assert logged in (await until(lambda: events(caplog, "refused")))[-1]["cause"]
        assert receiver.stats() == {}


async def test_on_a_unix_socket_the_certificate_must_name_localhost(tls, tmp_path):
    server = server_context(tls.authority, HERE)
    async with aionet.Receiver(f"unix://{tmp_path}/s", senders=1, ssl=server) as receiver:
        with pytest.raises(aionet.Refused, match="subjectAltName=DNS:localhost"):
            await aionet.Sender(receiver.address, ssl=tls.client).__aenter__()


@pytest.mark.skipif(not shutil.which("openssl"), reason="the recipe needs the openssl command")
def test_the_manuals_recipe_for_a_certificate_and_a_token_works(tmp_path):
    page = (Path(__file__).parents[2] / "docs/howto/secure.md").read_text()
    recipe, example = re.findall(r"^```\w.*?\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)
    for command in (["sh", "-ec", recipe], [sys.executable, "-W", "error", "-c", example]):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    assert result.stdout == "hello\n"


def test_a_context_for_the_wrong_side_is_refused(tls):
    with pytest.raises(ValueError, match="client's context"):
        aionet.Receiver(LOOPBACK, senders=1, ssl=tls.client)
    with pytest.raises(ValueError, match="server's context"):
        aionet.Sender("tcp://127.0.0.1:1", ssl=tls.server)


async def test_a_wrong_token_is_refused_and_no_token_is_ever_logged(caplog):
    caplog.set_level(logging.DEBUG)
    async with aionet.Receiver(LOOPBACK, senders=1, token="right-é-secret") as receiver:
        for token, cause in [("wrong-secret", "token is wrong;"), (None, "token is missing;")]:
            with pytest.raises(aionet.Refused, match=cause) as refusal:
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


async def test_an_address_where_nothing_listens_gets_advice(tmp_path):
    with socket.socket() as bound:
        bound.bind((HERE, 0))
        for address, advice in [
            (f"tcp://{HERE}:{bound.getsockname()[1]}", "connection refused; .* listen on 0.0.0.0"),
            (f"unix://{tmp_path}/none", "nothing listens there; check the path"),
        ]:
            with pytest.raises(TimeoutError, match=f"{address} within 0.05 s: {advice}"):
                await aionet.Sender(address, connect_timeout=0.05).__aenter__()
