"""Partitions on any storage that fsspec reaches. Everything here blocks, so it runs on threads."""

import asyncio
import concurrent.futures
import functools
import io
import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import fsspec  # type: ignore[import-untyped]

from aionet._internal import get_logger
from training._distribution import missing
from training._errors import SetupError
from training.sources._threads import Stop
from training.sources.timesplit._settings import DatasetSettings, WindowRequest

_log = get_logger(__name__)

_HIDDEN_STARTS = (".", "_")
_UNFINISHED_ENDS = (".tmp", ".temp", ".part", ".partial", ".inprogress", "._copying_", "~")
_MARKER_ENDS = (".done", ".crc")
_REQUEST_BYTES = 4 << 20


class DataFile(NamedTuple):
    path: str
    size: int


def shown(path: str) -> str:
    """Return a path for a message, on one line and without control characters."""
    return path if path.isprintable() else ascii(path)


def share(files: list[DataFile], node_num: int, node_idx: int) -> list[str]:
    """Return one node's files, in the order given.

    Files are dealt in rounds, largest first, each to the node with the fewest bytes so far.
    So counts differ by one at most, and sizes by no more than the largest file.
    """
    by_size = sorted(files, key=lambda file: -file.size)
    loads = dict.fromkeys(range(min(node_num, len(files))), 0)
    mine = set()
    for first in range(0, len(files), node_num):
        lightest = sorted(loads, key=loads.__getitem__)
        for node, file in zip(lightest, by_size[first : first + node_num], strict=False):
            loads[node] += file.size
            if node == node_idx:
                mine.add(file)
    return [file.path for file in files if file in mine]


class LogStorage:
    def __init__(self, settings: DatasetSettings) -> None:
        self._settings = settings
        self._connecting = threading.Lock()
        self._connected: Any = None

    def exists(self, path: str, stop: Stop) -> bool:
        # fsspec's own `exists` takes a refusal or an outage for a missing file.
        try:
            with _naming(path):
                self._call(stop, "info", path)
        except FileNotFoundError:
            return False
        return True

    def root_fault(self, stop: Stop) -> str | None:
        """Say why the folder above all done-files cannot be listed, if it cannot.

        Arrow reports an HDFS that is down, or that refuses, as a file that is not found.
        """
        if self._filesystem().async_impl:  # An object store raises those, and has no folders.
            return None
        root = self._settings.done_root
        try:
            with _naming(root):
                self._call(stop, "ls", root)
        except OSError as error:
            return (
                f"the root cannot be listed either ({error}). "
                "Check data_path, and that the storage is up and lets this user read"
            )
        return None

    def files(self, request: WindowRequest, is_ready: bool, stop: Stop) -> list[str]:
        """Return the node's share of the window's files, by partition and then by name."""
        done_names = {posixpath.basename(path) for path in self._settings.done_files(request)}
        files = [
            file
            for folder in self._settings.folders(request)
            for file in sorted(self._data_files(folder, done_names, is_ready, stop))
        ]
        return share(files, request.node_num, request.node_idx)

    @contextmanager
    def open(self, path: str, stop: Stop) -> Iterator["OpenFile"]:
        filesystem = self._filesystem()
        with _naming(path):
            if filesystem.async_impl:
                remote = _RemoteFile(functools.partial(self._call, stop), path)
                file = io.BufferedReader(remote, _REQUEST_BYTES)
            else:
                file = filesystem.open(path, "rb")
        with file:
            yield OpenFile(file, path, stop)

    def _data_files(
        self, folder: str, done_names: set[str], is_ready: bool, stop: Stop
    ) -> Iterator[DataFile]:
        try:
            with _naming(folder):
                entries = self._call(stop, "ls", folder, detail=True)
        except FileNotFoundError:
            # An object store has no empty folders.
            if not is_ready or self._filesystem().async_impl:
                return
            raise FileNotFoundError(
                f"the partition {shown(folder)} is marked as done, but does not exist. "
                "Check data_path and data_donefile."
            ) from None
        names = [posixpath.basename(entry["name"]) for entry in entries]
        others = [name for name in names if name not in done_names]
        if others and not any(map(self._is_data, others)):
            prefix = self._settings.filename_prefix
            _log.warning(
                "no file in a partition is data", path=folder, one=others[0], prefix=prefix
            )
        for name, entry in zip(names, entries, strict=True):
            if name in done_names or not self._is_data(name):
                continue
            path = f"{folder}/{name}"
            if entry.get("islink"):
                with _naming(path):
                    entry = self._call(stop, "info", path)
            if entry["type"] == "file":
                yield DataFile(path, entry["size"] or 0)
            else:
                _log.warning("skipping what is not a file in a partition", path=path)

    def _is_data(self, name: str) -> bool:
        prefix = self._settings.filename_prefix
        if not name or not name.startswith(prefix):
            return False
        is_hidden = not prefix and name.startswith(_HIDDEN_STARTS)
        return not is_hidden and not name.lower().endswith(_UNFINISHED_ENDS + _MARKER_ENDS)

    def _call(self, stop: Stop, method: str, *arguments: object, **options: object) -> Any:
        """Call the file system. A request to an asynchronous one, such as S3, ends at `stop`."""
        stop.check()
        filesystem = self._filesystem()
        if not filesystem.async_impl:
            return getattr(filesystem, method)(*arguments, **options)
        coroutine = getattr(filesystem, f"_{method}")(*arguments, **options)
        request = asyncio.run_coroutine_threadsafe(coroutine, filesystem.loop)
        try:
            while not concurrent.futures.wait([request], Stop.CHECK_SECONDS).done:
                stop.check()
            return request.result()
        finally:
            request.cancel()

    def _filesystem(self) -> Any:
        with self._connecting:
            if self._connected is None:
                self._connected = _connect(self._settings)
            return self._connected


