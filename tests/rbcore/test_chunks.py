import json

import numpy as np
import pytest

from rbcore import ReplayBuffer, SchemaError, TransitionBuffer
from rbcore._rows.chunks import ChunkBuilder


def steps(count):
    flags = np.zeros(count, bool)
    obs = np.arange(count)
    return {"obs": obs, "next_obs": obs + 1, "reward": obs, "terminated": flags, "truncated": flags}


@pytest.fixture
def buffer():
    buffer = TransitionBuffer(100)
    buffer._core.set_schema(buffer._core.checker.infer(steps(1), None, None, False))
    return buffer


@pytest.fixture
def chunk(buffer):
    builder = ChunkBuilder(json.loads(json.dumps(buffer._core.description())))
    builder.extend(builder.prepare(steps(10)), 2, 7)
    return builder.take()


def test_a_repeated_observation_is_packed_once(buffer, chunk):
    assert len(chunk[4]) == 6
    buffer._core.insert(buffer._core.checker.chunk(chunk), 1, 0, 5)
    assert buffer.get(range(5))["next_obs"].tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("index", range(5))
@pytest.mark.parametrize("damage", [lambda a: a[:-1], lambda a: a.astype("f4"), np.ndarray.tolist])
def test_a_malformed_chunk_is_refused(buffer, chunk, index, damage):
    chunk[index] = damage(chunk[index])
    with pytest.raises(ValueError, match="malformed"):
        buffer._core.checker.chunk(chunk)


@pytest.mark.parametrize("bad", [np.nan, -1, np.inf])
def test_a_bad_priority_in_a_chunk_is_refused(buffer, chunk, bad):
    chunk[1][3] = bad
    with pytest.raises(ValueError, match="row 3"):
        buffer._core.checker.chunk(chunk)


def test_a_chunk_for_another_schema_of_the_same_size_is_refused(chunk):
    with pytest.raises(SchemaError, match="another schema"):
        TransitionBuffer(100, schema={"obs": "float64"})._core.checker.chunk(chunk)


def test_a_range_outside_the_chunk_is_refused(buffer, chunk):
    with pytest.raises(ValueError, match="not among"):
        buffer._core.insert(buffer._core.checker.chunk(chunk), 1, 0, 6)


def test_skipping_ids_makes_earlier_ones_stale():
    buffer = ReplayBuffer(4)
    ids = buffer.extend({"x": [1, 2]})
    buffer._core.skip_ids(1 << 40)
    buffer.delete(ids)
    assert (len(buffer), buffer.stale_updates) == (2, 2)
    assert buffer.add({"x": 3}) == (1 << 40) + 2
