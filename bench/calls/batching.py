"""Calls a second that a server answers by batching an MLP's forward pass."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from importlib import import_module
from itertools import pairwise
from time import monotonic, process_time
from types import SimpleNamespace

import numpy as np

from bench.calls import Array, Ask, Forward
from bench.harness import Corrupt, Process, Program, answers

WIDTHS = (32, 256, 256, 8)
MAX_SIZE, MAX_WAIT = 64, 0.002
OBSERVATIONS = 4096
MIN_CALLS = 10  # for each caller, in a round
ONE_THREAD = ["env", "OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"]


def make_model() -> Forward:
    random = np.random.default_rng(0)
    *hidden, last = [
        random.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)
        for inputs, outputs in pairwise(WIDTHS)
    ]

    def forward(values: list[Array]) -> Array:
        rows = np.array(values)
        for weights in hidden:
            rows = np.maximum(rows @ weights, 0)
        result: Array = rows @ last
        return result

    return forward


@contextmanager
def rate(
    library: str, sharing: str, processes: int, callers: int
) -> Iterator[Callable[[float], dict[str, float]]]:
    """Start the server and the callers, and yield the round. Its count comes from the last one."""
    with ExitStack() as stack:

        def start(entry: str, **params: object) -> Process:
            params["library"] = library
            program = Program(f"{__name__}:{entry}", params, prefix=ONE_THREAD)
            process = stack.enter_context(Process(program))
            process.answer()
            return process

        server = start("serving_end")
        where = {"address": server.call("address"), "callers": callers // processes}
        ends = [start("calling_end", sharing=sharing, seed=n, **where) for n in range(processes)]

        def cpu_seconds() -> float:
            return float(sum(process.call("cpu_seconds") for process in (server, *ends)))

        def call(each: int) -> dict[str, float]:
            calls, cpu = each * callers, cpu_seconds()
            server.request("answer", calls=calls)
            for end in ends:
                end.request("call", each=each)
            began, ended = zip(*answers([*ends, server])[:-1], strict=True)
            cpu = cpu_seconds() - cpu
            for end in ends:
                end.call("check")
            return {"value": calls / (max(ended) - min(began)), "CPU a call": cpu / calls}

        def run_round(seconds: float) -> dict[str, float]:
            figures.update(call(max(MIN_CALLS, round(seconds * figures["value"] / callers))))
            return figures

        figures = call(MIN_CALLS)
        yield run_round


@asynccontextmanager
async def serving_end(library: str) -> AsyncIterator[object]:
    async with import_module(library).serve(make_model(), MAX_SIZE, MAX_WAIT) as (address, answer):
        yield SimpleNamespace(address=lambda: address, answer=answer, cpu_seconds=process_time)


@asynccontextmanager
async def calling_end(
    library: str, sharing: str, seed: int, address: str, callers: int
) -> AsyncIterator[object]:
    random = np.random.default_rng(seed)
    values = list(random.standard_normal((OBSERVATIONS, WIDTHS[0]), np.float32))
    expected = make_model()(values)
    asked: list[list[int]] = []
    got: list[list[Array]] = []

    async def call_as(ask: Ask, indexes: list[int]) -> list[Array]:
        return [await ask(values[index]) for index in indexes]

    def check() -> None:
        results: Array = np.array(got)
        wanted = expected[asked]
        # A row's last digits depend on the size of its batch.
        if results.shape != wanted.shape or not np.allclose(results, wanted, atol=1e-4):
            raise Corrupt("an answer is not the model's output for its own call")
        got.clear()

    async with import_module(library).connect(address, callers, sharing) as asks:

        async def call(each: int) -> tuple[float, float]:
            asked[:] = random.integers(OBSERVATIONS, size=(callers, each)).tolist()
            began = monotonic()
            got[:] = await asyncio.gather(*map(call_as, asks, asked))
            return began, monotonic()

        yield SimpleNamespace(call=call, check=check, cpu_seconds=process_time)
