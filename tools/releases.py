"""Builds each release from git history, once, and keeps it under `build/released/`.

A release gets an environment of its own, which borrows the third-party packages of the one that
runs this module. `python -m tools.releases` builds those that are missing.
"""

import fcntl
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "build/released"
# Oldest first. To guard another release, add its commit.
RELEASES = ("9b0bc4c",)


class BuildError(Exception):
    """A release cannot be built here."""


@dataclass(frozen=True)
class Build:
    """A compiled tree, and the folder that has its `python` and its `aionet`."""

    name: str
    tree: Path
    programs: Path

    @property
    def python(self) -> Path:
        return self.programs / "python"


WORKING_TREE = Build("working tree", ROOT, Path(sys.executable).parent)


def build_release(commit: str, *, repository: Path = ROOT, kept: Path = KEPT) -> Build:
    """Return the build of `commit`, making it first unless a finished one is kept."""
    tree = kept / f"{commit}-{sys.implementation.cache_tag}"
    build, finished = Build(commit, tree, tree / ".venv/bin"), tree / "finished"
    kept.mkdir(parents=True, exist_ok=True)
    with (kept / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The environment holds absolute paths, so a build that has been moved does not count.
        stamp = "\n".join([str(tree), *_third_party_folders()])
        if not finished.exists() or finished.read_text() != stamp:
            _export(commit, repository, tree)
            _make_environment(build)
            _compile(build)
            finished.write_text(stamp)
    return build


def _third_party_folders() -> list[str]:
    return [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]


def _export(commit: str, repository: Path, tree: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=repository, capture_output=True)
    if archive.returncode:
        raise BuildError(
            f"the released commit {commit} is not in this clone's history "
            f"({archive.stderr.decode().strip()}). In a shallow clone, run "
            "`git fetch --unshallow`, and try again."
        )
    if tree.exists():
        shutil.rmtree(tree)
    tree.mkdir()
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)


def _make_environment(build: Build) -> None:
    folder = build.programs.parent
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    shutil.copy(Path(__file__).with_name("origin_check.py"), packages)
    # Python reads no .pth file in a folder that is listed so, and thus no editable install's.
    lines = [str(build.tree), *_third_party_folders()]
    lines.append(f"import origin_check; origin_check.install({str(build.tree)!r})")
    (packages / "release.pth").write_text("\n".join(lines) + "\n")

    project = tomllib.loads((build.tree / "pyproject.toml").read_text())["project"]
    for name, entry in project["scripts"].items():
        script = build.programs / name
        script.write_text(
            f"#!{build.python}\nimport pkgutil, sys\nsys.exit(pkgutil.resolve_name({entry!r})())\n"
        )
        script.chmod(0o755)


def _compile(build: Build) -> None:
    print(f"Compiling the release {build.name}, once. It takes some minutes.", file=sys.stderr)
    command = [str(build.python), "setup.py", "--quiet", "build_ext", "--inplace"]
    result = subprocess.run(command, cwd=build.tree, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"the release {build.name} did not compile:\n{result.stderr}")


if __name__ == "__main__":
    try:
        for release in RELEASES:
            build_release(release)
    except BuildError as error:
        sys.exit(f"error: {error}")
