"""A pickled buffer is its class, its snapshot, and whatever a subclass adds."""

import io
import os
from multiprocessing.context import get_spawning_popen
from typing import Any

from rbcore._buffer import ArrayBuffer
from rbcore._snapshot import read, write


def reduce(buffer: ArrayBuffer) -> tuple[Any, ...]:
    file = io.BytesIO()
    write(buffer, file)
    for_child = get_spawning_popen() is not None
    folder = [] if (storage_dir := buffer._core.space.folder) is None else [storage_dir]
    return rebuild, (type(buffer), file.getvalue(), for_child, *folder), buffer.__getstate__()


# Stored pickles name this function, so it must keep its place and its arguments.
def rebuild(
    cls: type[ArrayBuffer], snapshot: bytes, for_child: bool, storage_dir: str | None = None
) -> ArrayBuffer:
    folder = (
        storage_dir if storage_dir and os.path.isdir(storage_dir) else None
    )  # as on another host
    buffer = read(io.BytesIO(snapshot), alone=True, cls=cls, storage_dir=folder).buffer
    if for_child:
        buffer._core.enter_child()
    return buffer
