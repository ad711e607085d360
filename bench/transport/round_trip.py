"""The time for one small message to reach another process and come back."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib import import_module
from itertools import chain, cycle, islice
from time import perf_counter
from types import SimpleNamespace

import numpy as np

from bench.harness import Corrupt, Program, answers
from bench.transport.ends import both_ends
from bench.transport.payloads import Bytes

MIN_TRIPS = 500  # fewer would leave too few beyond the 99th percentile


@contextmanager
def latency(library: str, size: int, loop: str) -> Iterator[Callable[[float], dict[str, float]]]:
    """Start both ends, and yield the round. Its count comes from the last round's median."""
    params = {"library": f"bench.transport.libraries.{library}"}
    with both_ends(
        Program(f"{__name__}:calling_end", params | {"size": size}, loop=loop),
        Program(f"{__name__}:echoing_end", params, loop=loop),
    ) as (caller, echo):

        def travel(trips: int) -> dict[str, float]:
            echo.request("echo", trips=trips)
            caller.request("call", trips=trips)
            return dict(answers([caller, echo])[0])

        def run_round(seconds: float) -> dict[str, float]:
            figures.update(travel(max(MIN_TRIPS, round(seconds / figures["value"]))))
            return figures

        echo.call("accept")
        figures = travel(MIN_TRIPS)
        yield run_round


@asynccontextmanager
async def calling_end(library: str, size: int, address: str) -> AsyncIterator[object]:
    messages = cycle(chain.from_iterable(Bytes(size).batches))
    async with import_module(library).dial(address) as (send, receive):

        async def call(trips: int) -> dict[str, float]:
            times = []
            for message in islice(messages, trips):
                began = perf_counter()
                await send(message)
                reply = await receive()
                times.append(perf_counter() - began)
                if reply != message:
                    raise Corrupt(f"reply {len(times)} is not the message that was sent")
            return {"value": float(np.median(times)), "p99": float(np.percentile(times, 99))}

        yield SimpleNamespace(call=call)


@asynccontextmanager
async def echoing_end(library: str) -> AsyncIterator[object]:
    async with import_module(library).listen() as (address, wait_for_caller):
        duplex = []

        async def accept() -> None:
            duplex.extend(await wait_for_caller())

        async def echo(trips: int) -> None:
            send, receive = duplex
            for _ in range(trips):
                await send(await receive())

        yield SimpleNamespace(address=lambda: address, accept=accept, echo=echo)
