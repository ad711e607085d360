"""Ranks that go through a run in step.

Each exchange starts with the same roll call, so a rank that fails anywhere can answer the
next one, whichever it is. For the same reason, gradients are averaged after the backward
pass and not by DDP's hooks within it, which a rank without a batch would never reach.
"""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from training._errors import Abandoned, RankError, SetupError
from training._ranks.codec import decode, encode
from training._ranks.one import AlarmListener, Failure, Ranks, StepVote

T = TypeVar("T")

_YES, _CUT, _ENDING = 1, 2, 4
_NOTHING = torch.empty(0, dtype=torch.uint8)
_ALARM_SECONDS = 0.05
_QUIET, _STOP, _ABANDON, _CLOSED = range(4)
_runs = itertools.count()


class ManyRanks(Ranks):
    def __init__(self, group: dist.ProcessGroup, alarm: "Alarm") -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._alarm = alarm
        self._cancelled = False
        self._ending = False
        self._lost = False

    def vote(self, *, active: bool, cut: bool, failure: Failure | None) -> StepVote:
        message = _NOTHING if failure is None else encode(vars(failure))
        flags, sizes = self._roll_call(_YES * active | _CUT * cut, message)
        if any(flag & _CUT for flag in flags):
            return StepVote((), ())
        failures = [Failure(**fields) for fields in self._spread(message, sizes).values()]
        return StepVote([rank for rank, flag in enumerate(flags) if flag & _YES], failures)

    def any(self, flag: bool) -> bool:
        return any(self._roll_call(_YES * flag, _NOTHING)[0])

    def collect(self, value: T) -> list[T]:
        message = encode(value) if self.rank else _NOTHING
        _, sizes = self._roll_call(0, message)
        with self._in_contact():
            if self.rank:
                dist.send(message, 0, self._group)
                return []
            messages = [torch.empty(size, dtype=torch.uint8) for size in sizes[1:]]
            for rank, message in enumerate(messages, start=1):
                dist.recv(message, rank, self._group)
        return [decode(message) for message in messages]

    def share(self, value: T) -> T:
        message = _NOTHING if self.rank else encode(value)
        shared: T = self._spread(message, self._roll_call(0, message)[1])[0]
        return shared if self.rank else value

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
        self._copy(tensors.values(), source=0)

    def align_buffers(self, model: nn.Module) -> None:
        self._roll_call(0, _NOTHING)
        self._copy(model.buffers(), source=0)

    @torch.no_grad()
    def average_gradients(self, parameters: list[Tensor], vote: StepVote) -> None:
        with self._in_contact():
            if self.rank not in vote.active:
                for parameter in parameters:
                    parameter.grad = None  # Left over from this rank's last batch.
            for alike in _by_kind(p for p in parameters if p.requires_grad):
                # A parameter that no rank used keeps no gradient, so the optimizer leaves it be.
                used = alike[0].new_tensor([p.grad is not None for p in alike])
                gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in alike)
                flat = torch.cat([*(gradient.reshape(-1) for gradient in gradients), used])
                dist.all_reduce(flat.div_(len(vote.active)), group=self._group_for(flat))
                *means, used = torch.split(flat, [*(p.numel() for p in alike), len(alike)])
                for parameter, mean, is_used in zip(alike, means, used.tolist(), strict=True):
                    if is_used:
                        if parameter.grad is None:
                            parameter.grad = torch.empty_like(parameter)
                        parameter.grad.copy_(mean.view(parameter.shape))

    def copy_buffers(self, model: nn.Module, vote: StepVote) -> None:
        self._copy(model.buffers(), source=vote.active[0])

    def announce_stop(self) -> None:
        self._alarm.sound(_STOP)

    def announce_cancel(self) -> None:
        self._cancelled = True
        self._alarm.sound(_ABANDON)

    def fail(self, failure: Failure | None) -> tuple[Sequence[Failure], BaseException | None]:
        own = [] if failure is None else [failure]
        if self._lost:
            return own, None
        self._alarm.sound(_ABANDON)
        try:
            if not self._ending:
                self._gather(_ENDING, 0)
            message = encode((failure and vars(failure), self._cancelled))
            causes = self._spread(message, self._gather(_ENDING, len(message))[1])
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

    def _roll_call(self, flags: int, message: Tensor) -> tuple[list[int], list[int]]:
        """Return every rank's flags, and the size of its message."""
        answers = self._gather(flags, len(message))
        if any(flag & _ENDING for flag in answers[0]):
            self._ending = True
            raise Abandoned
        return answers

    def _gather(self, flags: int, size: int) -> tuple[list[int], list[int]]:
        answers = torch.empty(self.size, 2, dtype=torch.int64)
        with self._in_contact():
            dist.all_gather(list(answers), torch.tensor([flags, size]), self._group)
        all_flags, sizes = answers.T.tolist()
        return all_flags, sizes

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
                for tensor, part in zip(
                    alike, torch.split(flat, [t.numel() for t in alike]), strict=True
                ):
                    # An expanded constant cannot be written to.
                    if not torch.equal(tensor, part := part.view(tensor.shape)):
                        tensor.copy_(part)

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


class Alarm:
    """Reaches a rank that cannot answer a roll call, because it waits for a batch or a callback.

    It is a thread on each rank, which takes the highest level of alarm among them.
    """

    def __init__(self, group: dist.ProcessGroup, listener: AlarmListener) -> None:
        self._group = group
        self._listener = listener
        self._raised = {_QUIET}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="aionet-ranks", daemon=True)
        self._thread.start()

    def sound(self, level: int) -> None:
        self._raised.add(level)

    def close(self) -> None:
        """End the threads of all ranks."""
        self.sound(_CLOSED)
        self._closing.set()
        self._thread.join()
        del self._group

    def _watch(self) -> None:
        level = _QUIET
        while level < _ABANDON:
            self._closing.wait(_ALARM_SECONDS)
            before, level = level, self._highest()
            if level == _STOP and before != _STOP:
                self._listener.stop()
        if level == _ABANDON:
            self._listener.abandon()

    def _highest(self) -> int:
        level = torch.tensor([max(self._raised.copy())])
        try:
            dist.all_reduce(level, dist.ReduceOp.MAX, self._group)
        except RuntimeError:  # A rank has died. The next roll call reports that.
            return _ABANDON
        return int(level)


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
