"""Starting the two processes of a connection."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bench.harness import Process, Program


@contextmanager
def both_ends(dialing: Program, listening: Program) -> Iterator[tuple[Process, Process]]:
    """Yield both, set up. `dialing` is given the other's `address`, and is the first to stop."""
    with Process(listening) as listener:
        listener.answer()
        params = {**dialing.params, "address": listener.call("address")}
        with Process(replace(dialing, params=params)) as dialer:
            dialer.answer()
            yield dialer, listener
