import asyncio
import gc
import logging
import subprocess
import sys
import tracemalloc
import weakref

import fsspec
import pytest
import torch
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import training
from tests.training.sources.timesplit.logs import (
    KINDS,
    SLOTS,
    config,
    dataset,
    ids_of,
    lines,
    params,
    read,
    time_out,
    write,
)
from tests.waiting import PATIENCE, until
from training import SetupError
from training.sources.timesplit import Slot, SlotBatch, TimeSplitDataset, Window


def test_the_package_loads_neither_torch_nor_fsspec_until_it_must():
    code = (
        "import sys, training.sources.timesplit._slots; assert 'fsspec' not in sys.modules; "
        "from training.sources.timesplit import TimeSplitDataset; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", KINDS)
async def test_every_pass_yields_full_batches_across_files_then_the_short_one(tmp_path, kind):
    write(tmp_path, "0000", {"part-0": range(3), "part-1": [], "part-2.gz": range(3, 9)})
    write(tmp_path, "0005", {"part-0": [2**64 - 1]})
    window = await dataset(tmp_path, dataset_type=kind).load_dataset(params(minutes=10))
    assert window.rows == (10 if kind == "InMemoryDataset" else None)
    for _ in range(2):
        batches = [batch async for batch in window]
        ids = [batch["id"].values.tolist() for batch in batches]
        assert ids == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 2**64 - 1]]
        assert batches[-1]["dense"].offsets.tolist() == [0, 2, 4]
        assert batches[-1]["dense"].values.tolist() == [0.5, 1.5, 0.5, 1.5]


@pytest.mark.parametrize("kind", KINDS)
async def test_what_a_load_returns_has_public_types(tmp_path, kind):
    write(tmp_path, "0000", {"part-0": [1]})
    window = await dataset(tmp_path, dataset_type=kind).load_dataset(params())
    (batch,) = [batch async for batch in window]
    assert isinstance(window, Window)
    assert (type(batch), type(batch["id"])) == (SlotBatch, Slot)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("converter", [None, "cat"])
async def test_row_order_does_not_depend_on_the_threads(tmp_path, kind, threads, converter):
    small = {f"part-{n}": [50_000 + n] for n in range(1, 9)}
    write(tmp_path, "0000", {"part-0": range(50_001), **small})
    settings = {"dataset_type": kind, "load_thread": threads, "data_converter": converter}
    assert await read(tmp_path, batch_size=999, **settings) == list(range(50_009))


@pytest.mark.parametrize("kind", KINDS)
async def test_a_window_is_a_loader_for_the_runner(tmp_path, kind):
    write(tmp_path, "0000", {"part-0": range(10)})
    seen = []

    def step(model, batch):
        seen.extend(batch["id"].values.tolist())
        loss = model(torch.from_numpy(batch["dense"].values).view(-1, 2)).square().mean()
        return {"loss": loss, "rows": batch.rows}

    model = torch.nn.Linear(2, 1)
    trainer = training.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.01), step)
    window = await dataset(tmp_path, dataset_type=kind).load_dataset(params())
    recorder = training.ErrorRecorder([training.Mean("Loss", "loss")])
    await training.EpochRunner(trainer, {"train": window}, recorder, epochs=2).run()
    assert seen == list(range(10)) * 2


async def test_a_window_is_ready_when_every_done_file_exists(tmp_path):
    logs = dataset(tmp_path)
    write(tmp_path, "0000", {"part-0": [1]}, done=False)
    write(tmp_path, "0005", {"part-0": [2]})
    assert not await logs.check_ready("20260101", 10)
    assert not await logs.preload_dataset(params(minutes=10))
    write(tmp_path, "0000", {})
    assert await logs.check_ready(20260101, 10)
    assert not await logs.check_ready("20260101", 11)


@pytest.mark.parametrize("template", ["READY", "{root}/%Y%m%d/%H%M/READY", "{root}/%Y%m%d.ok"])
async def test_the_done_file_can_have_another_name_or_place(tmp_path, template):
    folder = write(tmp_path, "0000", {"part-0": [1]}, done=False)
    logs = dataset(tmp_path, data_donefile=template.format(root=tmp_path))
    assert not await logs.check_ready("20260101", 5)
    (folder / "READY" if "READY" in template else tmp_path / "20260101.ok").write_text("yes")
    assert await ids_of(await logs.load_dataset(params())) == [1]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_finished_partition_without_files_is_an_empty_window(tmp_path, kind):
    write(tmp_path, "0000", {})
    assert await read(tmp_path, dataset_type=kind) == []


async def test_a_prefix_selects_files(tmp_path):
    write(tmp_path, "0000", {"part-0": [1], "other": [2], "part-1.tmp": [3]})
    assert await read(tmp_path, filename_prefix="part") == [1]


