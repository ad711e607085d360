"""Child processes that never outlive their parent: both ends of the arrangement.

The parent writes a job to the child's standard input as one line of JSON, and keeps the pipe
open. However the parent ends, the pipe closes, and the child exits.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from aionet._internal import get_logger
from training._errors import RunFailed

_log = get_logger(__name__)

_POLL_SECONDS = 0.05
# The children are the parallelism: thread pools of their own would only compete for cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Children:
    """Runs `module` once for each named job, and kills what is left when the block ends."""

    def __init__(self, module: str, jobs: Mapping[str, Mapping[str, object]]) -> None:
        self._module = module
        self._jobs = jobs
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            for name, job in self._jobs.items():
                self._start(name, job)
        except BaseException:
            self._kill_all()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._kill_all()

    async def watch(self) -> NoReturn:
        """Log each child that dies. Cancelling it kills the others at once.

        Raises:
            RunFailed: the last child has died.
        """
        try:
            while True:
                for name, process in list(self._running.items()):
                    if process.poll() is not None:
                        self._report_death(name)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._kill_all()

    def _start(self, name: str, job: Mapping[str, object]) -> None:
        process = self._running[name] = subprocess.Popen(
            # -P keeps the working folder off the path, where a `training.py` would shadow ours.
            [sys.executable, "-P", "-m", self._module, name],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=2,  # standard output carries the parent's result
            env=_ONE_THREAD | os.environ,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        )
        assert process.stdin is not None
        process.stdin.write(json.dumps(job).encode() + b"\n")

    def _report_death(self, name: str) -> None:
        process = self._running.pop(name)
        process.communicate()
        death = f"{name} {_describe_exit(process.returncode)}"
        if not self._running:
            raise RunFailed(f"{death}, and none of {', '.join(self._jobs)} is left.")
        _log.warning(f"{death}; the run goes on with {', '.join(self._running)}.")

    def _kill_all(self) -> None:
        for process in self._running.values():
            process.kill()
        while self._running:
            self._running.popitem()[1].communicate()  # closes its pipe, and waits


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"died with exit status {status}"


def receive_job() -> tuple[str, dict[str, Any]]:
    """In a child, return its name and its job, and make it exit when its parent does."""
    line = sys.stdin.buffer.readline()
    if not line:
        os._exit(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return sys.argv[1], json.loads(line)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
