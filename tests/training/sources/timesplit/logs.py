"""Small partitions whose every row can be told from the others."""

import gzip
import threading
from pathlib import Path

import pytest

from tests.waiting import PATIENCE
from training.sources.timesplit import TimeSplitDataset

SLOTS = [{"name": "id", "dtype": "uint64"}, {"name": "dense", "dtype": "float"}]
KINDS = ["InMemoryDataset", "QueueDataset"]


def config(root, **changes):
    return {
        "data_path": f"{root}/%Y%m%d/%H%M",
        "split_interval": 5,
        "batch_size": 4,
        "data_vars": SLOTS,
    } | changes


def dataset(root, **changes):
    return TimeSplitDataset(config(root, **changes))


def params(clock="0000", minutes=5, **more):
    return {"begin_time": f"20260101{clock}", "time_window_min": minutes, **more}


def lines(ids):
    return "".join(f"1 {number} 2 0.5 1.5\n" for number in ids).encode()


def write(root, clock, files, *, done=True, day="20260101"):
    """Write a partition. `files` maps each name to its bytes, or to its rows' ids."""
    folder = Path(root, day, clock)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if not isinstance(content, bytes):
            content = gzip.compress(lines(content)) if name.endswith(".gz") else lines(content)
        (folder / name).write_bytes(content)
    if done:
        (folder / "to.hadoop.done").write_text("finished\n")
    return folder


async def ids_of(window):
    return [number async for batch in window for number in batch["id"].values.tolist()]


async def read(root, window=None, **changes):
    async with dataset(root, **changes) as logs:
        return await ids_of(await logs.load_dataset(window or params(), timeout=PATIENCE))


async def time_out(logs, window, has_got_there):
    """Load with ever longer time-outs, until one ends where `has_got_there(message)` says."""
    seconds = 0.05
    while seconds < PATIENCE / 2:
        with pytest.raises(TimeoutError) as caught:
            await logs.load_dataset(window, timeout=seconds)
        if has_got_there(str(caught.value)):
            return str(caught.value)
        seconds *= 2
    pytest.fail(f"no time-out came at the right point. The last: {caught.value}")


def reading_threads():
    return [thread for thread in threading.enumerate() if "aionet-source" in thread.name]
