"""Checks the imports that import-linter cannot see: private names, and all those of Cython files.

A package reaches the private parts of another only through that one's `_internal` module, and an
example not at all. Cython files also keep to the layers that pyproject.toml lists.
"""

import ast
import re
import sys
import tomllib
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

PACKAGES = ("aionet", "rbcore", "training")
DOORS = ("aionet._internal", "rbcore._internal")
CYTHON = (".pyx", ".pxd", ".pxi")

# Python's parser cannot read Cython, so each statement is cut out, and parsed alone.
IMPORT = re.compile(
    r"^[ \t]*(from[ \t]+[\w.]+[ \t]+)?c?import[ \t]+(\([^)]*\)|(?:[\w., \t*]|\\\n)+)", re.MULTILINE
)
DOTTED_NAME = re.compile(rf"(?<![\w.])(?:{'|'.join(PACKAGES)})(?:\.\w+)+")
COMMENT_OR_DOCSTRING = re.compile(r'""".*?"""|(?<!\S)#[^\n]*', re.DOTALL)

Layers = list[list[str]]  # highest first; the modules of one layer are independent


def imports(code: str, package: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and the full name of everything that `code` imports or cimports."""
    for found in IMPORT.finditer(code):
        match ast.parse(f"{found[1] or ''}import {found[2]}").body[0]:
            case ast.Import(names=names):
                yield from ((found.start(), alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                source = resolve_name("." * level + (module or ""), package)
                yield from ((found.start(), f"{source}.{alias.name}") for alias in names)


def is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def private_use(user: str, name: str) -> str | None:
    owner, *parts = name.split(".")
    if owner not in PACKAGES or is_within(user, owner):
        return None
    if not any(part.startswith("_") and not part.endswith("__") for part in parts):
        return None
    door = f"{owner}._internal"
    if is_within(user, "examples") or door not in DOORS:
        return f"{name} is private; use a public name"
    return None if is_within(name, door) else f"{name} is private; use a public name, or {door}"


def wrong_direction(user: str, name: str, layers: Layers) -> str | None:
    depths = {module: depth for depth, layer in enumerate(layers) for module in layer}
    here, there = (next((m for m in depths if is_within(x, m)), None) for x in (user, name))
    if here and there and here != there and depths[there] <= depths[here]:
        return f"{here} may not import {there}, which is not in a lower layer"
    return None


def read_layers(root: Path) -> Iterator[Layers]:
    settings = tomllib.loads((root / "pyproject.toml").read_text())
    for contract in settings["tool"]["importlinter"]["contracts"]:
        if contract["type"] == "layers":
            for prefix in [f"{name}." for name in contract.get("containers", ())] or [""]:
                yield [
                    [prefix + module.strip() for module in layer.split("|")]
                    for layer in contract["layers"]
                ]


def check_file(root: Path, path: Path, contracts: list[Layers]) -> Iterator[str]:
    user = ".".join(path.with_suffix("").parts)
    text = (root / path).read_text()
    code = COMMENT_OR_DOCSTRING.sub(lambda found: "\n" * found[0].count("\n"), text)
    imported = list(imports(code, user.rpartition(".")[0]))
    # Such as `aionet._codec` after a plain `import aionet`, or in a string for importlib.
    rest = IMPORT.sub(lambda found: " " * len(found[0]), code)
    mentioned = [(found.start(), found[0]) for found in DOTTED_NAME.finditer(rest)]

    faults = [(at, private_use(user, name)) for at, name in imported + mentioned]
    if path.suffix in CYTHON:
        faults += [(at, wrong_direction(user, name, c)) for at, name in imported for c in contracts]
    for at, fault in faults:
        if fault:
            line = code.count("\n", 0, at) + 1
            yield f"{path}:{line}: {fault}"


def check(root: Path) -> list[str]:
    """Return one line for each fault in the packages and the examples under `root`."""
    contracts = list(read_layers(root))
    return [
        fault
        for folder in (*PACKAGES, "examples")
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".py", ".pyi", *CYTHON)
        for fault in check_file(root, path.relative_to(root), contracts)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(check(Path())) or 0)
