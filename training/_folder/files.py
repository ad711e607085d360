"""Replacing a file so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
from collections.abc import Iterator
from io import BufferedRandom
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BufferedRandom]:
    """Give a file that takes the place of `path` once the block ends without an error."""
    # One fixed name, so that the next write clears away what a killed process left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        partial.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(path)
        raise
