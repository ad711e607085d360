import asyncio
import calendar
import json
import os
import subprocess
import sys
import tempfile
from datetime import date
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.training.sources.timesplit.logs import config, dataset, params, read, write
from training.sources.timesplit._storage import DataFile, share

EDGES = [date(2024, 2, 28), date(2024, 2, 29), date(2023, 2, 28), date(2100, 2, 28)]
EDGES += [date(2000, 2, 28), date(2025, 12, 31), date(2026, 4, 30), date(2026, 3, 29)]


def ticks(day, count):
    """Count minutes from midnight by hand, as (day, clock, minute of the day)."""
    year, month, day = day.year, day.month, day.day
    for tick in range(count):
        minute = tick % 1440
        if tick and not minute:
            day += 1
            if day > calendar.monthrange(year, month)[1]:
                year, month, day = year + month // 12, month % 12 + 1, 1
        yield f"{year}{month:02}{day:02}", f"{minute // 60:02}{minute % 60:02}", minute


@settings(max_examples=60)
@given(
    day=st.sampled_from(EDGES) | st.dates(date(1990, 1, 1), date(2200, 1, 1)),
    start=st.integers(1380, 1439) | st.integers(0, 1439),
    interval=st.sampled_from([1, 5, 7, 15, 60, 500, 720, 1440]),
    length=st.floats(0, 12),
)
@example(day=date(2024, 2, 28), start=1, interval=1440, length=3)
@example(day=date(2100, 2, 28), start=1438, interval=5, length=2)
@example(day=date(2025, 12, 31), start=1430, interval=7, length=4)
def test_a_window_holds_the_partitions_that_start_in_it(day, start, interval, length):
    minutes = int(length * interval)
    clock = list(ticks(day, start + minutes + 2 * interval))
    begin = "".join(clock[start][:2])
    expected = []
    with tempfile.TemporaryDirectory() as root:
        for tick, (date_text, time_text, minute) in enumerate(clock):
            if minute % interval == 0 and tick >= start - 2 * interval:
                is_inside = start <= tick < start + minutes
                folder = write(root, time_text, {"part-0": [tick]}, done=is_inside, day=date_text)
                if is_inside:
                    expected.append(str(folder / "part-0"))
        logs = dataset(root, split_interval=interval)
        assert asyncio.run(logs.get_file_list(begin, minutes)) == expected
        assert asyncio.run(logs.check_ready(begin, minutes))
        if expected:
            Path(expected[len(expected) // 2]).with_name("to.hadoop.done").unlink()
            assert not asyncio.run(logs.check_ready(begin, minutes))


@pytest.mark.parametrize(
    ("clock", "minutes", "expected"),
    [("0002", 7, [5]), ("0002", 8, [5]), ("0002", 9, [5, 10]), ("0001", 3, []), ("0000", 1, [0])],
)
async def test_a_window_between_partition_starts_is_trimmed(tmp_path, clock, minutes, expected):
    for minute in (0, 5, 10):
        write(tmp_path, f"00{minute:02}", {"part-0": [minute]})
    assert await read(tmp_path, params(clock, minutes)) == expected


async def test_files_are_listed_by_partition_and_then_by_name(tmp_path):
    for clock in ("0005", "0000"):
        write(tmp_path, clock, {name: range(ord(name)) for name in "dbeac"})
    files = await dataset(tmp_path).get_file_list("20260101", 10)
    assert files == [f"{tmp_path}/20260101/{c}/{n}" for c in ("0000", "0005") for n in "abcde"]


async def test_processes_agree_on_balanced_shards_when_every_file_is_part_0(tmp_path):
    for minute in range(0, 60, 5):
        write(tmp_path, f"00{minute:02}", {"part-0": [1]})
    code = (
        "import asyncio, json, sys; from training.sources.timesplit import TimeSplitDataset; "
        "logs = TimeSplitDataset(json.loads(sys.argv[1])); "
        "print(json.dumps(asyncio.run(logs.get_file_list('20260101', 60, 3, int(sys.argv[2])))))"
    )
    shards = [
        json.loads(
            subprocess.check_output(
                [sys.executable, "-c", code, json.dumps(config(tmp_path)), str(node)],
                env=os.environ | {"PYTHONHASHSEED": str(node + 1)},
            )
        )
        for node in range(3)
    ]
    assert [len(shard) for shard in shards] == [4, 4, 4]
    everything = await dataset(tmp_path).get_file_list("20260101", 60)
    assert sorted(path for shard in shards for path in shard) == everything


@given(sizes=st.lists(st.integers(0, 1000), max_size=40), nodes=st.integers(1, 9))
@example(sizes=[1000, 1] * 8, nodes=2)
def test_shards_cover_each_file_once_and_are_even_in_files_and_bytes(sizes, nodes):
    files = [DataFile(f"{index:02}", size) for index, size in enumerate(sizes)]
    shards = [share(files, nodes, node) for node in range(nodes)]
    assert sorted(path for shard in shards for path in shard) == [file.path for file in files]
    assert all(shard == sorted(shard) for shard in shards)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    loads = [sum(sizes[int(path)] for path in shard) for shard in shards]
    assert max(loads) - min(loads) <= max(sizes, default=0)
