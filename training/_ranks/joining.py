"""Finding out whether a run has other ranks, and connecting to them."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from training._ranks.alarm import Alarm
from training._ranks.many import ManyRanks
from training._ranks.one import Listener, Ranks

_runs = itertools.count()


@contextlib.contextmanager
def join_ranks(listener: Listener, *, cuda: bool) -> Iterator[Ranks]:
    """Wait for the ranks of the user's process group, or else of torchrun, if there are any."""
    if _world_size() == 1:
        yield Ranks()
        return
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            _start_default_group("cpu:gloo,cuda:nccl" if cuda else "gloo")
            stack.callback(dist.destroy_process_group)
        # Groups of the run's own, so that its exchanges never pair up with the user's.
        ranks = ManyRanks(_new_group(stack), Alarm(_new_group(stack), listener))
        stack.callback(ranks.close)
        yield ranks


def _new_group(stack: contextlib.ExitStack) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend="gloo")
    stack.callback(dist.destroy_process_group, group)
    return group


def _world_size() -> int:
    if not torch.distributed.is_available():
        return 1
    if dist.is_initialized():
        return dist.get_world_size()
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if launched else 1


def _start_default_group(backend: str) -> None:
    store, rank, size = _rendezvous()
    # torchrun's store outlives a group, and would hand a later one the addresses of the first.
    prefix = f"aionet/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
    hook = sys.excepthook
    store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    sys.excepthook = hook  # torch replaces it for good.


@functools.cache
def _rendezvous() -> Any:
    """Return torchrun's store, this rank, and the number of ranks."""
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
