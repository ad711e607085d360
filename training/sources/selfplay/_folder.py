"""Which files hold which games. Everything here blocks."""

import os
import re
from collections.abc import Collection
from pathlib import Path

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
    return [path for _, path in sorted(found)]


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
