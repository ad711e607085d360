"""Arrow tables, DataFrames and TensorDicts in, and tensors and Arrow tables out."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

import rbcore
from tests.rbcore.any_rows import SCHEMA, columns, filled, held, plain


def test_to_torch_gives_tensors_that_share_the_batchs_memory():
    batch = filled(5).get(range(5))
    tensors = batch.to_torch()
    assert tensors["bfloat16"].dtype == torch.bfloat16
    assert tensors["bfloat16"].tolist() == batch["bfloat16"].astype(float).tolist()
    assert tensors["nested"]["deep"]["x"].tolist() == batch["nested"]["deep"]["x"].tolist()
    assert tensors["image"].data_ptr() == batch["image"].ctypes.data
    assert tensors["tokens"].offsets.dtype == torch.int64
    assert tensors["tokens"].padded(-1).tolist() == batch["tokens"].padded(-1).tolist()
    assert tensors["text"] == batch["text"]
    assert tensors.ids is batch.ids
    assert torch.equal(tensors.weights, torch.ones(5))
    assert tensors.to_arrow().equals(batch.to_arrow())
    moved = tensors.to_torch("meta")
    assert moved["image"].is_meta
    assert moved["tokens"].values.is_meta
    assert moved.weights.is_meta


def test_windows_keep_their_mask_as_tensors_and_lie_flat_in_arrow():
    buffer = rbcore.ReplayBuffer(9, sampler=rbcore.Fifo())
    tokens = rbcore.Ragged([7, 8, 9], [0, 1, 3])
    buffer.extend({"episode": [1, 1], "x": [[1, 2], [3, 4]], "tokens": tokens})
    batch = buffer.sample_windows(2, length=2, by="episode", pad=True)
    assert batch.to_torch().mask.tolist() == [[True, True], [True, False]]
    assert batch.to_arrow().to_pydict() == {
        "episode": [1, 1, 1, 0],
        "x": [[1, 2], [3, 4], [3, 4], [0, 0]],
        "tokens": [[7], [8, 9], [8, 9], []],
    }


@pytest.mark.parametrize("schema", [SCHEMA, None], ids=["declared", "inferred"])
def test_every_kind_of_field_comes_back_from_a_sliced_and_chunked_table(schema):
    table = filled(9).get(range(9)).to_arrow()
    buffer = rbcore.ReplayBuffer(9, schema=schema)
    buffer.extend(table.slice(0, 2).to_batches()[0])
    buffer.extend(table.slice(2, 0))
    buffer.extend(pa.concat_tables([table.slice(2, 3), table.slice(5)]))
    assert held(buffer) == plain(columns(9))


def test_a_data_frame_keeps_nan_and_takes_cells_of_any_shape():
    frame = pd.DataFrame(
        {
            "x": [np.nan, 1.5],
            "z": [1j, 2],
            "count": pd.array([1, 2], "Int16"),
            "flag": pd.array([True, False], "boolean"),
            "kind": pd.Categorical(["b", "a"]),
            "text": ["é", ""],
            "png": [b"\0", b"\xff"],
            "image": [np.ones((2, 2), np.uint8), np.zeros((1, 2), np.uint8)],
            "list": [[1.0, np.nan], []],
            "info": [{"a": 1, "b": np.ones((1, 1))}, {"a": 2, "b": np.ones((1, 1))}],
        },
        index=pd.Index([10, 20], name="step"),
    )
    buffer = rbcore.ReplayBuffer(4)
    buffer.extend(frame)
    np.testing.assert_equal(
        held(buffer),
        {
            "x": ("float64", [np.nan, 1.5]),
            "z": ("complex128", [1j, 2]),
            "count": ("int16", [1, 2]),
            "flag": ("bool", [True, False]),
            "kind": ["b", "a"],
            "text": ["é", ""],
            "png": [b"\0", b"\xff"],
            "image": ("uint8", [[[1, 1], [1, 1]], [[0, 0]]]),
            "list": ("float64", [[1.0, np.nan], []]),
            "info": {"a": ("int64", [1, 2]), "b": ("float64", [[[1.0]], [[1.0]]])},
        },
    )
    indexed = rbcore.ReplayBuffer(4, schema={"step": "int8", "text": str})
    indexed.extend(frame[["text"]])
    assert held(indexed) == {"step": ("int8", [10, 20]), "text": ["é", ""]}


def test_polars_frames_and_arrows_rarer_types_are_taken():
    buffer = rbcore.ReplayBuffer(2)
    buffer.extend(pl.DataFrame({"a": ["x", "y"], "b": pl.Series(["u", "v"], dtype=pl.Categorical)}))
    assert held(buffer) == {"a": ["x", "y"], "b": ["u", "v"]}
    turned = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    table = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(turned),
        "view": pa.array([[1], [2, 3]], pa.list_view(pa.int8())),
        "turns": [[{"a": 1}], [{"a": 2}, {"a": 3}]],
        "hash": pa.array([b"ab", b"cd"], pa.binary(2)),
    }
    buffer = rbcore.ReplayBuffer(2)
    buffer.extend(pa.table(table))
    assert held(buffer) == {
        "tensor": ("int64", turned.tolist()),
        "view": ("int8", [[1], [2, 3]]),
        "turns": {"a": ("int64", [[1], [2, 3]])},
        "hash": [b"ab", b"cd"],
    }


def test_lists_that_are_all_empty_take_the_fields_form():
    buffer = rbcore.ReplayBuffer(2, schema={"nodes": ("float32", (None, 3))})
    buffer.extend(pa.table({"nodes": [[], []]}))
    assert buffer.get([0, 1])["nodes"].values.shape == (0, 3)


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a", None], "field 'x' has a null in row 1"),
        ([[1], None], "field 'x' has a null in row 1"),
        ([[1, 2], [None]], "field 'x' has a null in row 1"),
        ([{"y": 1}, {"y": None}], "field 'x.y' has a null in row 1"),
        ([{"y": 1}, None], "field 'x' has a null in row 1"),
        (pd.array([1, None], "Int64"), "field 'x' has a null in row 1"),
        (pd.Categorical(["a", None]), "field 'x' has a null in row 1"),
        ([[[1]], [[1, 2]]], "field 'x' has inner lists of 1 to 2"),
        ([["a"], ["b"]], "field 'x' holds lists of Arrow's string"),
        (np.array([1, 2], "datetime64[s]"), "field 'x' holds Arrow's timestamp"),
    ],
)
def test_a_column_that_cannot_be_held_is_named(make, column, message):
    buffer = rbcore.ReplayBuffer(4)
    with pytest.raises(rbcore.SchemaError, match=message):
        buffer.extend(make({"fine": [1, 2], "x": column}))
    assert (len(buffer), buffer.schema) == (0, None)


def test_columns_with_one_name_or_of_the_wrong_length_are_refused():
    buffer = rbcore.ReplayBuffer(4, schema={"x": ("int8", (2,))})
    for twice in pa.table([[1], [2]], names=["x", "x"]), pd.DataFrame([[1, 2]], columns=["x", "x"]):
        with pytest.raises(rbcore.SchemaError, match=r"field 'x' has \w+ columns"):
            buffer.extend(twice)
    with pytest.raises(rbcore.SchemaError, match=r"length of 1 in row 1.*\('int8', \(None,\)\)"):
        buffer.extend(pa.table({"x": [[1, 2], [3], [4, 5, 6]]}))
    assert len(buffer) == 0


def test_a_tensordict_is_taken_by_add_and_extend():
    data = TensorDict(
        {
            "obs": {"x": torch.ones(2, 3, requires_grad=True)},
            "state": torch.tensor([1.5, -2], dtype=torch.bfloat16),
            "text": NonTensorStack("a", "b"),
            "task": "same",
        },
        [2],
    )
    buffer = rbcore.ReplayBuffer(4)
    buffer.extend(data)
    buffer.add(data[1])
    assert held(buffer) == {
        "obs": {"x": ("float32", [[1, 1, 1]] * 3)},
        "state": ("bfloat16", [1.5, -2, -2]),
        "text": ["a", "b", "b"],
        "task": ["same"] * 3,
    }


def test_a_tensordicts_rows_may_differ_in_length():
    rows = [torch.arange(2), torch.arange(3)]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    buffer = rbcore.ReplayBuffer(4)
    buffer.extend(lazy_stack([TensorDict({"tokens": row}) for row in rows]))
    buffer.extend(TensorDict({"tokens": jagged}, [2]))
    assert held(buffer) == {"tokens": ("int64", [[0, 1], [0, 1, 2]] * 2)}
    uneven = [TensorDict({"tokens": rows[0]}), TensorDict({"tokens": rows[0], "more": rows[1]})]
    with pytest.raises(rbcore.SchemaError, match="only some rows have field 'more'"):
        buffer.extend(lazy_stack(uneven))


def test_a_tensorclass_is_taken_as_its_tensordict():
    @tensorclass
    class Rows:
        x: torch.Tensor
        task: str

    buffer = rbcore.ReplayBuffer(4)
    buffer.extend(Rows(torch.arange(2), "a", batch_size=[2]))
    assert held(buffer) == {"x": ("int64", [0, 1]), "task": ["a", "a"]}


def test_rbcore_loads_no_heavy_library_and_names_the_extra_that_it_lacks(tmp_path):
    program = """
import sys, rbcore
buffer = rbcore.ReplayBuffer(4)
buffer.add({"x": 1, "text": "a"})
buffer.extend(buffer.sample(2))
assert not {"torch", "pyarrow", "pandas", "gymnasium"} & set(sys.modules)
sys.modules["pyarrow"] = None
for call in (
    buffer.sample(1).to_arrow,
    lambda: rbcore.to_parquet(buffer, sys.argv[1]),
    lambda: rbcore.from_parquet(sys.argv[1], into=buffer),
):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "x"], text=True)
    assert printed.count("need the 'arrow' extra") == 3
    assert not list(tmp_path.iterdir())
