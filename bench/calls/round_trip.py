"""The time of one small call, measured as `bench.transport.round_trip` measures a message's."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import chain, cycle, islice
from time import perf_counter
from types import SimpleNamespace

import numpy as np

import aionet
from bench.calls.ours import ANY_PORT
from bench.harness import Corrupt, Program
from bench.transport.ends import both_ends
from bench.transport.payloads import Bytes
from bench.transport.round_trip import MIN_TRIPS


@contextmanager
def latency(size: int, blocking: bool) -> Iterator[Callable[[float], dict[str, float]]]:
    """Start both ends, and yield the round. Its count comes from the last round's median."""
    calling = Program(f"{__name__}:{'blocking' if blocking else 'calling'}_end", {"size": size})
    with both_ends(calling, Program(f"{__name__}:serving_end")) as (caller, _):

        def run_round(seconds: float) -> dict[str, float]:
            trips = max(MIN_TRIPS, round(seconds / figures["value"]))
            figures.update(caller.call("call", trips=trips))
            return figures

        figures: dict[str, float] = caller.call("call", trips=MIN_TRIPS)
        yield run_round


@asynccontextmanager
async def serving_end() -> AsyncIterator[object]:
    async with aionet.Server(ANY_PORT, {"echo": lambda value: value}) as server:
        yield SimpleNamespace(address=lambda: server.address)


@asynccontextmanager
async def calling_end(size: int, address: str) -> AsyncIterator[object]:
    messages = cycle(chain.from_iterable(Bytes(size).batches))
    async with aionet.Client(address) as client:

        async def call(trips: int) -> dict[str, float]:
            times = []
            for message in islice(messages, trips):
                began = perf_counter()
                reply = await client.call("echo", message)
                times.append(perf_counter() - began)
                _check(reply, message)
            return _figures(times)

        yield SimpleNamespace(call=call)


@contextmanager
def blocking_end(size: int, address: str) -> Iterator[object]:
    messages = cycle(chain.from_iterable(Bytes(size).batches))
    with aionet.BlockingClient(address) as client:

        def call(trips: int) -> dict[str, float]:
            times = []
            for message in islice(messages, trips):
                began = perf_counter()
                reply = client.call("echo", message)
                times.append(perf_counter() - began)
                _check(reply, message)
            return _figures(times)

        yield SimpleNamespace(call=call)


def _check(reply: object, message: object) -> None:
    if reply != message:
        raise Corrupt("a result is not the value that was sent")


def _figures(times: list[float]) -> dict[str, float]:
    return {"value": float(np.median(times)), "p99": float(np.percentile(times, 99))}
