"""The files of one run, which has one writer at a time.

`checkpoint_last.pth` is the record of how far the run has come. It reaches the disk first, and the
other checkpoints and `lc.csv` follow from it, so a resume can mend whatever a crash cut short.
Until it holds some training there is nothing to lose, and the next run starts afresh.
"""

import contextlib
import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from aionet._internal import locked, replacing
from training._errors import CheckpointError, RunFolderError
from training._events import Row
from training._folder.description import CONFIG_MARK
from training._folder.times import TIMES_FILE, EpochTimes

FIRST = "checkpoint_0.pth"
LAST = "checkpoint_last.pth"
ERRORS_FORMAT = 1

_RUN_FILE = re.compile(
    r"checkpoint_(\d+|best|last)\.pth|config\.toml|lc\.csv|errors\.jsonl|columns\.json|report\.html"
    f"|{re.escape(TIMES_FILE)}"
)


def check_run_dir(path: str | os.PathLike[str], *, resume: bool) -> None:
    """Raise the `RunFolderError` that a run in `path` would meet now. Create nothing."""
    if os.path.lexists(path):
        with open_run_folder(Path(path), resume=resume):
            pass


@contextlib.contextmanager
def open_run_folder(path: Path, *, resume: bool) -> Iterator["RunFolder"]:
    """Create the folder if need be, and keep other writers out until the block ends."""
    name = repr(str(path))
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path, os.O_RDONLY | os.O_DIRECTORY))
        except BlockingIOError:
            raise RunFolderError(
                f"run folder {name} is in use by a run that is still going. "
                "Stop that run, or choose another folder."
            ) from None
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise RunFolderError(
                f"cannot use run folder {name}: {cause}. Choose another."
            ) from error
        if not os.access(path, os.W_OK | os.X_OK):
            raise RunFolderError(f"run folder {name} is not writable. Choose another.")
        yield RunFolder(path.absolute(), resumes=_must_resume(path, resume))


def holds_training(path: Path) -> bool:
    """Whether the folder has, or may have, saved steps that a fresh start would destroy."""
    names = _run_files(path)
    if any(name.endswith(".pth") and name not in (FIRST, LAST) for name in names):
        return True
    if _rows(path):
        return True
    if LAST not in names:
        return FIRST in names  # A run writes LAST before any other file.
    # A crash may have come between an epoch's checkpoint and its row.
    from training._folder.checkpoint import read_checkpoint  # This loads torch.

    try:
        saved = read_checkpoint(path / LAST)
    except CheckpointError:
        return True
    if "bookmark" in saved or "progress" not in saved:
        return True
    return len(saved["progress"]["history"]["values"]) > 0


def _rows(path: Path) -> int:
    curve = path / "lc.csv"
    return len(curve.read_bytes().splitlines()[1:]) if curve.exists() else 0


def _run_files(path: Path) -> list[str]:
    return sorted(filter(_RUN_FILE.fullmatch, os.listdir(path)))


def _must_resume(path: Path, resume: bool) -> bool:
    """Return whether the run has to resume, or refuse a folder that it would harm."""
    name, found = repr(str(path)), _run_files(path)
    if holds_training(path):
        if LAST not in found:
            kept = next((file for file in found if file.endswith(".pth")), "lc.csv")
            raise RunFolderError(
                f"run folder {name} holds {kept}, but no {LAST} to resume from. "
                "Copy a checkpoint to that name and pass resume=True, or choose another folder."
            )
        if not resume:
            size = f" of {rows} epochs" if (rows := _rows(path)) > 1 else ""
            raise RunFolderError(
                f"run folder {name} holds another run{size}. Pass resume=True to go on with it, "
                "or delete it, or choose another folder."
            )
        return True
    if "config.toml" in found:
        is_ours = (path / "config.toml").read_bytes().startswith(CONFIG_MARK.encode())
        foreign = [] if is_ours else ["config.toml"]
    else:
        foreign = [] if LAST in found else found
    if foreign:
        raise RunFolderError(
            f"run folder {name} holds a file {foreign[0]} that no run wrote, and a run would "
            "change it. Move that file, or choose another folder."
        )
    return False


class RunFolder:
    """A folder that this run has locked."""

    def __init__(self, path: Path, *, resumes: bool) -> None:
        self.path = path
        self.resumes = resumes
        self.last = path / LAST

    def begin(self, config_toml: str, columns: list[str], history: list[Row]) -> None:
        """Bring the text files into line with the last checkpoint."""
        with replacing(self.path / "config.toml") as file:
            file.write(config_toml.encode(errors="replace"))
        with replacing(self.path / "lc.csv") as file:
            file.write(_csv_lines([columns, *(row.values() for row in history)]))
        if not self.resumes:
            (self.path / TIMES_FILE).unlink(missing_ok=True)
        for name in ("errors.jsonl", TIMES_FILE):
            with (self.path / name).open("a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    file.write(b"\n")  # A crash cut the last record short.

    def copy_last(self, labels: Iterable[object]) -> None:
        """Keep the last checkpoint as `checkpoint_<label>.pth` too."""
        for label in labels:
            copy = self.path / f"checkpoint_{label}.pth"
            with self.last.open("rb") as source, replacing(copy) as target:
                shutil.copyfileobj(source, target, 1 << 20)

    def add_row(self, row: Row) -> None:
        with (self.path / "lc.csv").open("ab") as file:
            file.write(_csv_lines([row.values()]))

    def add_times(self, times: EpochTimes) -> None:
        with (self.path / TIMES_FILE).open("ab") as file:
            file.write(msgspec.json.encode(times) + b"\n")

    def add_failure(self, failure: Mapping[str, Any], *, skipped: bool) -> None:
        record = {"format": ERRORS_FORMAT, "skipped": skipped, **failure}
        with (self.path / "errors.jsonl").open("a", encoding="ascii") as file:
            file.write(json.dumps(record) + "\n")


def _csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
