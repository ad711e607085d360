import asyncio
import logging
import threading

import pytest
import torch

import training
from training.sources.timesplit import DataError, OnlineTraining, TimeSplitDataset


def land(root, day, *values):
    folder = root / f"202601{day:02}"
    folder.mkdir()
    (folder / "part-0").write_text("".join(f"1 {value}\n" for value in values))
    (folder / "to.hadoop.done").touch()


class WatchedDataset(TimeSplitDataset):
    """Knows which days it has been asked to hold."""

    def __init__(self, root, **config):
        slots = [{"name": "x", "dtype": "float"}]
        layout = {"data_path": f"{root}/%Y%m%d", "split_interval": 1440, "data_vars": slots}
        super().__init__({**layout, "batch_size": 2, **config})

    def days(self):
        return sorted(request.begin.day for request in self._loads)


def make_runner(online, seen, **options):
    def step(model, batch):
        x = torch.from_numpy(batch["x"].values)
        seen.append(("train" if model.training else "score", *x.tolist()))
        return {"loss": (model.bias - x).square().mean(), "x": x, "bias": model.bias}

    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.bias)
    trainer = training.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.5), step)
    recorder = training.ErrorRecorder([training.Mean("X", "x"), training.Mean("Bias", "bias")])
    return online.runner(trainer, recorder, progress=False, **options)


async def run(dataset, seen, begin="20260101", minutes=1440, timeout=None, **options):
    async with OnlineTraining(dataset, begin, minutes, timeout=timeout) as online:
        return await make_runner(online, seen, **options).run()


@pytest.mark.parametrize("kind", ["InMemoryDataset", "QueueDataset"])
async def test_each_window_is_scored_before_it_is_trained_on(tmp_path, kind):
    land(tmp_path, 1, 1, 2, 3)
    land(tmp_path, 2, 7)
    result = await run(WatchedDataset(tmp_path, dataset_type=kind), seen := [], epochs=2)
    first = [(name, *batch) for name in ("score", "train") for batch in ([1, 2], [3])]
    assert seen == [*first, ("score", 7), ("train", 7)]
    assert [row["score_Bias"] for row in result.history] == [0, 3]


async def test_the_next_window_preloads_and_the_one_before_is_released(tmp_path):
    for day in range(1, 5):
        land(tmp_path, day, day)
    dataset, held = WatchedDataset(tmp_path), []
    await run(dataset, [], epochs=3, after_step=lambda _: held.append(dataset.days()))
    assert held == [[1, 2], [2, 3], [3]]
    assert dataset.days() == []


async def test_a_resume_goes_on_at_the_next_window_and_refuses_other_windows(tmp_path):
    for day in range(1, 4):
        land(tmp_path, day, day)
    dataset, options = WatchedDataset(tmp_path), {"run_dir": tmp_path / "run", "resume": True}
    await run(dataset, [], epochs=2, **options)
    with pytest.raises(training.CheckpointError, match="was 202601010000, not 202601020000"):
        await run(dataset, [], begin="20260102", epochs=3, **options)
    with pytest.raises(training.CheckpointError, match="time_window_min was 1440, not 60"):
        await run(dataset, [], minutes=60, epochs=3, **options)
    result = await run(dataset, seen := [], epochs=3, **options)
    assert seen == [("score", 3), ("train", 3)]
    assert [row["score_Bias"] for row in result.history] == [0, 1, 2]


async def test_an_empty_window_is_logged_and_gets_empty_cells(tmp_path, caplog):
    land(tmp_path, 1)
    land(tmp_path, 2, 5)
    with caplog.at_level(logging.WARNING):
        await run(WatchedDataset(tmp_path), [], epochs=2, run_dir=tmp_path / "run")
    assert caplog.messages == ["window is empty epoch=1 begin_time='202601010000'"]
    _, empty, full = (tmp_path / "run" / "lc.csv").read_text().splitlines()
    assert empty == "1,0.5,,,,"
    assert full.startswith("2,0.5,5.0,0.0,5.0")


async def test_a_window_is_waited_for_and_cancelling_the_wait_leaves_nothing(tmp_path):
    dataset, ended, threads = WatchedDataset(tmp_path), asyncio.Queue(), threading.enumerate()
    task = asyncio.create_task(run(dataset, seen := [], epochs=9, after_epoch=ended.put))
    for day in (1, 2):
        land(tmp_path, day, day)
        assert (await ended.get()).row["score_X"] == day
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(seen) == 4
    assert dataset.days() == []
    assert set(threading.enumerate()) <= set(threads)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_window_that_never_lands_times_out_by_name(tmp_path):
    with pytest.raises(TimeoutError, match="20260101"):
        await run(WatchedDataset(tmp_path), [], timeout=0.05, epochs=1)


@pytest.mark.parametrize("kind", ["InMemoryDataset", "QueueDataset"])
async def test_no_row_of_a_damaged_window_is_trained_on(tmp_path, kind):
    land(tmp_path, 1, 1)
    land(tmp_path, 2, 2, 2, 2, "oops")
    with pytest.raises(DataError, match="20260102/part-0"):
        await run(WatchedDataset(tmp_path, dataset_type=kind), seen := [], epochs=2)
    assert [entry for entry in seen if entry[0] == "train"] == [("train", 1)]


async def test_running_outside_the_block_is_refused(tmp_path):
    online = OnlineTraining(WatchedDataset(tmp_path), "20260101", 1440)
    with pytest.raises(training.SetupError, match="async with"):
        await make_runner(online, [], epochs=1).run()
