"""Ranks that go through a run in step.

Each exchange starts with the same roll call, so a rank that fails anywhere can answer the
next one, whichever it is. For the same reason, gradients are averaged after the backward
pass and not by DDP's hooks within it, which a rank without a batch would never reach.
"""

import contextlib
import datetime
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from training._errors import Abandoned, RankError, SetupError
from training._ranks.alarm import ABANDON, STOP, SUSPEND, Alarm
from training._ranks.codec import decode, encode
from training._ranks.one import AlarmListener, Failure, Ranks, StepVote

T = TypeVar("T")

_YES, _CUT, _ABSENT, _NEEDY, _ENDING = 1, 2, 4, 8, 16
_NOTHING = torch.empty(0, dtype=torch.uint8)
# How long a rank that has failed waits for others that may be waiting for it inside the model.
_STUCK_AFTER = datetime.timedelta(seconds=10)
_SWAP = 1  # A tag, apart from that of `collect`.
_SWAPPED_BYTES = 2**24  # Beyond this, a second copy costs more than a second hop.
_runs = itertools.count()


class _Answers(NamedTuple):
    flags: list[int]
    sizes: list[int]
    """Of the messages that are to follow."""
    weights: list[float]


class ManyRanks(Ranks):
    def __init__(self, group: dist.ProcessGroup, alarm: Alarm) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._alarm = alarm
        self._answers = np.zeros((self.size, 3))
        self._rows = torch.from_numpy(self._answers).unbind()
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._cancelled = False
        self._ending = False
        self._lost = False

    def vote(
        self,
        *,
        weight: float | None = None,
        failure: Failure | None = None,
        cut: bool = False,
        absent: bool = False,
        needy: bool = False,
    ) -> StepVote:
        message = _NOTHING if failure is None else encode(vars(failure))
        own = _YES * (weight is not None) | _CUT * cut | _ABSENT * absent | _NEEDY * needy
        flags, sizes, weights = self._roll_call(own, message, weight or 0.0)
        failures = [Failure(**fields) for fields in self._spread(message, sizes).values()]
        active = [rank for rank, flag in enumerate(flags) if flag & _YES]
        good = {rank: weights[rank] for rank in active if not sizes[rank]}
        cut, absent, needy = (any(f & wish for f in flags) for wish in (_CUT, _ABSENT, _NEEDY))
        return StepVote(active, good, failures, cut, absent, needy)

    def any(self, flag: bool) -> bool:
        return any(self._roll_call(_YES * flag, _NOTHING).flags)

    def collect(self, value: T) -> list[T]:
        message = encode(value) if self.rank else _NOTHING
        sizes = self._roll_call(0, message).sizes
        with self._in_contact():
            if self.rank:
                dist.send(message, 0, self._group)
                return []
            messages = [torch.empty(size, dtype=torch.uint8) for size in sizes[1:]]
            for rank, message in enumerate(messages, start=1):
                dist.recv(message, rank, self._group)
        return [decode(message) for message in messages]

    def share(self, value: T, source: int = 0) -> T:
        message = encode(value) if self.rank == source else _NOTHING
        shared: T = self._spread(message, self._roll_call(0, message).sizes)[source]
        return value if self.rank == source else shared

    def start_alike(self, model: nn.Module, settings: dict[str, Any]) -> None:
        tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise SetupError("the model has lazy layers, which ranks cannot share. Call it once.")
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise SetupError("SyncBatchNorm hangs on uneven or failed steps. Use BatchNorm.")
        layout = {f"model's {key}": (tuple(t.shape), t.dtype) for key, t in tensors.items()}
        mine = {**settings, **layout}
        first = self.share(mine)
        for key in {**first, **mine}:
            if mine.get(key) != first.get(key):
                raise SetupError(
                    f"the ranks differ in their {key}: {mine.get(key)}, but {first.get(key)} on "
                    "rank 0. Set every rank up alike."
                )
        self._roll_call(0, _NOTHING)
        # fully_shard has given each rank its own part.
        self._copy((t for t in tensors.values() if not hasattr(t, "placements")), source=0)

    def align_buffers(self, model: nn.Module) -> None:
        self._roll_call(0, _NOTHING)
        self._copy(model.buffers(), source=0)

    @torch.no_grad()
    def sum_gradients(self, parameters: list[Tensor], share: float) -> None:
        with self._in_contact():
            for alike in _by_kind(p for p in parameters if p.requires_grad):
                own = [p.grad for p in alike]
                # A parameter that no rank used keeps no gradient, so the optimizer leaves it be.
                is_whole = all(gradient is not None for gradient in own)
                used = alike[0].new_ones(len(alike))
                if not is_whole:
                    used = used.new_tensor([gradient is not None for gradient in own])
                    own = [torch.zeros_like(p) if p.grad is None else p.grad for p in alike]
                flat = torch.cat([*(g.reshape(-1) for g in own if g is not None), used])
                flat[: -len(alike)].mul_(share)
                self._add_up(flat)
                *sums, used = torch.split(flat, [*(p.numel() for p in alike), len(alike)])
                are_used = [True] * len(alike) if is_whole else used.tolist()
                for parameter, total, is_used in zip(alike, sums, are_used, strict=True):
                    if is_used and parameter.is_contiguous():
                        parameter.grad = total.view(parameter.shape)
                    elif is_used:  # A fused optimizer needs the parameter's own strides.
                        parameter.grad = torch.empty_like(parameter).copy_(total.view_as(parameter))

    def copy_buffers(self, buffers: Iterable[Tensor], source: int) -> None:
        self._copy(buffers, source=source)

    def announce(self, *, stop: bool, suspend: bool, cancel: bool) -> None:
        if cancel:
            self._cancelled = True
        for signal, is_given in ((STOP, stop), (SUSPEND, suspend), (ABANDON, cancel)):
            if is_given:
                self._alarm.sound(signal)

    def fail(
        self, failure: Failure | None, *, others_may_be_stuck: bool
    ) -> tuple[Sequence[Failure], BaseException | None]:
        own = [] if failure is None else [failure]
        if self._lost:
            return own, None
        self._alarm.sound(ABANDON)
        try:
            if not self._ending:
                self._gather(_ENDING, 0, timeout=_STUCK_AFTER if others_may_be_stuck else None)
            message = encode((failure and vars(failure), self._cancelled))
            causes = self._spread(message, self._gather(_ENDING, len(message)).sizes)
        except RankError as error:
            return own, None if own or self._cancelled else error
        failures = [Failure(**fields) for fields, _ in causes.values() if fields]
        if own:
            return failures, None
        if failures:
            return failures, failures[0].as_error()
        if self._cancelled:
            return [], Abandoned()
        rank = next((rank for rank, (_, cancelled) in causes.items() if cancelled), None)
        return [], RankError(f"{'a rank' if rank is None else f'rank {rank}'} was cancelled.")

    def close(self) -> None:
        self._alarm.close()
        del self._group  # Its threads last as long as any reference to it.

    def _roll_call(self, flags: int, message: Tensor, weight: float = 0.0) -> _Answers:
        answers = self._gather(flags, len(message), weight)
        if any(flag & _ENDING for flag in answers.flags):
            self._ending = True
            raise Abandoned
        return answers

    def _gather(
        self, flags: int, size: int, weight: float = 0.0, timeout: datetime.timedelta | None = None
    ) -> _Answers:
        self._answers[self.rank] = flags, size, weight
        with self._in_contact():
            self._swap(self._rows, timeout)
        all_flags, sizes, weights = self._answers.T.tolist()
        return _Answers(list(map(int, all_flags)), list(map(int, sizes)), weights)

    def _swap(self, parts: Sequence[Tensor], timeout: datetime.timedelta | None = None) -> None:
        """Fill each rank's part from that rank, in half the time that gloo's ring would take."""
        group: Any = self._group
        works = [group.recv([parts[rank]], rank, _SWAP) for rank in self._others]
        works += [group.send([parts[self.rank]], rank, _SWAP) for rank in self._others]
        for work in works:
            work.wait() if timeout is None else work.wait(timeout)

    def _add_up(self, own: Tensor) -> None:
        if self.size == 2 and own.is_cpu and own.nbytes <= _SWAPPED_BYTES:
            other = torch.empty_like(own)
            self._swap([other, own] if self.rank else [own, other])
            own.add_(other)
        else:
            dist.all_reduce(own, group=self._group_for(own))

    def _spread(self, own: Tensor, sizes: list[int]) -> dict[int, Any]:
        """Return the message of each rank that has one."""
        messages = {
            rank: own if rank == self.rank else torch.empty(size, dtype=torch.uint8)
            for rank, size in enumerate(sizes)
            if size
        }
        with self._in_contact():
            for rank, message in messages.items():
                dist.broadcast(message, rank, self._group)
        return {rank: decode(message) for rank, message in messages.items()}

    @torch.no_grad()
    def _copy(self, tensors: Iterable[Tensor], *, source: int) -> None:
        with self._in_contact():
            for alike in _by_kind(tensors):
                flat = torch.cat([tensor.reshape(-1) for tensor in alike])
                dist.broadcast(flat.view(torch.uint8), source, self._group_for(flat))
                parts = torch.split(flat, [tensor.numel() for tensor in alike])
                for tensor, part in zip(alike, parts, strict=True) if source != self.rank else ():
                    # An expanded constant cannot be written to. Through `data`, a graph that has
                    # saved the tensor stays valid.
                    if 0 not in tensor.stride():
                        tensor.data.copy_(part.view(tensor.shape))

    def _group_for(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self._group if tensor.is_cpu else None

    @contextlib.contextmanager
    def _in_contact(self) -> Iterator[None]:
        """After an exchange that broke off half-way, no other may be tried."""
        try:
            yield
        except Exception as error:
            self._lost = True
            cause = str(error).partition("\n")[0]
            raise RankError(
                f"rank {self.rank} lost contact with another rank. See that rank's output. {cause}"
            ) from error


def _by_kind(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    kinds: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return kinds.values()


@contextlib.contextmanager
def join_ranks(listener: AlarmListener, *, cuda: bool) -> Iterator[Ranks]:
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
    store, rank, size = rendezvous()
    # torchrun's store outlives a group, and would hand a later one the addresses of the first.
    prefix = f"aionet/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
    hook = sys.excepthook
    store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    sys.excepthook = hook  # torch replaces it for good.


@functools.cache
def rendezvous() -> Any:
    """Return torchrun's store, this rank, and the number of ranks."""
    return next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
