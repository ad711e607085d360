import json

import pandas as pd
import pytest

import rbcore
from rbcore._arrow import snapshots
from rbcore.service import ReplayServer, Table
from tests.training.cli.command import aionet, result_line
from training._cli.dispatch import dispatch


def holding(*texts):
    buffer = rbcore.ReplayBuffer(9)
    buffer.extend({"text": list(texts)})
    return buffer


@pytest.fixture
async def folder(tmp_path, monkeypatch):
    tables = {"first": Table(holding("a")), "second": Table(holding("b", "c"))}
    async with ReplayServer("tcp://127.0.0.1:0", tables, snapshot_dir=tmp_path):
        pass
    holding("d").save(tmp_path / "buffer.snapshot")
    (tmp_path / "cut.snapshot").write_bytes((tmp_path / "server.snapshot").read_bytes()[:200])
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_buffers_snapshot_is_exported(folder):
    run = aionet("export", "buffer.snapshot", "out.parquet", cwd=folder)
    assert (run.returncode, run.stderr) == (0, "")
    assert result_line(run.stdout) == {"parquet": "out.parquet", "rows": 1}
    assert pd.read_parquet("out.parquet").to_dict("list") == {"text": ["d"]}


def test_a_large_snapshot_goes_through_scratch_files_and_leaves_none(folder, monkeypatch):
    monkeypatch.setattr(snapshots, "_MOST_IN_MEMORY", 0)
    (folder / "out").mkdir()
    assert dispatch(["export", "buffer.snapshot", "out/rows.parquet"]) == 0
    assert [path.name for path in (folder / "out").iterdir()] == ["rows.parquet"]
    assert list(pd.read_parquet("out/rows.parquet")["text"]) == ["d"]


@pytest.mark.parametrize(("table", "texts"), [("first", ["a"]), ("second", ["b", "c"])])
def test_one_table_of_a_server_is_exported(folder, capsys, table, texts):
    assert dispatch(["export", "server.snapshot", "out.parquet", "--table", table]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["rows"] == len(texts)
    assert list(pd.read_parquet("out.parquet")["text"]) == texts


async def test_rows_that_are_only_in_a_journal_are_said_to_be_left_out(tmp_path, capsys):
    table = Table(holding("a"))
    command = ["export", f"{tmp_path}/server.snapshot", f"{tmp_path}/out.parquet", "--table", "t"]
    async with ReplayServer("tcp://127.0.0.1:0", {"t": table}, snapshot_dir=tmp_path, journal=True):
        await table.add({"text": "b"})
        await table.flush()
        assert dispatch(command) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["rows"] == 1
    assert "journal, and are left out" in printed.err
    assert dispatch(command) == 0
    printed = capsys.readouterr()
    assert (json.loads(printed.out)["rows"], printed.err) == (2, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("server.snapshot out.parquet", "Name one of ['first', 'second'] with --table."),
        ("server.snapshot out.parquet --table third", "has no table 'third'"),
        ("buffer.snapshot out.parquet --table first", "is not a server's snapshot"),
        ("cut.snapshot out.parquet --table second", "cut short"),
        ("buffer.snapshot ./buffer.snapshot", "is the snapshot itself"),
        ("nothing out.parquet", "'nothing' is not a file"),
    ],
)
def test_wrong_input_is_one_line_and_changes_no_file(folder, capsys, arguments, message):
    def contents():
        return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    before = contents()
    assert dispatch(["export", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents() == before
