"""The `aionet` command. Only this package may take over the process."""

import gc
from collections.abc import Sequence

from training._cli import interrupts


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    interrupts.install()  # first, so that Ctrl-C is answered during the imports too
    # Importing torch makes a million lasting objects, which the default would scan many times.
    gc.set_threshold(50_000)
    from training._cli.dispatch import dispatch

    try:
        return dispatch(argv)
    finally:
        interrupts.ignore()
        gc.freeze()  # spares the exit a last scan of them
