"""Files in each format version, which every later release must read. Never write them again."""

from pathlib import Path

import numpy as np
import pytest

import rbcore
from rbcore import _snapshot
from tests.rbcore.test_snapshots import dump, example_rows, example_steps, seal, split, step

DTYPES = ["bool", "int8", "uint16", "uint64", "float16", "float64", "complex64"]


def fixture(name, version=1):
    return Path(__file__).parents[1] / "fixtures" / f"snapshot-v{version}-{name}.rb"


def without_origins(data):
    """The header has gained this entry, which earlier releases pass over."""
    header, sections = split(data)
    header.pop("origins", None)
    return seal(header, sections, version=data[8])


def add_for(owner, buffer, columns, priorities=None):
    buffer._core.set_schema(buffer._core.checker.infer(columns, priorities, None, False))
    rows = buffer._core.checker.rows(columns, priorities)
    return buffer._core.insert(rows, owner, 0, len(rows))


def grouped_rows(episodes, times):
    return {"episode": episodes, "t": times, "odd": dict.fromkeys(DTYPES, np.array(times) % 2)}


def example_groups():
    """Two episodes interleave and lose their starts, one has a gap, and a writer has a third."""
    schema = {"episode": "int16", "t": "uint8", "odd": {name: name for name in DTYPES}}
    buffer = rbcore.ReplayBuffer(8, schema=schema, seed=2)
    for t in range(4):
        buffer.extend(grouped_rows([1, 2], [t, t]))
    add_for(3, buffer, grouped_rows([1, 1], [0, 1]))
    buffer.delete([5])
    return buffer


def nested_step(n, truncated=False):
    obs, next_obs = ({"at": np.int16([[m, -m]]), "fuel": [m / 4]} for m in (n, n + 1))
    flags = {"terminated": [False], "truncated": [truncated]}
    return {"obs": obs, "action": [n], "tag": [n > 9], "reward": [n], "next_obs": next_obs, **flags}


def example_episodes():
    """The buffer's own stream 0 has a deleted step. Writer 2's is truncated and begins again."""
    sampler = rbcore.Prioritized(alpha=0.5)
    buffer = rbcore.TransitionBuffer(9, n_step=2, gamma=0.5, sampler=sampler, max_uses=2, seed=3)
    for n, priority in (0, 1), (10, 4), (1, 9), (11, 16), (2, 25), (20, 0):
        add_for(2 * (n > 9), buffer, nested_step(n, truncated=n == 11), [priority])
    buffer.delete([2])
    buffer.sample(2, replace=False)
    return buffer


def example_queue():
    buffer = rbcore.ReplayBuffer(4, sampler=rbcore.Fifo(), max_uses=1, seed=4)
    buffer.extend({"n": 10 * np.arange(6)})
    buffer.sample(1)
    return buffer


def example_empty():
    return rbcore.TransitionBuffer(5, sampler=rbcore.Lifo(), seed=5)


def example_heap():
    """The ring has wrapped, rows 3, 5 and 6 tie across its end, and row 4 has been drawn once."""
    buffer = rbcore.ReplayBuffer(5, sampler=rbcore.MaxHeap(), max_uses=2, seed=6)
    buffer.extend({"n": np.arange(8)}, priorities=[1, 1, 1, 2, 1e300, 2, 2, 0])
    buffer.sample(1)
    return buffer


EXAMPLES = {
    "rows": example_rows,
    "steps": example_steps,
    "groups": example_groups,
    "episodes": example_episodes,
    "queue": example_queue,
    "empty": example_empty,
    "heap": example_heap,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_same_buffer_is_still_written_as_the_same_bytes(name):
    metadata = _snapshot.restore(fixture(name)).metadata
    assert without_origins(dump(EXAMPLES[name](), metadata=metadata)) == fixture(name).read_bytes()


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("rows", [7, 8, 6, 8, 7, 6, 4, 4]),
        ("steps", [4, 4, 2, 2, 7, 4, 6, 5]),
        ("groups", [4, 4, 6, 9, 9, 3, 2, 9]),
        ("episodes", [3, 4, 1, 1, 0, 0]),
        ("queue", [3, 4, 5]),
        ("heap", [4, 3, 5, 6, 7, 3, 5]),
    ],
)
def test_the_next_batch_is_the_one_that_the_saved_buffer_would_have_drawn(name, ids):
    assert rbcore.load(fixture(name)).sample(len(ids)).ids.tolist() == ids


