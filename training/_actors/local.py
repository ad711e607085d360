"""Starts, watches and kills an actor as a child process.

`multiprocessing` would leave its resource tracker behind, and asyncio's subprocesses a thread.
"""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import anyio

from aionet._internal import memfd_create, to_the_end
from training._actors.engine import ONE_THREAD, Failure, pack_call

_WATCH_SECONDS = 0.05
_REAP_SECONDS = 0.002
# This very package is imported first, so that no `training.py` of the user's can shadow it.
_START = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import training; "
    "del sys.path[0]; from training._actors.child import main; main()"
)


class LocalEngine:
    def __init__(self, act: Callable[..., object], args: tuple[object, ...]) -> None:
        self._call = pack_call(act, args, lambda call: pickle.dumps(call, pickle.HIGHEST_PROTOCOL))
        self._surroundings = _surroundings()

    async def run(self, index: int, name: str) -> Failure | None:
        try:
            with open(memfd_create("aionet-actor-report"), "rb") as report:  # noqa: ASYNC230
                order = {
                    "parent": os.getpid(),
                    "report": report.fileno(),
                    "surroundings": self._surroundings,
                    "call": self._call,
                    "index": index,
                }
                status = await _run_process(name, pickle.dumps(order), report.fileno())
                report.seek(0)
                return _failure(status, report.read())
        except OSError as error:
            return Failure(f"could not be started: {error}")


def _surroundings() -> dict[str, Any]:
    """Return what `multiprocessing.spawn.prepare` needs to import what this process can."""
    found: dict[str, Any] = {"sys_path": list(sys.path), "sys_argv": list(sys.argv)}
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        found["init_main_from_name"] = name
    elif os.path.isfile(path := getattr(main, "__file__", None) or ""):
        found["init_main_from_path"] = os.path.abspath(path)
    return found


async def _run_process(name: str, order: bytes, report: int) -> int:
    # On the loop's own thread: the kernel kills the child when the thread that started it ends.
    process = subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-P", "-u", "-c", _START, name],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=_standard_output(),
        pass_fds=[report],
        env={**os.environ, **ONE_THREAD},
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its actors
    )
    assert process.stdin is not None
    try:
        with process.stdin, contextlib.suppress(BrokenPipeError):
            await _write(process.stdin, order)
        while not _has_ended(process):  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # and whatever it has started
        await to_the_end(_reap(process))
    return process.returncode


def _standard_output() -> int | None:
    """Return where `print` writes now, which `contextlib.redirect_stdout` may have changed."""
    try:
        return sys.stdout.fileno()
    except (AttributeError, OSError, ValueError):
        return None


async def _write(pipe: IO[bytes], data: bytes) -> None:
    os.set_blocking(pipe.fileno(), False)
    rest = memoryview(data)
    while rest := rest[pipe.write(rest) or 0 :]:
        await anyio.wait_writable(pipe.fileno())


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    """Look without reaping, so that the id of its group cannot yet be given to another."""
    try:
        return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:  # the program ignores SIGCHLD
        return True


async def _reap(process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:  # noqa: ASYNC110
        await asyncio.sleep(_REAP_SECONDS)


def _failure(status: int, report: bytes) -> Failure | None:
    with contextlib.suppress(ValueError):
        return Failure(*json.loads(report))
    if status < 0:
        return Failure(f"died of signal {-status} ({signal.strsignal(-status)})")
    return Failure(f"died with exit status {status}") if status else None
