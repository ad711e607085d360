"""Where every contender keeps its files."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.harness import NotMeasured
from bench.harness.process import ROOT

# Not the system's temporary folder, which is often in memory, where a sync costs nothing.
FILES = ROOT / "build" / "bench"


@contextmanager
def new_folder() -> Iterator[Path]:
    FILES.mkdir(parents=True, exist_ok=True)
    kind = subprocess.run(["stat", "-fc%T", FILES], capture_output=True, text=True, check=False)
    if kind.stdout.strip() in ("tmpfs", "ramfs"):
        raise NotMeasured(f"{FILES} is in memory; make it a link to a folder on a disk")
    with tempfile.TemporaryDirectory(dir=FILES) as folder:
        yield Path(folder)
