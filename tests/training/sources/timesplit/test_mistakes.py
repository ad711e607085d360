"""Mistakes in the settings that would otherwise pass for empty or repeated data."""

import pytest

import training
from tests.training.sources.timesplit.logs import config, dataset, params, write
from training.sources.timesplit import OnlineTraining


async def test_a_ready_partition_whose_folder_is_missing_is_an_error(tmp_path):
    write(tmp_path, "0000", {"part-0": [1]})
    done = f"{tmp_path}/%Y%m%d/%H%M/to.hadoop.done"
    logs = dataset(tmp_path / "typo", data_donefile=done)
    with pytest.raises(FileNotFoundError, match="typo/20260101/0000 is marked as done"):
        await logs.load_dataset(params())
    assert await logs.get_file_list("202601020000", 5) == []


@pytest.mark.parametrize(
    ("template", "folder", "repeat"),
    [
        ("logs", "logs", "20260102"),
        ("%Y%d", "202601", "20260201"),
        ("%Y%M%d", "20260001", "20260201"),
    ],
)
async def test_a_folder_is_not_read_again_as_another_days(tmp_path, template, folder, repeat):
    write(tmp_path, "0000", {"part-0": [1]}, day=folder)
    logs = dataset(tmp_path, data_path=f"{tmp_path}/{template}/%H%M")
    assert len((await logs.load_dataset(params())).files) == 1
    with pytest.raises(training.SetupError, match="different days"):
        await logs.load_dataset({"begin_time": repeat, "time_window_min": 5})


async def test_a_prefix_that_matches_nothing_is_logged(tmp_path, caplog):
    write(tmp_path, "0000", {"part-0": [1]})
    await dataset(tmp_path, filename_prefix="part-*").load_dataset(params())
    assert "one='part-0' prefix='part-*'" in caplog.text


async def test_the_shipped_converter_is_found_outside_an_activated_environment(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    write(tmp_path, "0000", {"part-0": b"id:7 dense:0.5\n"})
    logs = dataset(tmp_path, data_converter="aionet convert-slots --slots id,dense")
    assert [batch["id"].values.tolist() async for batch in await logs.load_dataset(params())] == [
        [7]
    ]


@pytest.mark.parametrize(
    ("timeout", "kind"),
    [("600", TypeError), (True, TypeError), (float("nan"), ValueError), (-1, ValueError)],
)
async def test_a_bad_timeout_is_named(tmp_path, timeout, kind):
    with pytest.raises(kind, match="timeout"):
        await dataset(tmp_path).load_dataset(params(), timeout=timeout)
    with pytest.raises(kind, match="timeout"):
        OnlineTraining(dataset(tmp_path), "20260101", 5, timeout=timeout)


@pytest.mark.parametrize(
    "wrong", [{"data_path": 5}, {"data_vars": "id"}, {"storage_options": "key"}], ids=str
)
def test_a_setting_of_the_wrong_type_is_a_type_error(wrong):
    with pytest.raises(TypeError, match=next(iter(wrong))):
        dataset("logs", **wrong)


def test_online_training_refuses_settings_in_place_of_a_dataset():
    with pytest.raises(TypeError, match="must be a TimeSplitDataset"):
        OnlineTraining(config("logs"), "20260101", 5)
