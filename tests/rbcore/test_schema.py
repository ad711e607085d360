import ast
import itertools

import numpy as np
import pytest

from rbcore import ReplayBuffer, SchemaError, TransitionBuffer

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]
VALUES = [0, 1, -1, 2, 128, 300, 1.5, 0.1, 70000, 2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1, 2**63]
VALUES += [-(2**63), 2**64 - 1, 2.0**63, 2.0**64, 1e300, float("inf"), -float("inf")]


def stored(value, dtype):
    """What a column holds for a Python number, or None if it must refuse it."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            result = float(dtype.type(value))
        rounded = isinstance(value, float) and np.isfinite(result)
        return result if rounded or result == value else None
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return value if low <= value <= high and value == int(value) else None


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_value_is_stored_exactly_or_refused_in_every_form(dtype):
    buffer = ReplayBuffer(2, schema={"x": dtype})
    typed = [
        np.dtype(source).type(value)
        for value, source in itertools.product(VALUES, DTYPES)
        if stored(value, source) is not None
    ]
    for value in [*VALUES, *typed]:
        expected = stored(value.item() if isinstance(value, np.generic) else value, dtype)
        for call, form in [
            (buffer.add, value),
            (buffer.add, np.array(value)),
            (buffer.extend, np.array([value])),
            (buffer.extend, [value]),
        ]:
            if expected is None:
                with pytest.raises(SchemaError, match="'x'"):
                    call({"x": form})
            else:
                assert buffer.get(call({"x": form}))["x"].item() == expected, (value, form)


def test_dtypes_and_bits_come_back():
    buffer = ReplayBuffer(2)
    row = {"f": np.float32("nan"), "u": np.uint8(255), "i": 2**53 + 1, "d": np.float64(0.1)}
    batch = buffer.get(buffer.add(row))
    assert {k: v.tobytes() for k, v in batch.items()} == {
        k: np.array(v).tobytes() for k, v in row.items()
    }


def test_python_values_infer_bool_int64_and_float32():
    buffer = ReplayBuffer(2)
    buffer.add({"b": True, "i": 1, "inner": {"f": [1, 2.5]}})
    assert buffer.schema == {
        "b": ("bool", ()),
        "i": ("int64", ()),
        "inner": {"f": ("float32", (2,))},
    }


def test_a_large_integer_among_floats_is_not_rounded():
    buffer = ReplayBuffer(2, schema={"x": ("int64", 2)})
    assert buffer.get(buffer.add({"x": [2**53 + 1, 1.0]}))["x"].tolist() == [[2**53 + 1, 1]]


@pytest.mark.parametrize("size", [*range(35), 255, 256, 257, 600])
def test_fields_of_any_size_do_not_touch_their_neighbours(size):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(0, 256, (600, size), np.uint8) for name in "abc"}
    buffer = ReplayBuffer(600)
    np.testing.assert_equal(dict(buffer.get(buffer.extend(columns))), columns)


def test_strided_and_big_endian_arrays_keep_their_values():
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    buffer = ReplayBuffer(4)
    ids = [buffer.add({"x": x}) for x in (values.astype(">i4"), np.asfortranarray(values))]
    assert buffer.get(ids)["x"].tolist() == [values.tolist()] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"x": np.zeros((3, 2), np.uint8), "y": 1}, r"'x' has shape \(3, 2\)"),
        ({"x": np.full((2, 3), 300.0), "y": 1}, "300.0"),
        ({"x": np.ones((2, 3))}, "'y' is missing"),
        ({"x": np.ones((2, 3)), "y": 1, "z": 1}, "'z' is unknown"),
        ({"x": np.ones((2, 3)), "y": "1"}, "not numbers"),
        ({"x": np.ones((2, 3)), "y": None}, "None"),
        ({"x": np.ones((2, 3)), "y": 1j}, "cannot hold"),
        ({"x": np.ones((2, 3)), "y": {"z": 1}}, "'y'"),
        ({"x": [[1], [1, 2]], "y": 1}, "'x' is not an array"),
        ([1, 2], "must be a dict"),
    ],
)
def test_a_bad_row_is_named_and_overwrites_nothing(row, cause):
    buffer = ReplayBuffer(1)
    buffer.add({"x": np.full((2, 3), 7, np.uint8), "y": 5})
    with pytest.raises(SchemaError, match=cause):
        buffer.add(row)
    np.testing.assert_equal(dict(buffer.get([0])), {"x": np.full((1, 2, 3), 7), "y": [5]})


@pytest.mark.parametrize("y", [[1, 2.5], np.arange(3), 1])
def test_a_batch_goes_in_whole_or_not_at_all(y):
    buffer = ReplayBuffer(4, schema={"x": "int64", "y": "int64"})
    with pytest.raises(SchemaError, match="'y'"):
        buffer.extend({"x": [1, 2], "y": y})
    assert len(buffer) == 0


def test_a_refused_or_empty_first_call_sets_no_schema():
    buffer = ReplayBuffer(4)
    with pytest.raises(ValueError, match="priority"):
        buffer.add({"x": 1}, priority=-1)
    assert len(buffer.extend({"x": []})) == 0
    assert buffer.schema is None


@pytest.mark.parametrize("kind", [ReplayBuffer, TransitionBuffer])
@pytest.mark.parametrize(
    ("first", "later"), [(0, 0.5), (True, 2), (0.5, 1e300), (np.uint8(1), 300)]
)
def test_the_error_on_an_inferred_column_shows_a_schema_that_works(kind, first, later):
    row = {"obs": later, "next_obs": later, "reward": 0, "terminated": 0, "truncated": 0}
    buffer = kind(4)
    buffer.add({**row, "obs": first, "next_obs": first})
    row["obs"] = later if kind is TransitionBuffer else first
    with pytest.raises(SchemaError, match="schema=") as caught:
        buffer.add(row)
    fixed = kind(4, schema=ast.literal_eval(str(caught.value).partition("schema=")[2]))
    assert fixed.get(fixed.add(row))["next_obs"][0] == later


@pytest.mark.parametrize(
    "schema", [{}, {"x": "text"}, {"x": object}, {"x": (4,)}, {"x": ("int8", (-1,))}, {1: "int8"}]
)
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(SchemaError):
        ReplayBuffer(4, schema=schema)


def test_a_capacity_that_cannot_be_allocated_is_refused_with_its_size():
    with pytest.raises(MemoryError, match="1,000,000,000,000,000 bytes"):
        ReplayBuffer(10**6, schema={"x": ("uint8", 10**9)})


@pytest.mark.parametrize("schema", [None, {"x": "int64"}])
def test_a_list_of_rows_is_refused_with_the_form_that_extend_takes(schema):
    buffer = ReplayBuffer(4, schema=schema)
    with pytest.raises(SchemaError, match=r"dict of columns.*not list.*add\(\) each row"):
        buffer.extend([{"x": 1}, {"x": 2}])
    assert len(buffer) == 0


MANY = {f"field{number}": 0 for number in range(100_000)}
SOME = dict(itertools.islice(MANY.items(), 2000))
LONG = "long" * 100_000


@pytest.mark.parametrize(
    ("first", "row", "words"),
    [
        ({"x": 0}, {"x": 0, **MANY}, "'field0' is unknown.*99,992 more are unknown"),
        (SOME, {"field0": 0}, "1,991 more are missing.*1,980 more"),
        ({"x": SOME}, {"x": 0}, "must be a dict"),
        (SOME, {**SOME, "field7": 0.5}, "gives field 'field7' the dtype float32"),
        ({"x": 0}, {"x": 0, LONG: 0}, "is unknown"),
        ({LONG: 0}, {"x": 0}, "is missing"),
        ({"x": 0}, {"x": np.array(LONG, object)}, "cannot hold"),
        ({"x": 0}, {"x": np.zeros((), [(name, "i1") for name in SOME])}, "not numbers"),
        (None, {(LONG,): 0}, "must be strings"),
        (None, {"x": np.zeros((), [(name, "i1") for name in SOME])}, "only bools, numbers"),
    ],
    ids=range(10),
)
def test_a_huge_bad_row_gives_a_short_message(first, row, words):
    buffer = ReplayBuffer(2)
    if first is not None:
        buffer.add(first)
    with pytest.raises(SchemaError, match=words) as caught:
        buffer.add(row)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    "entry", [LONG, ("int8", [1] * 100_000), ("int8", [10**2000])], ids=range(3)
)
def test_a_huge_bad_schema_gives_a_short_message(entry):
    with pytest.raises(SchemaError) as caught:
        ReplayBuffer(2, schema={"x": entry})
    assert len(str(caught.value)) < 1000
