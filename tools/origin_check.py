"""Refuses any module of the three packages that comes from outside one release's tree.

`releases.py` copies this file into each release's environment, where every process loads it as
it starts. Without it, the working tree could stand in for the release unnoticed.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

PACKAGES = ("aionet", "rbcore", "training")


class OriginCheck:
    def __init__(self, tree: str) -> None:
        self._tree = tree

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:  # Returning None would let an editable install's finder answer.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if not Path(spec.origin or "").is_relative_to(self._tree):
            raise AssertionError(f"{name} comes from {spec.origin}, and not from {self._tree}")
        return spec


def install(tree: str) -> None:
    sys.meta_path.insert(0, OriginCheck(tree))
