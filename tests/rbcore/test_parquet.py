import resource
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rbcore
from rbcore._arrow import files
from tests.rbcore.any_rows import SCHEMA, columns, filled, held, plain

FIXTURE = Path(__file__).parents[1] / "fixtures" / "steps-v1.parquet"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.parquet"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(files, "_PART_BYTES", 4000)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("schema", [SCHEMA, None], ids=["declared", "inferred"])
def test_every_kind_of_field_survives_a_trip(path, schema):
    source, buffer = filled(100), rbcore.ReplayBuffer(100, schema=schema)
    assert rbcore.to_parquet(source, path) == 100
    assert pq.ParquetFile(path).num_row_groups > 2
    assert rbcore.from_parquet(path, into=buffer) == 100
    assert held(buffer) == plain(columns(100))
    assert buffer.schema == source.schema


@pytest.mark.parametrize("read", [pd.read_parquet, pl.read_parquet])
def test_pandas_and_polars_read_the_file_and_their_frames_go_back(path, read):
    rbcore.to_parquet(filled(6), path)
    frame, expected = read(path), columns(6)
    assert list(frame["text"]) == expected["text"]
    assert list(frame["bfloat16"]) == expected["bfloat16"].tolist()
    assert list(frame["tokens"][3]) == expected["tokens"][3].tolist()
    buffer = rbcore.ReplayBuffer(6, schema=SCHEMA)
    buffer.extend(frame)
    assert held(buffer) == plain(expected)


def test_nan_is_no_null_and_only_held_rows_are_written(path):
    source, buffer = rbcore.ReplayBuffer(3, max_uses=1), rbcore.ReplayBuffer(3)
    source.extend({"x": [0.0, 1, 2, np.nan]})
    source.delete([2])
    assert rbcore.to_parquet(source, path) == len(source) == 2
    rbcore.from_parquet(path, into=buffer)
    np.testing.assert_equal(held(buffer), {"x": ("float32", [1, np.nan])})


@pytest.mark.parametrize("schema", [SCHEMA, None], ids=["declared", "unknown"])
def test_an_empty_buffer_gives_a_file_without_rows(path, schema):
    assert rbcore.to_parquet(rbcore.ReplayBuffer(1, schema=schema), path) == 0
    assert list(pd.read_parquet(path)) == list(schema or ())
    assert rbcore.from_parquet(path, into=rbcore.ReplayBuffer(1)) == 0


def steps(**extras):
    """Three streams take turns, and their episodes end in both ways."""
    buffer = new_steps()
    for tick in range(90):
        stream, now = tick % 3, tick // 3
        ends = now % (4 + stream) == 3
        frame = np.full(2, 1000 * stream + now, np.int16)
        row = {"obs": frame, "action": tick, "reward": float(tick), "next_obs": frame + 1}
        row |= {"terminated": ends and now % 2 == 1, "truncated": ends and now % 2 == 0}
        buffer.add(row | {"note": str(tick), **extras}, stream=stream - 2**40)
    return buffer


def new_steps():
    return rbcore.TransitionBuffer(100, n_step=3, gamma=0.5, frame_stack=2)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("extras", [{}, {"stream": 1.5}], ids=str)
def test_a_transition_buffer_keeps_its_episodes(path, extras):
    source, buffer = steps(**extras), new_steps()
    rbcore.to_parquet(source, path)
    assert rbcore.from_parquet(path, into=buffer) == 90
    assert held(buffer) == held(source)
    assert held(buffer)["reward"][1][0] == 0 + 3 / 2 + 6 / 4


def test_steps_keep_their_episodes_through_pandas(path):
    rbcore.to_parquet(steps(), path)
    pd.read_parquet(path).to_parquet(path)
    rbcore.from_parquet(path, into=(buffer := new_steps()))
    assert held(buffer) == held(steps())
    rbcore.from_parquet(path, into=(rows := rbcore.ReplayBuffer(100)))
    assert len(set(held(rows)["stream"][1])) == 3


def test_a_stored_file_reads_as_it_was_written():
    rbcore.from_parquet(FIXTURE, into=(buffer := rbcore.TransitionBuffer(4, n_step=2, gamma=1)))
    assert held(buffer) == {
        "obs": ("bfloat16", [[0], [10], [1]]),
        "action": ("complex64", [1j, 2, 3]),
        "reward": ("float32", [5, 2, 4]),
        "next_obs": ("bfloat16", [[2], [11], [2]]),
        "discount": ("float32", [0, 1, 0]),
        "tokens": ("int8", [[1], [], [2, 3]]),
        "text": ["a", "é", ""],
    }


ROWS = {
    "text": ["a", "é", "a"],
    "kind": ["x", "y", "x"],
    "png": [b"\xff", b"", b"\0"],
    "obs": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
    "tokens": [[1], [], [2, 3]],
    "info": [{"lives": 3}, {"lives": 2}, {"lives": 1}],
}


