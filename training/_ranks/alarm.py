"""Reaches a rank that cannot answer a roll call, because it waits for a batch or a callback."""

import threading

import torch
import torch.distributed as dist

from training._ranks.one import Listener

_INTERVAL = 0.05
_QUIET, _STOP, _ABANDON, _CLOSED = range(4)


class Alarm:
    """A thread on each rank, which takes the highest level of alarm among them."""

    def __init__(self, group: dist.ProcessGroup, listener: Listener) -> None:
        self._group = group
        self._listener = listener
        self._raised = {_QUIET}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="aionet-ranks", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._raised.add(_STOP)

    def abandon(self) -> None:
        self._raised.add(_ABANDON)

    def close(self) -> None:
        """End the threads of all ranks."""
        self._raised.add(_CLOSED)
        self._closing.set()
        self._thread.join()
        del self._group

    def _watch(self) -> None:
        level = _QUIET
        while level < _ABANDON:
            self._closing.wait(_INTERVAL)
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