async def test_hidden_temporary_and_done_files_are_not_data(tmp_path):
    names = [".part-0.crc", "_SUCCESS", "part-1.tmp", "part-1._COPYING_", "part-0~", "x.done"]
    folder = write(tmp_path, "0000", {"part-0": [1]} | dict.fromkeys(names, b"junk"))
    (folder / "_temporary").mkdir()
    (folder / "nested").mkdir()
    assert await read(tmp_path, filename_prefix="") == [1]


async def test_a_link_to_a_file_is_data(tmp_path):
    (tmp_path / "elsewhere").write_bytes(lines([7]))
    (write(tmp_path, "0000", {}) / "part-0").symlink_to(tmp_path / "elsewhere")
    assert await read(tmp_path) == [7]


async def test_waiting_says_what_for_and_ends_when_the_done_file_lands(tmp_path, caplog):
    caplog.set_level(logging.INFO, "training")
    write(tmp_path, "0000", {"part-0": [1]})
    loading = asyncio.create_task(dataset(tmp_path).load_dataset(params(minutes=10)))
    await until(lambda: "20260101/0005/to.hadoop.done" in caplog.text)
    assert not loading.done()
    write(tmp_path, "0005", {"part-0": [2]})
    assert await ids_of(await loading) == [1, 2]


async def test_a_timeout_names_the_missing_done_file(tmp_path):
    logs = dataset(tmp_path)
    write(tmp_path, "0000", {})
    assert await logs.check_ready("20260101", 5)
    message = await time_out(logs, params(minutes=15), lambda text: "done-file 2 of 3" in text)
    assert "0005/to.hadoop.done" in message


async def test_a_released_window_is_read_afresh_and_not_empty(tmp_path):
    logs = dataset(tmp_path)
    write(tmp_path, "0000", {"part-0": [1]})
    first = await logs.load_dataset(params())
    assert await logs.load_dataset({"begin_time": "20260101", "time_window_min": 5}) is first
    await logs.release_dataset(params())
    await logs.release_dataset(params())
    write(tmp_path, "0000", {"part-0": [2]})
    assert await ids_of(await logs.load_dataset(params())) == [2]
    assert await ids_of(first) == [1]


async def test_releasing_frees_the_rows_without_a_garbage_collection(tmp_path):
    logs = dataset(tmp_path)
    write(tmp_path, "0000", {"part-0": [1]})
    gc.disable()
    try:
        window = weakref.ref(await logs.load_dataset(params()))
        assert window() is not None
        await logs.release_dataset(params())
        await until(lambda: window() is None)
    finally:
        gc.enable()


async def test_windows_of_another_length_or_shard_are_kept_apart(tmp_path):
    logs = dataset(tmp_path)
    write(tmp_path, "0000", {"part-0": [1]})
    write(tmp_path, "0005", {"part-0": [2]})
    windows = [params(), params(minutes=10)]
    windows += [params(minutes=10, node_num=2, node_idx=node) for node in (0, 1)]
    rows = [await ids_of(await logs.load_dataset(window)) for window in windows]
    assert rows == [[1], [1, 2], [1], [2]]


async def test_a_preload_runs_by_itself_and_is_read_once(tmp_path):
    write(tmp_path, "0000", {"part-0": [1]})
    calls = tmp_path / "calls"
    async with dataset(tmp_path, data_converter=f"echo >> {calls}; cat") as logs:
        assert await logs.preload_dataset(params())
        assert await logs.preload_dataset(params())
        await until(calls.exists)
        first, second = await asyncio.gather(*(logs.load_dataset(params()) for _ in range(2)))
    assert first is second
    assert await ids_of(first) == [1]
    assert calls.read_text() == "\n"


@pytest.mark.parametrize(("name", "converter"), [("part", None), ("part.gz", "cat")])
async def test_streaming_ten_times_the_data_takes_no_more_memory(tmp_path, name, converter):
    async def peak(root, rows, kind):
        write(root, "0000", {name: [123456789] * rows})
        logs = dataset(root, dataset_type=kind, batch_size=4096, data_converter=converter)
        assert await logs.check_ready("20260101", 5)
        tracemalloc.start()
        try:
            assert sum([batch.rows async for batch in await logs.load_dataset(params())]) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = await peak(tmp_path / "small", 100_000, "QueueDataset")
    large = await peak(tmp_path / "large", 1_000_000, "QueueDataset")
    held = await peak(tmp_path / "held", 1_000_000, "InMemoryDataset")
    assert large < small + (1 << 20)  # The block read ahead may or may not overlap the peak.
    assert held > 5 * large  # So the measure does see the rows.


