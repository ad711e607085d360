"""What the clients on one event loop share, so that hundreds of them cost it little."""

import threading

from aionet._internal import Pacer

_EARLY_CHUNKS = 16

_of_thread = threading.local()


class Tempo(Pacer):
    """As a pacer, it is reset whenever any of the clients yields or has waited."""

    def __init__(self) -> None:
        super().__init__()
        self._since, self._early = 0.0, 0

    def allows_early_chunk(self, now: float, period: float) -> bool:
        """Whether a part-filled chunk may leave without waiting for more rows. A few may a period.

        Sending them all would make the loop's turns so long that every row was due on its own.
        """
        if now - self._since >= period:
            self._since, self._early = now, 0
        self._early += 1
        return self._early <= _EARLY_CHUNKS


def running_tempo() -> Tempo:
    if not hasattr(_of_thread, "tempo"):
        _of_thread.tempo = Tempo()
    tempo: Tempo = _of_thread.tempo
    return tempo
