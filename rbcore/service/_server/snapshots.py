"""A server's snapshot folder: one file for all its tables, replaced whole or not at all.

docs/snapshot-format.md describes the file.
"""

import asyncio
import contextlib
import json
import os
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from aionet._internal import get_logger, locked, on_thread, replacing, to_the_end
from rbcore import SnapshotError
from rbcore.service._table.changes import Clear
from rbcore.service._table.gate import Gate
from rbcore.service._table.saving import read_table, write_table
from rbcore.service._weights import WeightStore

_log = get_logger(__name__)

_MAGIC = b"aionet-server"
_VERSION = b"1"
_LONGEST_HEADER = 1 << 24


class Snapshots:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        interval: float | None,
        gates: Mapping[str, Gate],
        weights: WeightStore,
    ) -> None:
        self.path = Path(folder).absolute() / "server.snapshot"
        self._interval = interval
        self._gates = gates
        self._weights = weights
        self._restored: list[Gate] = []
        self._claim = contextlib.ExitStack()
        self._saving = asyncio.Lock()
        self._saved_at: float | None = None
        self._error: str | None = None

    async def open(self) -> None:
        """Claim the folder and restore its snapshot. If it raises or is cancelled, `abandon`."""
        await on_thread(self._lock_folder)
        with contextlib.ExitStack() as stack:
            try:
                file = await on_thread(lambda: stack.enter_context(self.path.open("rb")))
            except FileNotFoundError:
                _log.info("no snapshot to restore", path=str(self.path))
                return
            await to_the_end(self._restore(file))

    def abandon(self) -> None:
        """Undo `open`, for a server that could not start."""
        self.release()
        for gate in self._restored:
            gate.apply(Clear())
            gate.contents.inserted = gate.contents.sampled = 0

    def release(self) -> None:
        self._claim.close()

    async def run(self) -> None:
        """Save at each interval, until cancelled."""
        while self._interval is not None:
            await asyncio.sleep(self._interval)
            with contextlib.suppress(Exception):  # logged, and shown in the status
                await self.save()

    async def save(self) -> None:
        """Take a snapshot, or log and raise `OSError`. Cancelling waits for one that has begun."""
        async with self._saving:
            await to_the_end(self._save())

    def status(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "interval_seconds": self._interval,
            "age_seconds": None if self._saved_at is None else time.time() - self._saved_at,
            "saving": self._saving.locked(),
            "error": self._error,
        }

    def _lock_folder(self) -> None:
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._claim.enter_context(locked(folder / ".lock"))
        except BlockingIOError:
            raise OSError(
                f"another server keeps its snapshots in {str(folder)!r}. "
                "Stop it, or give this one a folder of its own."
            ) from None

    async def _save(self) -> None:
        started = time.time()
        try:
            await self._write()
        except Exception as error:
            self._error = str(error) or repr(error)
            _log.error("snapshot failed", path=str(self.path), reason=self._error)
            raise
        self._saved_at, self._error = started, None
        _log.info("snapshot saved", path=str(self.path), seconds=round(time.time() - started, 3))

    async def _write(self) -> None:
        text = json.dumps({"tables": list(self._gates), "weights": self._weights.versions})
        header = b"%b %b %08x %b\n" % (_MAGIC, _VERSION, zlib.crc32(text.encode()), text.encode())
        draft = replacing(await on_thread(self.path.resolve))
        file = await on_thread(draft.__enter__)
        try:
            await on_thread(lambda: file.write(header))
            for gate in self._gates.values():
                await write_table(gate, file)
        except BaseException as error:
            failure = type(error), error, error.__traceback__
            await on_thread(lambda: draft.__exit__(*failure))
            raise
        await on_thread(lambda: draft.__exit__(None, None, None))  # no table waits for the disk

    async def _restore(self, file: BinaryIO) -> None:
        header = await on_thread(lambda: self._read_header(file))
        if missing := [name for name in header["tables"] if name not in self._gates]:
            raise self._refusal(
                f"it holds the table {missing[0]!r}, which this server lacks. Add that table"
            )
        for name in header["tables"]:
            gate = self._gates[name]
            if gate.size:
                raise self._refusal(
                    f"table {name!r} already holds {gate.size} rows. Add rows only once the "
                    "server has started"
                )
            try:
                await read_table(gate, file)
            except ValueError as error:
                raise SnapshotError(f"table {name!r}: {error}") from None
            self._restored.append(gate)
            _log.info("table restored", table=name, rows=gate.size, path=str(self.path))
        if await on_thread(lambda: file.read(1)):
            raise self._refusal("it is damaged: bytes follow its end. Put back a copy")
        self._weights.restore(header["weights"])
        self._saved_at = os.fstat(file.fileno()).st_mtime

    def _read_header(self, file: BinaryIO) -> dict[str, Any]:
        parts = file.readline(_LONGEST_HEADER).removesuffix(b"\n").split(b" ", 3)
        if len(parts) < 4 or parts[0] != _MAGIC:
            raise self._refusal("it is damaged, or is not a server's snapshot. Put back a copy")
        _, version, checksum, text = parts
        if version != _VERSION:
            raise self._refusal("it is damaged, or comes from a newer release. Upgrade aionet-rl")
        if checksum != b"%08x" % zlib.crc32(text):
            raise self._refusal("it is damaged: its first line fails the checksum. Put back a copy")
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"tables": list(names), "weights": dict(versions)} if all(
                    isinstance(name, str) for name in names
                ) and all(isinstance(version, int) for version in versions.values()):
                    return {"tables": names, "weights": versions}
        raise self._refusal("it is damaged: its first line is malformed. Put back a copy")

    def _refusal(self, cause_and_fix: str) -> SnapshotError:
        return SnapshotError(
            f"cannot load the snapshot {str(self.path)!r}: {cause_and_fix}, "
            "or move the file away to start empty."
        )
