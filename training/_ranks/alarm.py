"""Reaching a rank that cannot answer a roll call, because it waits for a batch or a callback."""

import threading

import torch
import torch.distributed as dist

from training._ranks.one import AlarmListener

STOP, SUSPEND, ABANDON, _CLOSED = _SIGNALS = range(4)
_SECONDS = 0.05


class Alarm:
    """A thread on each rank, which hears the signals that any of them has sounded."""

    def __init__(self, group: dist.ProcessGroup, listener: AlarmListener) -> None:
        self._group = group
        self._listener = listener
        self._sounded: set[int] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="aionet-ranks", daemon=True)
        self._thread.start()

    def sound(self, signal: int) -> None:
        self._sounded.add(signal)

    def close(self) -> None:
        """End the threads of all ranks."""
        self.sound(_CLOSED)
        self._closing.set()
        self._thread.join()
        del self._group

    def _watch(self) -> None:
        listener, heard = self._listener, set[int]()
        calls = {STOP: listener.stop, SUSPEND: listener.suspend, ABANDON: listener.abandon}
        while ABANDON not in heard:
            self._closing.wait(_SECONDS)
            before, heard = heard, self._listen()
            if _CLOSED in heard:
                return
            for signal in sorted(heard - before):
                calls[signal]()

    def _listen(self) -> set[int]:
        counts = torch.tensor([int(signal in self._sounded) for signal in _SIGNALS])
        try:
            dist.all_reduce(counts, group=self._group)
        except RuntimeError:  # A rank has died. The next roll call reports that.
            return {ABANDON}
        return {signal for signal, count in enumerate(counts.tolist()) if count}
