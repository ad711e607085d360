"""Starting a program in a process of its own, and calling it. `worker` is the other end."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from bench.harness import network
from bench.harness.failures import BY_STATUS, Crashed, Hung, NotMeasured

ROOT = Path(__file__).resolve().parents[2]
PEERS = ".venv-peers"


@dataclass(frozen=True)
class Program:
    """Code to run in another process.

    Attributes:
        entry: `module:function`. The function returns a context manager, sync or async, which
            sets up, yields the object to be called, and cleans up.
        params: the function's keyword arguments, which must fit in JSON.
        environment: a virtual environment's folder, from the repository's root. By default
            the program runs in the environment of whoever starts it.
        requires: distributions without which the program counts as "not measured".
        prefix: a command to run Python under, such as `env NAME=value`.
        loop: the module whose `run` drives an async entry.
        own_network: whether to run in a new network namespace, on Reno, where that is allowed.
    """

    entry: str
    params: Mapping[str, Any] = field(default_factory=dict)
    environment: str | None = None
    requires: Sequence[str] = ()
    prefix: Sequence[str] = ()
    loop: str = "asyncio"
    own_network: bool = False

    def command(self) -> list[str]:
        python = Path(sys.executable)
        if self.environment is not None:
            python = ROOT / self.environment / "bin" / "python"
            if not python.exists():
                raise NotMeasured(f"there is no {self.environment}; see bench/README.md")
        if self.prefix and shutil.which(self.prefix[0]) is None:
            raise NotMeasured(f"the command {self.prefix[0]} is not installed")
        spec = [self.entry, dict(self.params), list(self.requires), self.loop]
        command = [*self.prefix, str(python), "-m", "bench.harness.worker", json.dumps(spec)]
        return network.PREFIX + command if self.own_network and not network.obstacle() else command


class Process:
    """A running program. Its first answer, once it is set up, is the versions that it requires.

    The harness gives each contender a `log`, and with it a process group. Processes that the
    contender starts in turn share both, so none can outlive it.
    """

    def __init__(self, program: Program, *, log: IO[bytes] | None = None) -> None:
        self._entry = program.entry
        self._leads_group = log is not None
        self._child = subprocess.Popen(
            program.command(),
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            process_group=0 if self._leads_group else None,
        )
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        self._requests, self._replies = self._child.stdin, self._child.stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None and not self._requests.closed:
                self.stop()
        finally:
            self.kill()

    def fileno(self) -> int:
        return self._replies.fileno()

    def request(self, method: str, /, **arguments: Any) -> None:
        """Start a method of the object that the program yielded. Collect it with `answers`."""
        with suppress(BrokenPipeError):  # the answer will say how the process ended
            self._requests.write(json.dumps([method, arguments]).encode() + b"\n")
            self._requests.flush()

    def answer(self, timeout: float | None = None) -> Any:
        return answers([self], timeout)[0]

    def call(self, method: str, /, **arguments: Any) -> Any:
        self.request(method, **arguments)
        return self.answer()

    def stop(self, timeout: float | None = None) -> None:
        """Let the program clean up, and raise its failure if that goes wrong."""
        self._close_requests()
        self.answer(timeout)

    def kill(self) -> None:
        if self._replies.closed:
            return
        if self._leads_group:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.kill()
        self._child.wait()
        self._close_requests()
        self._replies.close()

    def _close_requests(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()

    def _read_reply(self) -> Any:
        # Byte by byte, because `select` cannot see a second reply that waits in a buffer.
        line = bytearray()
        while not line.endswith(b"\n"):
            if not (byte := os.read(self.fileno(), 1)):
                raise Crashed(f"{self._entry} {self._ending()}")
            line += byte
        status, value = json.loads(line)
        if status != "ok":
            raise BY_STATUS[status](value)
        return value

    def _ending(self) -> str:
        code = self._child.wait()
        return f"died of signal {-code}" if code < 0 else f"exited with status {code}"


def answers(processes: Sequence[Process], timeout: float | None = None) -> list[Any]:
    """Return each process's next answer, or raise the first failure without awaiting the rest."""
    deadline = None if timeout is None else time.monotonic() + timeout
    values: dict[Process, Any] = {}
    while waiting := [process for process in processes if process not in values]:
        left = None if deadline is None else max(0, deadline - time.monotonic())
        ready, _, _ = select.select(waiting, [], [], left)
        if not ready:
            raise Hung(f"no answer within {timeout:g} s")
        for process in ready:
            values[process] = process._read_reply()
    return [values[process] for process in processes]