def _connect(settings: DatasetSettings) -> Any:
    protocol = settings.protocol
    try:
        kind = fsspec.get_filesystem_class(protocol)
        options = kind._get_kwargs_from_urls(settings.data_path) | settings.storage_options
        # A cached listing would hide a new done-file for ever. The instance does stay in fsspec's
        # cache: s3fs would close a dropped one on the caller's loop, which is not its own.
        return kind(**options | {"use_listings_cache": False})
    except (ImportError, ValueError, TypeError) as error:
        advice = "Check data_path and storage_options."
        if isinstance(error, ImportError):
            hints = {"s3": missing("s3", "Reading from S3"), "hdfs": "Run: pip install pyarrow"}
            advice = hints.get(protocol, advice)
        raise SetupError(f"cannot open {protocol}:// storage ({error}). {advice}") from error
    except OSError as error:
        # A client library that is not found must not pass for a done-file that is not found.
        raise ConnectionError(f"cannot open {protocol}:// storage: {error}") from error


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Raise whatever the storage raises as an OSError that names `path`."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        is_builtin = isinstance(error, OSError) and type(error).__module__ == "builtins"
        kind = type(error) if is_builtin else OSError
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise kind(f"cannot read {shown(path)}: {cause}") from error


class OpenFile(io.RawIOBase):
    """An open file whose errors name it, and whose reads end at `stop`."""

    def __init__(self, file: IO[bytes], path: str, stop: Stop) -> None:
        self._file = file
        self._path = path
        self._stop = stop
        self.bytes_read = 0

    def read(self, size: int = -1) -> bytes:
        self._stop.check()
        with _naming(self._path):
            data = self._file.read(size)
        self.bytes_read += len(data)
        return data


class _RemoteFile(io.RawIOBase):
    """Reads in separate requests, so that no connection idles while a slow trainer catches up."""

    def __init__(self, call: Callable[..., Any], path: str) -> None:
        self._call = call
        self._path = path
        self._size, self._tag = self._version()
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = min(len(buffer), self._size - self._position)
        if count:
            end = self._position + count
            data = self._call("cat_file", self._path, start=self._position, end=end)
            is_replaced = end == self._size and self._version() != (self._size, self._tag)
            if is_replaced or len(data) != count:
                raise OSError("it changed while it was read. Write the done-file last.")
            buffer[:count] = data
            self._position = end
        return count

    def _version(self) -> tuple[int, object]:
        details = self._call("info", self._path)
        return details["size"], details.get("ETag")