@pytest.mark.parametrize("path", ["/logs", "hdfs:/logs", "hdfs://other:1/logs"])
async def test_fs_name_and_fs_ugi_become_the_hdfs_settings(monkeypatch, path):
    hdfs = fsspec.get_filesystem_class("hdfs")
    opened_with = {}

    class Recording(MemoryFileSystem):
        cachable = False
        _get_kwargs_from_urls = staticmethod(hdfs._get_kwargs_from_urls)

        def __init__(self, **options):
            super().__init__()
            opened_with.update(options)

    monkeypatch.setattr(fsspec, "get_filesystem_class", {"hdfs": Recording}.get)
    logs = dataset(path, fs_name="hdfs://ProdCluster:9000", fs_ugi="reader,secret")
    assert not await logs.check_ready("20260101", 5)
    assert opened_with == {
        "host": "ProdCluster",
        "port": 9000,
        "user": "reader",
        "extra_conf": {"hadoop.job.ugi": "reader,secret"},
        "use_listings_cache": False,
    }


@pytest.mark.parametrize("is_up", [True, False])
async def test_a_wait_on_hdfs_says_when_the_root_cannot_be_listed(
    monkeypatch, tmp_path, caplog, is_up
):
    class Arrow(ArrowFSWrapper):
        """Arrow's own file system, on a disk. It too calls whatever it cannot reach not found."""

        cachable = False

        def __init__(self, **options):
            super().__init__(SubTreeFileSystem(str(tmp_path), LocalFileSystem()))

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path).lstrip("/")

    if is_up:
        (tmp_path / "logs").mkdir()
    monkeypatch.setattr(fsspec, "get_filesystem_class", {"hdfs": Arrow}.get)
    caplog.set_level(logging.INFO)
    async with dataset("hdfs:///logs") as logs:
        message = await time_out(logs, params(), lambda _: "waiting for a done" in caplog.text)
    assert "done-file 1 of 1" in message
    assert ("cannot be listed either (cannot read hdfs:///logs/" in caplog.text) != is_up
    assert ("WARNING" in caplog.text) != is_up


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batchsize": 1}, "'batchsize'.*'batch_size'"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"load_thread": "2"}, "load_thread must be a whole number"),
        ({"split_interval": 2.5}, "split_interval must be a whole number"),
        ({"split_interval": 2880}, "at most 1440"),
        ({"data_path": None}, "data_path is empty"),
        ({"data_path": "logs/%Y%m%d/%H"}, "read more than once"),
        ({"data_path": "logs", "split_interval": 1440}, "read more than once"),
        ({"dataset_type": "Queue"}, "'QueueDataset'"),
        ({"data_vars": []}, "data_vars must list"),
        ({"data_vars": ["id"]}, "must be a dict with name, dtype"),
        ({"data_vars": [{"name": "id"}]}, "lacks dtype"),
        ({"data_vars": [{"name": "id", "dtype": "int"}]}, "'uint64', 'float'"),
        ({"data_vars": SLOTS * 2}, "'id' twice"),
        ({"data_converter": ["cat"]}, "data_converter must be text"),
        ({"data_donefile": "s3://bucket/done"}, "same storage"),
        ({"fs_name": "hdfs://host:port"}, "hdfs://host:port"),
        ({"fs_ugi": "reader,secret"}, "are for HDFS"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_right_form(changes, message):
    with pytest.raises(SetupError, match=message):
        TimeSplitDataset(config("logs", **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"begin_time": time}, "YYYYMMDD or YYYYMMDDHHMM")
            for time in ["20260229", "202601012400", "2026010100", "2026-01-01", "", None]
        ),
        ({"begin": "20260101"}, "'begin'.*'begin_time'"),
        ({"time_window_min": -5}, "time_window_min must be"),
        ({"time_window_min": 10**18}, "several shorter windows"),
        ({"begin_time": "999912312359"}, "after the year 9999"),
        ({"node_num": 2, "node_idx": 2}, "node_idx must be from 0"),
    ],
)
async def test_a_wrong_window_is_refused_with_the_right_form(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        await dataset(tmp_path).load_dataset(params() | changes)


async def test_an_unknown_storage_is_refused():
    with pytest.raises(SetupError, match="cannot open nowhere:// storage"):
        await dataset("nowhere://logs").check_ready("20260101", 5)


@pytest.mark.parametrize(
    ("root", "error", "kind", "message"),
    [
        ("hdfs:///logs", ImportError("no pyarrow"), SetupError, "pip install pyarrow"),
        ("hdfs:///logs", FileNotFoundError("no hadoop"), ConnectionError, "no hadoop"),
        ("s3://logs", ImportError("no s3fs"), SetupError, "'s3' extra. Run: pip install"),
    ],
)
async def test_a_missing_client_is_an_error_not_an_endless_wait(
    monkeypatch, root, error, kind, message
):
    def fail(protocol):
        raise error

    monkeypatch.setattr(fsspec, "get_filesystem_class", fail)
    with pytest.raises(kind, match=message):
        await dataset(root).load_dataset(params(), timeout=PATIENCE)
