"""One file, from storage to parsed rows: unpacked, converted and checked. It runs on a thread."""

import gzip
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing

from training._errors import DataError
from training.sources._threads import Stop
from training.sources.timesplit._piping import ConverterFailed, piped
from training.sources.timesplit._settings import Settings
from training.sources.timesplit._slots import SlotBatch, SlotFormatError, SlotParser
from training.sources.timesplit._storage import Reader, Storage, shown

__all__ = ["DataError", "read_file"]

_CHUNK_BYTES = 1 << 18


def read_file(
    storage: Storage, settings: Settings, path: str, stop: Stop
) -> Generator[SlotBatch, None, None]:
    """Yield the file's rows: in small blocks when streaming, and otherwise in one."""
    command = settings.data_converter
    try:
        with storage.open(path, stop) as file:
            chunks = _unpacked(file) if path.lower().endswith(".gz") else _chunks(file)
            text = piped(command, path, chunks, stop) if command else chunks
            with closing(chunks), closing(text):
                yield from _parsed(text, settings)
    except SlotFormatError as error:
        where = ", in the output of data_converter" if command else ""
        raise _damaged(path, f"{where}, {error}") from None
    except ConverterFailed as error:
        raise _damaged(path, f": data_converter {command!r} {error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(
            path, f" is cut short, damaged or not gzip ({error}). Write the file again."
        ) from None


def _damaged(path: str, cause: str) -> DataError:
    return DataError(shown(path) + cause, path)


def _chunks(file: Reader | gzip.GzipFile) -> Generator[bytes, None, None]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def _unpacked(file: Reader) -> Generator[bytes, None, None]:
    with gzip.GzipFile(fileobj=file, mode="rb") as unpacking:
        yield from _chunks(unpacking)
    if not file.bytes_read:
        raise EOFError("it has no bytes")  # `gzip` takes that for an empty archive.


def _parsed(text: Iterator[bytes], settings: Settings) -> Iterator[SlotBatch]:
    parser = SlotParser(settings.slots)
    unreported_bytes = 0
    for chunk in text:
        parser.feed(chunk)
        unreported_bytes += len(chunk)
        if settings.streams and unreported_bytes >= _CHUNK_BYTES:
            unreported_bytes = 0
            yield parser.take()
    parser.finish()
    yield parser.take()
