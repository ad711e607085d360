"""A learner that hosts the server, and actors in processes of their own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from time import monotonic
from types import SimpleNamespace

import torch

from bench.harness import Process, Program, answers
from bench.weights.model import WARM_UPS, check, checksum, state_of, train
from rbcore.service import ReplayClient, ReplayServer

ANY_PORT = "tcp://127.0.0.1:0"

Round = Callable[[float], Awaitable[dict[str, float]]]


@contextlib.contextmanager
def _turns() -> Iterator[list[float]]:
    """Gather the gaps between ticks of 1 ms."""
    loop, gaps = asyncio.get_running_loop(), []
    timer: asyncio.Handle

    def tick(last: float) -> None:
        nonlocal timer
        gaps.append(monotonic() - last)
        timer = loop.call_later(0.001, tick, monotonic())

    timer = loop.call_soon(tick, monotonic())
    try:
        yield gaps
    finally:
        timer.cancel()


@contextlib.asynccontextmanager
async def actor(address: str, size: int, shared_memory: bool) -> AsyncIterator[object]:
    state = state_of(size, is_random=False)
    async with ReplayClient(address, shared_memory=shared_memory) as client:

        async def load(after: int) -> tuple[float, float]:
            with _turns() as gaps:
                await client.latest("policy", newer_than=after, into=state)
                ended = monotonic()
                await asyncio.sleep(0.002)  # for the tick that measures the last turn
            return ended, max(gaps)

        yield SimpleNamespace(load=load, checksum=lambda: checksum(state))


@contextlib.asynccontextmanager
async def one_host(
    size: int, actors: int, figure: str, shared_memory: bool = True
) -> AsyncIterator[Round]:
    """`figure` is "time", or "longest turn" of any process's loop."""
    state = state_of(size, is_random=True)
    async with ReplayServer(ANY_PORT, {}) as server, contextlib.AsyncExitStack() as stack:
        params = {"address": server.address, "size": size, "shared_memory": shared_memory}
        processes = [Process(Program(f"{__name__}:actor", params)) for _ in range(actors)]
        for process in processes:
            stack.push_async_callback(asyncio.to_thread, process.__exit__, None)
        await asyncio.to_thread(answers, processes)

        async def run_round(seconds: float) -> dict[str, float]:
            train(state)
            for process in processes:
                process.request("load", after=server.status()["weights"].get("policy", 0))
            while not all(each["waiting_for"] for each in server.status()["clients"]):
                await asyncio.sleep(0.005)
            with _turns() as gaps:
                began = monotonic()
                await server.publish("policy", state)
                published = monotonic()
                ends, turns = zip(*await asyncio.to_thread(answers, processes), strict=True)
            for process in processes:
                process.request("checksum")
            check(state, await asyncio.to_thread(answers, processes))
            figures = {"time": max(ends) - began, "longest turn": max(*gaps, *turns)}
            return {"value": figures.pop(figure), "publish": published - began, **figures}

        for _ in range(WARM_UPS if figure == "time" else 0):
            await run_round(0)
        yield run_round


@contextlib.asynccontextmanager
async def bytes_sent(size: int, change: str, holds_last: bool) -> AsyncIterator[Round]:
    """A hundredth of the values take a `change` of one "step", or are "drawn" afresh."""
    state, model = (state_of(size, is_random=each, dtype=torch.bfloat16) for each in (True, False))
    async with ReplayServer(ANY_PORT, {}, shared_memory=False) as server:

        def sent() -> int:
            [client] = server.status()["clients"]
            return int(client["bytes_sent"])

        async def run_round(seconds: float) -> dict[str, float]:
            async with ReplayClient(server.address) as client:
                if holds_last:
                    await client.latest("policy", into=model)
                for tensor in state.values():
                    _change(tensor, change)
                before, began = sent(), monotonic()
                await server.publish("policy", state)
                await client.latest("policy", into=model)
                figures = {"value": sent() - before, "time": monotonic() - began}
            check(state, [checksum(model)])
            return figures

        await server.publish("policy", state)
        yield run_round


def _change(tensor: torch.Tensor, change: str) -> None:
    places = torch.randperm(len(tensor))[: len(tensor) // 100]
    if change == "step":
        tensor.view(torch.int16)[places] += (
            torch.randint(2, places.shape, dtype=torch.int16) * 2 - 1
        )
    else:
        tensor[places] = (torch.randn(len(places)) * 0.02).to(tensor.dtype)