def by_pandas(path):
    pd.DataFrame(ROWS, index=[7, 3, 9]).astype({"kind": "category"}).to_parquet(path)


def by_pandas_with_a_named_index(path):
    pd.DataFrame(ROWS, index=pd.date_range("2026", periods=3, name="day")).to_parquet(path)


def by_polars(path):
    kinds = {"kind": pl.Categorical, "obs": pl.Array(pl.Float32, 2)}
    pl.DataFrame(ROWS, schema_overrides=kinds).write_parquet(path)


def as_datasets_does(path):
    """It keeps pandas's index as a column, and has extension types that only it knows."""
    table = pa.table(ROWS | {"__index_level_0__": [7, 3, 9]})
    unknown = {"ARROW:extension:name": "datasets.features.features.Array2DExtensionType"}
    schema = table.schema.set(3, table.schema.field(3).with_metadata(unknown))
    pq.write_table(table.cast(schema.with_metadata({"huggingface": "{}"})), path, row_group_size=2)


def with_views(path):
    text = pa.array(ROWS["text"], pa.string_view())
    png = pa.array(ROWS["png"], pa.binary_view())
    pq.write_table(pa.table(ROWS | {"text": text, "png": png}), path)


@pytest.mark.parametrize(
    "write", [by_pandas, by_pandas_with_a_named_index, by_polars, as_datasets_does, with_views]
)
def test_other_libraries_files_open_alike(path, write):
    write(path)
    schema = {"text": str, "kind": str, "png": bytes, "info": {"lives": "int64"}}
    schema |= {"obs": ("float32", (2,)), "tokens": ("int64", (None,))}
    expected = ROWS | {"tokens": ("int64", ROWS["tokens"]), "info": {"lives": ("int64", [3, 2, 1])}}
    for buffer in rbcore.ReplayBuffer(3, schema=schema), rbcore.ReplayBuffer(3):
        rbcore.from_parquet(path, into=buffer)
        found = held(buffer)
        assert found | {"obs": found["obs"][1]} == expected


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"x": None}, "field 'x' has a null in row 50"),
        ({"x": 300}, "from its row 50, field 'x' has the value 300"),
        ({"pair": [1]}, "field 'pair' has a length of 1 in row 50"),
        ({"text": "a" * 5000}, "field 'text'.*capacity_bytes"),
    ],
)
def test_a_fault_in_the_last_row_adds_nothing(path, last, message):
    row = {"x": 1, "pair": [1, 2], "text": "a"}
    pq.write_table(pa.Table.from_pylist([row] * 50 + [row | last]), path, row_group_size=10)
    schema = {"x": "int8", "pair": ("int8", (2,)), "text": str}
    buffer = rbcore.ReplayBuffer(99, schema=schema, capacity_bytes=4096)
    with pytest.raises(rbcore.SchemaError, match=rf"rows\.parquet.*{message}"):
        rbcore.from_parquet(path, into=buffer)
    assert len(buffer) == 0


def test_a_late_fault_leaves_a_buffer_without_a_schema(path):
    pq.write_table(pa.table({"x": [[[1]], [[1, 2]]]}), path, row_group_size=1)
    with pytest.raises(rbcore.SchemaError, match="field 'x'"):
        rbcore.from_parquet(path, into=(buffer := rbcore.ReplayBuffer(2)))
    assert (len(buffer), buffer.schema) == (0, None)


@pytest.mark.usefixtures("small_parts")
def test_a_damaged_file_adds_nothing(path):
    source, buffer = rbcore.ReplayBuffer(2000), rbcore.ReplayBuffer(2000)
    source.extend({"x": np.random.default_rng(0).random(2000)})
    rbcore.to_parquet(source, path)
    data = path.read_bytes()
    at = pq.ParquetFile(path).metadata.row_group(3).column(0).dictionary_page_offset + 500
    flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    for damaged in b"", b"x,y\n1,2\n", data[:-9], flipped:
        path.write_bytes(damaged)
        with pytest.raises(rbcore.SnapshotError, match=r"rows\.parquet.*not Parquet, or is damag"):
            rbcore.from_parquet(path, into=buffer)
    assert (len(buffer), buffer.schema) == (0, None)


def test_a_failed_write_leaves_the_earlier_file(path):
    path.write_bytes(b"earlier")
    buffer, limits = filled(500), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            rbcore.to_parquet(buffer, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"earlier")]


def test_what_is_no_buffer_is_refused(path):
    with pytest.raises(TypeError, match="buffer must be a ReplayBuffer"):
        rbcore.to_parquet(rbcore.DequeBuffer(1), path)
    with pytest.raises(TypeError, match="into must be a ReplayBuffer"):
        rbcore.from_parquet(path, into=None)