def test_rows_keep_their_values_priorities_and_uses():
    buffer, metadata = _snapshot.restore(fixture("rows"))
    assert metadata == {"epoch": 3}
    assert repr(buffer) == "<ReplayBuffer: 4 of 6 rows, Prioritized(alpha=1.0)>"
    assert (buffer.stale_updates, buffer.max_uses) == (1, 3)
    assert buffer.schema == {"x": ("int64", ()), "inner": {"y": ("float32", (2,))}}
    batch = buffer.get([4, 6, 7, 8])
    assert batch["x"].tolist() == [2**53 + n for n in (4, 6, 7, 8)]
    assert batch["inner"]["y"].tolist() == [[n, 0.5] for n in (4, 6, 7, 8)]
    assert dump(buffer, metadata=metadata) == fixture("rows").read_bytes()  # its writers too
    batch = buffer.sample(8, beta=1)  # every use that is left
    weights = dict(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True))
    assert weights == pytest.approx({4: 1, 6: 4 / 6, 7: 4 / 7, 8: 4 / 7})
    assert len(buffer) == 0


def test_steps_keep_their_stacks_returns_and_open_episodes():
    buffer = rbcore.load(fixture("steps"))
    assert repr(buffer) == "<TransitionBuffer: 6 of 6 rows, Uniform()>"
    batch = buffer.get([2, 4, 5, 6, 7])
    assert batch["obs"][..., 0].tolist() == [[10, 10], [10, 11], [1, 2], [11, 12], [20, 20]]
    assert batch["next_obs"][:, 1, 0].tolist() == [12, 13, 3, 13, 21]
    assert batch["action"].tolist() == [1, 2, 2, 0, 2]
    assert batch["reward"].tolist() == [15.5, 17, 2, 12, 20]
    assert batch["discount"].tolist() == [0.25, 0, 0.5, 0, 0.5]
    with pytest.raises(KeyError, match="overwritten"):
        buffer.get([3])
    assert buffer.get(buffer.add(step(3, 4)))["obs"][0, :, 0].tolist() == [2, 3]
    with pytest.raises(KeyError, match="overwritten"):
        buffer.get(buffer.add(step(91, 92), stream=9))


def test_groups_keep_their_gaps_and_their_writers():
    buffer = rbcore.load(fixture("groups"))
    assert repr(buffer) == "<ReplayBuffer: 7 of 8 rows, Uniform()>"
    batch = buffer.get([2, 3, 4, 6, 7, 8, 9])
    assert batch["episode"].tolist() == [1, 2, 1, 1, 2, 1, 1]
    assert batch["t"].tolist() == [1, 1, 2, 3, 3, 0, 1]
    odd = {name: (column.dtype.name, column.tolist()) for name, column in batch["odd"].items()}
    assert odd == {name: (name, [1, 1, 0, 1, 1, 0, 1]) for name in DTYPES}
    groups = buffer.sample_groups(3, by="episode", replace=False)
    assert sorted(group.ids.tolist() for group in groups) == [[2, 4, 6], [3, 7], [8, 9]]
    windows = buffer.sample_windows(100, length=2, by="episode")
    assert np.unique(windows.ids, axis=0).tolist() == [[2, 4], [4, 6], [8, 9]]


def test_nested_steps_keep_their_values_and_each_writers_open_episode():
    buffer = rbcore.load(fixture("episodes"))
    assert repr(buffer) == "<TransitionBuffer: 5 of 9 rows, Prioritized(alpha=0.5)>"
    batch = buffer.get([0, 1, 3, 4, 5])
    for name, frames in ("obs", [0, 10, 11, 2, 20]), ("next_obs", [2, 12, 12, 3, 21]):
        assert batch[name]["at"].tolist() == [[n, -n] for n in frames]
        assert batch[name]["fuel"].tolist() == [n / 4 for n in frames]
    assert batch["action"].tolist() == [0, 10, 11, 2, 20]
    assert batch["tag"].tolist() == [False, True, True, False, True]
    assert batch["reward"].tolist() == [0.5, 15.5, 11, 2, 20]
    assert batch["discount"].tolist() == [0.25, 0.25, 0.5, 0.5, 0.5]
    assert [add_for(0, buffer, nested_step(3)), add_for(2, buffer, nested_step(21))] == [6, 7]
    assert buffer.get([4, 5])["reward"].tolist() == [3.5, 30.5]


def test_steps_keep_their_priorities_and_uses():
    buffer = rbcore.load(fixture("episodes"))
    add_for(0, buffer, nested_step(3))  # at the largest priority seen
    batch = buffer.sample(8, beta=1)  # every use that is left
    assert sorted(batch.ids.tolist()) == [0, 0, 1, 1, 3, 4, 6, 6]
    weights = dict(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True))
    assert weights == pytest.approx({0: 1, 1: 1 / 2, 3: 1 / 4, 4: 1 / 5, 6: 1 / 5})
    assert len(buffer) == 1  # the step whose priority is zero


def test_a_queue_goes_on_from_its_first_undrawn_row():
    buffer = rbcore.load(fixture("queue"))
    assert buffer.add({"n": 60}) == 6
    assert buffer.sample(4)["n"].tolist() == [30, 40, 50, 60]
    assert len(buffer) == 0


