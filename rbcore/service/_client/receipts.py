"""Word that a batch has reached its caller, for callers in another thread than the client's."""

import asyncio
import time
from collections.abc import Callable

_CHECK_SECONDS = 0.001
_LONGEST_WAKING_SECONDS = 5.0


class Receipt:
    """The caller sets `arrived` as its very last step, or to False if it is interrupted.

    It wakes nobody, because Ctrl-C can strike in any call, though not in a plain assignment.
    """

    __slots__ = ("arrived",)

    def __init__(self) -> None:
        self.arrived: bool | None = None


class Receipts:
    """The loop's side: it looks at each receipt until that has been filled in."""

    def __init__(self) -> None:
        self._open: list[tuple[Receipt, Callable[[bool], None]]] = []
        self._timer: asyncio.TimerHandle | None = None

    def __bool__(self) -> bool:
        return bool(self._open)

    def expect(self, receipt: Receipt | None, then: Callable[[bool], None]) -> None:
        """Without a receipt, the caller is in this thread, and so has the batch."""
        if receipt is None:
            then(True)
        else:
            self._open.append((receipt, then))
            self._look_later()

    def collect(self) -> None:
        waiting, self._open = self._open, []
        for receipt, then in waiting:
            if (arrived := receipt.arrived) is None:
                self._open.append((receipt, then))
            else:
                then(arrived)

    async def collect_all(self) -> None:
        """Return once every caller has had its say. The rows of one that cannot wake go back."""
        deadline = time.monotonic() + _LONGEST_WAKING_SECONDS
        self.collect()
        while self._open and time.monotonic() < deadline:
            await asyncio.sleep(_CHECK_SECONDS)
            self.collect()

    def close(self) -> None:
        self.collect()
        if self._timer is not None:
            self._timer.cancel()

    def _look_later(self) -> None:
        if self._open and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.collect()
        self._look_later()
