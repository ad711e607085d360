"""The inside of an actor's process. It imports little, because every actor waits for it."""

import contextlib
import ctypes
import inspect
import json
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from multiprocessing import spawn
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_GUARD = 'under `if __name__ == "__main__":`'

# While the user's modules are being imported, the file to report to.
_loading: int | None = None


def main() -> None:
    """Read an order from standard input, which then ends, and carry it out."""
    global _loading
    # The kernel does the killing, so it works on an actor that is stopped or holds the GIL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    try:
        order = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        os._exit(1)
    if os.getppid() != order["parent"]:  # it died before the kernel was asked
        os._exit(1)
    report = _loading = order["report"]
    os.set_inheritable(report, False)
    act, args = _load(order["surroundings"], order.pop("call"), report)
    _loading = None
    if failure := perform(act, order["index"], args):
        _fail(report, *failure)


def perform(
    act: Callable[..., object], index: int, args: tuple[object, ...]
) -> tuple[str, str] | None:
    """Run `act` to its end. If it fails, return how, and the traceback."""
    try:
        if inspect.isawaitable(result := act(index, *args)):
            import asyncio

            asyncio.run(_wait(result))
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            return f"failed with {type(error).__name__}", traceback.format_exc().rstrip()
    return None


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def refuse_while_loading() -> None:
    """End an actor whose imports start actors, each of which would do the same."""
    if _loading is not None:
        _fail(
            _loading,
            "cannot start: every actor imports the main script and act's module, and importing "
            f"them starts actors again. Put the code that starts the run {_GUARD}",
        )


def _load(surroundings: dict[str, Any], call: bytes, report: int) -> Any:
    try:
        spawn.prepare(surroundings)
    except BaseException:
        _fail(
            report,
            "cannot start: every actor imports the main script, and that failed. Check that the "
            f"code that starts the run is {_GUARD}",
            traceback.format_exc(),
        )
    try:
        return pickle.loads(call)
    except BaseException:
        _fail(
            report,
            "cannot start: it could not import `act` or one of `args`. Define them at the top "
            f"level of a file, and neither in a notebook nor {_GUARD}",
            traceback.format_exc(),
        )


async def _wait(result: Awaitable[object]) -> None:
    await result


def _fail(report: int, what: str, trace: str = "") -> NoReturn:
    try:
        os.write(report, json.dumps([what, trace.rstrip(), _loading is not None]).encode())
        flush_output()
    finally:
        os._exit(1)  # a thread that it has left would keep it alive, and so from being replaced
