"""Runs the user's converter on one file. One thread serves all three of its pipes."""

import os
import selectors
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Generator, Iterator
from typing import IO, cast

from aionet._internal import get_logger
from training.sources._threads import Stop

_log = get_logger(__name__)

_PIPE_BYTES = 1 << 16
_KEPT_ERROR_BYTES = 4000


class ConverterFailed(Exception):
    """The converter ended badly. The message has the end of its standard error."""


def piped(
    command: str, path: str, chunks: Iterator[bytes], stop: Stop
) -> Generator[bytes, None, None]:
    """Yield what `command` prints for the `chunks` of `path`. Its processes end with this."""
    # Without pipefail, `broken | cat` would pass for a converter that had nothing to say.
    bash = shutil.which("bash")
    shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
    pipe = subprocess.PIPE
    errors = bytearray()
    # So that `aionet convert-slots` is found even where the environment is not activated.
    programs = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    with subprocess.Popen(
        [*shell, "-c", command],
        bufsize=0,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        process_group=0,
        env=os.environ | {"PATH": programs},
    ) as process:
        try:
            yield from _exchange(process, chunks, errors, stop)
            _wait_without_reaping(process.pid, stop)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    said = errors.decode(errors="replace").strip()
    if status := process.returncode:
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise ConverterFailed(f"{ending}: {said}" if said else f"{ending}, and gave no message.")
    if said:
        _log.warning("data_converter wrote to standard error", file=path, said=said)
    # A converter may stop reading early, but damage further on must still be found.
    for _ in chunks:
        pass


def _exchange(
    process: subprocess.Popen[bytes], chunks: Iterator[bytes], errors: bytearray, stop: Stop
) -> Iterator[bytes]:
    stdin, stdout, stderr = cast(list[IO[bytes]], [process.stdin, process.stdout, process.stderr])
    os.set_blocking(stdin.fileno(), False)
    writes = _write(stdin.fileno(), chunks)
    with selectors.DefaultSelector() as selector:
        selector.register(stdin, selectors.EVENT_WRITE)
        selector.register(stdout, selectors.EVENT_READ)
        selector.register(stderr, selectors.EVENT_READ)
        while selector.get_map():
            stop.check()
            for key, _ in selector.select(Stop.CHECK_SECONDS):
                if key.fileobj is stdin:
                    if not next(writes, False):
                        selector.unregister(stdin)
                        stdin.close()
                elif not (data := os.read(key.fd, _PIPE_BYTES)):
                    selector.unregister(key.fileobj)
                elif key.fileobj is stdout:
                    yield data
                else:
                    errors += data
                    del errors[:-_KEPT_ERROR_BYTES]


def _write(descriptor: int, chunks: Iterator[bytes]) -> Iterator[bool]:
    """Write once at each step, until the input ends or the converter closes the pipe."""
    for chunk in chunks:
        unsent = memoryview(chunk)
        while unsent:
            try:
                unsent = unsent[os.write(descriptor, unsent) :]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                return
            yield True


def _wait_without_reaping(pid: int, stop: Stop) -> None:
    # Until it is reaped, no other process can take its id, so its group is safe to kill.
    delay = 0.001
    while os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is None:
        stop.wait(delay)
        stop.check()
        delay = min(2 * delay, Stop.CHECK_SECONDS)
