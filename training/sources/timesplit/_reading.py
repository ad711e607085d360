"""One file, from storage to parsed rows: unpacked, converted and checked. It runs on a thread."""

import gzip
import os
import selectors
import shutil
import signal
import subprocess
import sysconfig
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import IO, cast

from aionet._internal import get_logger
from training._errors import DataError
from training.sources._threads import Stop
from training.sources.timesplit._encodings import encoding_fault
from training.sources.timesplit._parser import SlotFormatError
from training.sources.timesplit._settings import DatasetSettings
from training.sources.timesplit._slots import SlotBatch, SlotParser
from training.sources.timesplit._storage import LogStorage, OpenFile, shown

__all__ = ["DataError", "read_file"]

_log = get_logger(__name__)

_CHUNK_BYTES = 1 << 18
_PIPE_BYTES = 1 << 16
_KEPT_ERROR_BYTES = 4000


def read_file(
    storage: LogStorage, settings: DatasetSettings, path: str, stop: Stop
) -> Generator[SlotBatch, None, None]:
    """Yield the file's rows: in small blocks when streaming, and otherwise in one."""
    command = settings.data_converter
    try:
        with storage.open(path, stop) as file:
            chunks = _unpacked(file) if path.lower().endswith(".gz") else _chunks(file)
            text = _piped(command, path, chunks, stop) if command else chunks
            with closing(chunks), closing(text):
                yield from _parsed(text, settings)
    except SlotFormatError as error:
        where = ", in the output of data_converter" if command else ""
        raise _damaged(path, f"{where}, {error}") from None
    except _ConverterFailed as error:
        raise _damaged(path, f": data_converter {command!r} {error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(
            path, f" is cut short, damaged or not gzip ({error}). Write the file again."
        ) from None


def _damaged(path: str, cause: str) -> DataError:
    return DataError(shown(path) + cause, path)


def _chunks(file: OpenFile | gzip.GzipFile) -> Generator[bytes, None, None]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def _unpacked(file: OpenFile) -> Generator[bytes, None, None]:
    with gzip.GzipFile(fileobj=file, mode="rb") as unpacking:
        yield from _chunks(unpacking)
    if not file.bytes_read:
        raise EOFError("it has no bytes")  # `gzip` takes that for an empty archive.


def _parsed(text: Iterator[bytes], settings: DatasetSettings) -> Iterator[SlotBatch]:
    parser = SlotParser(settings.slots)
    unreported_bytes = 0
    for number, chunk in enumerate(text):
        if number == 0 and (fault := encoding_fault(chunk)):
            raise SlotFormatError(1, None, fault)
        parser.feed(chunk)
        unreported_bytes += len(chunk)
        if settings.streams and unreported_bytes >= _CHUNK_BYTES:
            unreported_bytes = 0
            yield parser.take()
    parser.finish()
    yield parser.take()


class _ConverterFailed(Exception):
    """The converter ended badly. The message has the end of its standard error."""


def _piped(
    command: str, path: str, chunks: Iterator[bytes], stop: Stop
) -> Generator[bytes, None, None]:
    """Yield what `command` prints for the `chunks` of `path`. Its processes end with this.

    This one thread serves all three of its pipes.
    """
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
        raise _ConverterFailed(f"{ending}: {said}" if said else f"{ending}, and gave no message.")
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
