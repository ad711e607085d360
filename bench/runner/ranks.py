"""Timing a loop's steps on two gloo ranks, each in a process of its own."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from bench.harness import Process, Program, answers


@contextmanager
def two_ranks(**params: Any) -> Iterator[Callable[[float], float]]:
    with ExitStack() as stack:
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        programs = (
            Program(f"{__name__}:one", {"rank": n, "store": store, **params}) for n in (0, 1)
        )
        ranks = [stack.enter_context(Process(program)) for program in programs]
        answers(ranks)

        def run_round(seconds: float) -> float:
            for rank in ranks:
                rank.request("epoch")
            return float(max(answers(ranks)))

        yield run_round


@contextmanager
def one(rank: int, store: str, **params: Any) -> Iterator[SimpleNamespace]:
    import torch.distributed as dist

    from bench.runner.steps import step_time

    # What torchrun would set, for the peers to find.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    with step_time(**params) as run_round:
        yield SimpleNamespace(epoch=lambda: run_round(0))
    dist.destroy_process_group()
