"""Which files hold which games. Everything here blocks."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from aionet._internal import get_logger
from training._errors import DataError
from training.sources.selfplay._sgf import Game, scan_games
from training.sources.selfplay._sgf.reader import MAX_FILE_BYTES, scan_bytes

_log = get_logger(__name__)

_NAME = re.compile(r"iter-([0-9]+)-([0-9]+)\.sgf")


def file_name(iteration: int, node: int | str) -> str:
    return f"iter-{iteration}-{node}.sgf"


def iteration_files(folder: Path, iteration: int, nodes: Collection[int] | None) -> list[Path]:
    """Return the files of `nodes`, or of every node, in the order of their numbers."""
    found = []
    for name in os.listdir(folder) if folder.is_dir() else ():
        match = _NAME.fullmatch(name)
        if match and int(match[1]) == iteration and (nodes is None or int(match[2]) in nodes):
            found.append((int(match[2]), folder / name))
    if not found:
        wanted: list[int | str] = ["<node>"] if nodes is None else [*sorted(nodes)]
        names = ", ".join(str(folder / file_name(iteration, node)) for node in wanted)
        raise FileNotFoundError(
            f"iteration {iteration} has no games: looked for {names}. "
            "Check that the workers write to this folder."
        )
    for node in sorted(set(nodes or ()) - {node for node, _ in found}):
        _log.warning(
            "a node reported games, but has no file", path=str(folder / file_name(iteration, node))
        )
    return [path for _, path in sorted(found)]


def scan_whole_games(path: Path, *, size: int | None = None) -> Iterator[Game | DataError]:
    """Like `scan_games`, which forgives a missing `)`. In a worker's file that is half a game."""
    if path.stat().st_size > MAX_FILE_BYTES:
        yield from scan_games(path, size=size)  # It refuses the file.
        return
    data = path.read_bytes()
    end = data.rfind(b")") + 1
    is_cut_off = data.find(b";", end) >= 0
    if end or not is_cut_off:
        yield from scan_bytes(data[:end] if is_cut_off else data, str(path), size, must_close=True)
    if is_cut_off:
        cause = "its last game is cut off; write another name and rename it"
        yield DataError(f"{path}: {cause}", str(path))


def record_files(path: Path) -> list[Path]:
    """Return `path`, or the SGF files at any depth under it, in a fixed order."""
    if not path.is_dir():
        return [path]
    files = sorted(
        file for file in path.rglob("*") if file.suffix.lower() == ".sgf" and file.is_file()
    )
    if not files:
        raise FileNotFoundError(f"{path} has no games: looked for *.sgf in it, at any depth.")
    return files
