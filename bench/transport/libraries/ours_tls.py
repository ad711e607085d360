"""aionet over TLS. The receiver's address comes with the authority that signed its certificate."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trustme

from bench.transport.libraries import Receiving, Sending, ours
from bench.transport.payloads import Payload


@asynccontextmanager
async def sender(address: list[str], payload: Payload, copy: bool = True) -> AsyncIterator[Sending]:
    url, authority = address
    context = ssl.create_default_context(cadata=authority)
    async with ours.sender(url, payload, copy, context) as sending:
        yield sending


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    async with ours.receiver(payload, ssl=context) as (url, receive_some):
        yield [url, authority.cert_pem.bytes().decode()], receive_some
