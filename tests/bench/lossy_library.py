"""A transport that drops one message of the second batch."""

from contextlib import asynccontextmanager

from bench.transport.libraries import streams

receiver = streams.receiver


@asynccontextmanager
async def sender(address, payload):
    async with streams.sender(address, payload) as (send_each, flush):
        yield lambda batch: send_each(batch[batch is payload.batches[1] :]), flush