def test_an_empty_buffer_still_takes_its_schema_from_the_first_row():
    buffer = rbcore.load(fixture("empty"))
    assert (repr(buffer), buffer.schema) == ("<TransitionBuffer: 0 of 5 rows, Lifo()>", None)
    assert [buffer.add(step(n, n + 1)) for n in range(2)] == [0, 1]
    assert buffer.sample(2)["reward"].tolist() == [1, 0]


def example_closed_up():
    """Rows 1 and 4 were dropped from groups 7 and 8, row 2 is taken, and ids then jumped."""
    buffer = rbcore.ReplayBuffer(6, sampler=rbcore.Fifo(), max_uses=1, seed=7)
    buffer.extend({"g": [7, 7, 7, 8, 8, 7], "x": np.arange(6) / 2})
    buffer.delete([1, 4])
    buffer._core.take(np.array([2]))
    buffer._core.close_up(buffer._core.gap_end(2))
    buffer._core.jump_ids(10)
    buffer.add({"g": 8, "x": 8.0})
    return buffer


def test_a_queue_that_has_closed_up_keeps_its_ids_and_its_gaps():
    assert dump(example_closed_up()) == fixture("queue", 2).read_bytes()
    buffer = rbcore.load(fixture("queue", 2))
    assert buffer.get([0, 2, 3, 5, 16])["x"].tolist() == [0, 1, 1.5, 2.5, 8]
    assert buffer.sample_windows(1, length=2, by="g").ids.tolist() == [[2, 5]]
    with pytest.raises(rbcore.NotEnoughData):
        buffer.sample_windows(1, length=2, by="g")
    assert buffer.add({"g": 8, "x": 0}) == 17
    assert buffer.sample(4).ids.tolist() == [0, 3, 16, 17]


def example_aged():
    """Streams 0 to 4,095 have aged, 4,096 has only just been overwritten, and two have a step."""
    buffer = rbcore.TransitionBuffer(2, frame_stack=2, seed=8)
    for stream in range(4099):
        buffer.add(step(1, 2), stream=stream)
    return buffer


def test_idle_streams_keep_their_age():
    assert without_origins(dump(example_aged())) == fixture("aged", 2).read_bytes()
    buffer = rbcore.load(fixture("aged", 2))
    with pytest.raises(KeyError, match="overwritten"):
        buffer.get(buffer.add(step(2, 3), stream=0))
    for stream in range(5000, 9094):
        buffer.add(step(1, 2), stream=stream)
    assert buffer.get(buffer.add(step(2, 3), stream=1))["obs"][0, :, 0].tolist() == [2, 2]
    with pytest.raises(KeyError, match="overwritten"):
        buffer.get(buffer.add(step(2, 3), stream=4096))


def example_values():
    """Row 0 has given way to `capacity_bytes`, and row 2 is deleted."""
    schema = {"tokens": ("int16", (None,)), "text": str, "png": bytes, "half": "bfloat16"}
    buffer = rbcore.ReplayBuffer(8, schema=schema, capacity_bytes=40, compress=["text"], seed=9)
    for n in range(5):
        buffer.add({"tokens": [n] * (4 - n), "text": "é" * n, "png": bytes([n]), "half": n / 2})
    buffer.delete([2])
    return buffer


def example_vectors():
    schema = {"obs": ("uint8", (40,)), "action": "int8", "reward": ("float32", (2,)), "note": str}
    buffer = rbcore.TransitionBuffer(
        4, n_step=2, gamma=0.5, schema=schema, compress=["obs"], seed=9
    )
    for n in range(5):
        frames = {"obs": [n // 2] * 40, "next_obs": [n // 2 + 1] * 40, "action": n}
        flags = {"terminated": n == 3, "truncated": False}
        buffer.add(frames | flags | {"reward": [n, 1], "note": "x" * n}, stream=7 + n % 2)
    return buffer


def test_variable_fields_keep_their_values_and_their_limit():
    assert dump(example_values()) == fixture("values", 3).read_bytes()
    buffer = rbcore.load(fixture("values", 3))
    [batch] = buffer.scan()
    assert batch["tokens"].padded(-1).tolist() == [[1, 1, 1], [3, -1, -1], [-1, -1, -1]]
    assert (batch["text"], batch["png"]) == (["é", "ééé", "éééé"], [b"\1", b"\3", b"\4"])
    assert batch["half"].tolist() == [0.5, 1.5, 2]
    buffer.add({"tokens": [0] * 10, "text": "", "png": b"", "half": 0})
    assert buffer.ids().tolist() == [3, 4, 5]


def test_steps_keep_their_vector_rewards_and_streams():
    assert dump(example_vectors()) == fixture("vectors", 3).read_bytes()
    buffer = rbcore.load(fixture("vectors", 3))
    assert buffer.get([1, 2])["reward"].tolist() == [[2.5, 1.5], [4, 1.5]]
    [batch] = buffer.scan()
    assert (batch.streams.tolist(), batch["note"][-1]) == ([8, 7, 8, 7], "xxxx")
    assert batch["next_obs"][:, 0].tolist() == [1, 2, 2, 3]
