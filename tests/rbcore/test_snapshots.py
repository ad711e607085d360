import contextlib
import io
import json
import struct
import threading
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rbcore
from rbcore import _snapshot


def split(data):
    payload = data[24:-4]
    stop = 4 + int.from_bytes(payload[:4], "little")
    return json.loads(payload[4:stop]), bytearray(payload[stop:])


def seal(header, body, *, version=1, size=None):
    """Build a small file with true checksums, as the format's page describes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    payload = struct.pack("<I", len(text)) + text + body
    preamble = struct.pack("<8sIQ", b"\x89RBCORE\n", version, size or len(payload))
    first, second = (struct.pack("<I", zlib.crc32(part)) for part in (preamble, preamble + payload))
    return preamble + first + payload + second


def dump(buffer, **options):
    file = io.BytesIO()
    _snapshot.write(buffer, file, **options)
    return file.getvalue()


def parse(data, **options):
    return _snapshot.read(io.BytesIO(data), **options).buffer


def step(obs, next_obs, *, terminated=False, truncated=False):
    frames = {"obs": np.uint8([obs] * 3), "next_obs": np.uint8([next_obs] * 3)}
    flags = {"terminated": terminated, "truncated": truncated}
    return {"action": obs % 3, "reward": float(obs), **frames, **flags}


def example_rows():
    buffer = rbcore.ReplayBuffer(6, sampler=rbcore.Prioritized(alpha=1), max_uses=3, seed=1)
    for n in range(8):
        buffer.add({"x": 2**53 + n, "inner": {"y": np.float32([n, 0.5])}}, priority=n)
    buffer._core.insert(
        buffer._core.checker.rows({"x": [2**53 + 8], "inner": {"y": [[8, 0.5]]}}), 5, 0, 1
    )
    buffer.delete([0, 3, 5])
    buffer.sample(4, replace=False)
    return buffer


def example_steps():
    """Stream 9 has been overwritten, 0 has lost its start, and 1 has ended and begun again."""
    buffer = rbcore.TransitionBuffer(6, n_step=2, gamma=0.5, frame_stack=2, seed=1)
    buffer.add(step(90, 91), stream=9)
    for n in range(3):
        buffer.add(step(n, n + 1), stream=0)
        buffer.add(step(10 + n, 11 + n, terminated=n == 2), stream=1)
    buffer.add(step(20, 21), stream=1)
    return buffer


def drawn(buffer, count, **options):
    try:
        batch = buffer.sample(count, **options)
    except rbcore.NotEnoughData:
        return None
    return {**batch, "ids": batch.ids, "weights": batch.weights}


def play(buffer, calls, frames):
    """Make the calls, and return all that they show. `frames` has each stream's last frame."""
    seen = []
    for name, a, b in calls:
        recent = buffer._core.next_id - 1 - a
        if name == "add" and isinstance(buffer, rbcore.TransitionBuffer):
            obs = frames.get(a % 3, 0)
            frames[a % 3] = (obs + 1 + a) % 256
            row = step(obs, frames[a % 3], terminated=b == 1, truncated=b == 2)
            seen.append(buffer.add(row, stream=a % 3, priority=None if b % 2 else b))
        elif name == "add":
            row = {"group": a % 2, "in": {"y": [b, 0.5]}}
            seen.append(buffer.add(row, priority=None if b % 2 else b))
        elif name == "sample":
            seen.append(drawn(buffer, 1 + a % 3, replace=b % 2))
        elif name == "windows" and isinstance(buffer, rbcore.ReplayBuffer):
            with contextlib.suppress(rbcore.NotEnoughData):
                seen.append(buffer.sample_windows(2, length=2, by="group", pad=b % 2).ids)
        elif name == "prioritize":
            buffer.update_priorities([recent], [b / 3])
        elif name == "delete":
            buffer.delete([recent])
        elif name == "clear" and a == 7:
            buffer.clear()
        seen.append((len(buffer), buffer.stale_updates, buffer.schema))
    return seen


NAMES = st.sampled_from(["add"] * 6 + ["sample", "windows", "prioritize", "delete", "clear"])
CALLS = st.lists(st.tuples(NAMES, st.integers(0, 7), st.integers(0, 9)), min_size=12, max_size=40)


@pytest.mark.parametrize("sampler", ["Uniform", "Prioritized", "Fifo", "Lifo"])
@pytest.mark.parametrize("stack", [None, 1, 3], ids=["rows", "steps", "stacks"])
@settings(max_examples=25)
@given(st.integers(1, 12), st.sampled_from([None, 1, 3]), CALLS, CALLS)
def test_a_loaded_buffer_goes_on_like_the_saved_one(sampler, stack, size, uses, before, after):
    options = {"sampler": getattr(rbcore, sampler)(), "max_uses": uses, "seed": 0}
    if stack:
        size = max(size, stack)
        buffer = rbcore.TransitionBuffer(size, n_step=2, gamma=0.5, frame_stack=stack, **options)
    else:
        buffer = rbcore.ReplayBuffer(size, **options)
    frames = {}
    play(buffer, before, frames)
    loaded = parse(dump(buffer))
    assert repr(loaded) == repr(buffer)
    assert dump(loaded) == dump(buffer)
    np.testing.assert_equal(play(loaded, after, dict(frames)), play(buffer, after, frames))
    assert dump(loaded) == dump(buffer)


def test_priorities_of_one_and_nine_survive(tmp_path):
    buffer = rbcore.ReplayBuffer(4, sampler=rbcore.Prioritized(alpha=1), seed=0)
    buffer.extend({"x": [0, 1]}, priorities=[1, 9])
    buffer.save(tmp_path / "b")
    assert rbcore.load(tmp_path / "b").sample(50_000)["x"].mean() == pytest.approx(0.9, abs=0.006)


@pytest.mark.parametrize("schema", [None, {"x": "uint8", "none": ("int8", (0,))}, {"x": ("f4", 0)}])
def test_an_empty_buffer_keeps_its_schema(schema):
    buffer = rbcore.ReplayBuffer(3, schema=schema)
    assert parse(dump(buffer))._core.description() == buffer._core.description()


def test_a_file_grows_with_the_rows_held_and_not_the_capacity():
    buffer = rbcore.ReplayBuffer(1_000_000, sampler=rbcore.Prioritized(), max_uses=2)
    ids = buffer.extend({"x": np.zeros((10_000, 100), np.uint8)})
    buffer.delete(ids[:-10])
    assert len(dump(buffer)) < 2000


def test_episodes_survive_across_blocks_and_chunks():
    buffer = rbcore.TransitionBuffer(180_000, n_step=3, frame_stack=2, seed=0)
    n = np.arange(200_000)
    frames = {"obs": n, "next_obs": n + 7, "action": n, "reward": n % 5}
    buffer.extend(frames | {"terminated": n % 31 == 0, "truncated": n % 47 == 0}, stream=n % 7)
    data = dump(buffer)
    assert len(data) > _snapshot.container.CHUNK
    np.testing.assert_equal(drawn(parse(data), 300_000), drawn(buffer, 300_000))


def test_neither_saving_nor_loading_copies_the_buffer(tmp_path):
    buffer = rbcore.ReplayBuffer(1000)
    for n in range(1100):
        buffer.add({"x": np.full(100_000, n % 251, np.uint8)})
    tracemalloc.start()  # sees temporary arrays, but not a buffer's own pages
    try:
        buffer.save(tmp_path / "b")
        loaded = rbcore.load(tmp_path / "b")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    ids = np.arange(100, 1100, 7)
    assert (loaded.get(ids)["x"] == ids[:, None] % 251).all()


def test_a_snapshot_can_lie_inside_another_file():
    file = io.BytesIO(b"before" + dump(example_rows(), metadata={"a": [1, None]}) + b"after")
    file.seek(6)
    buffer, metadata = _snapshot.read(file)
    assert (len(buffer), metadata, file.read()) == (4, {"a": [1, None]}, b"after")


def like_example_steps(**changes):
    options = {"capacity": 6, "n_step": 2, "gamma": 0.5, "frame_stack": 2}
    return rbcore.TransitionBuffer(**options | changes)


def test_an_existing_buffer_is_filled():
    data = dump(example_steps())
    emptied = example_steps()
    emptied.delete(range(8))
    for buffer in like_example_steps(), emptied:
        assert parse(data, into=buffer) is buffer
        assert dump(buffer) == data


def test_a_snapshot_without_a_schema_leaves_a_buffer_its_own():
    buffer = like_example_steps(schema=example_steps().schema)
    parse(dump(like_example_steps()), into=buffer)
    assert buffer.schema == example_steps().schema
    assert buffer.add(step(0, 1)) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"capacity": 7},
        {"gamma": 0.9},
        {"max_uses": 1},
        {"sampler": rbcore.Prioritized()},
        {"schema": {"obs": ("int8", 3), "action": "int64"}},
    ],
)
def test_a_buffer_with_other_settings_is_not_filled(change):
    buffer = like_example_steps(**change)
    with pytest.raises(
        rbcore.SnapshotError, match=f"its {next(iter(change))} is .* but the buffer's is"
    ):
        parse(dump(example_steps()), into=buffer)
    assert len(buffer) == 0


def test_a_buffer_that_has_rows_is_not_filled():
    buffer = example_steps()
    with pytest.raises(ValueError, match="empty buffer"):
        parse(dump(buffer), into=buffer)
    assert dump(buffer) == dump(example_steps())


def test_overwriting_keeps_the_rows_unless_the_snapshot_is_whole_and_fits():
    buffer, data = example_steps(), dump(like_example_steps())
    for refused in data[:-5] + b"?" + data[-4:], dump(like_example_steps(gamma=0.9)):
        with pytest.raises(rbcore.SnapshotError):
            _snapshot.overwrite(buffer, io.BytesIO(refused))
        assert dump(buffer) == dump(example_steps())
    _snapshot.overwrite(buffer, io.BytesIO(data))
    assert len(buffer) == 0


def test_loaded_rows_do_not_take_the_writers_of_those_that_the_buffer_held_before():
    buffer, saved = (rbcore.ReplayBuffer(4, schema={"g": "int8"}) for _ in range(2))
    buffer._core.insert(buffer._core.checker.rows({"g": [0]}), 7, 0, 1)
    saved.extend({"g": [0, 0]})
    _snapshot.overwrite(buffer, io.BytesIO(dump(saved)))
    buffer._core.insert(buffer._core.checker.rows({"g": [0]}), 8, 0, 1)
    groups = buffer.sample_groups(2, by="g", replace=False)
    assert sorted(group.ids.tolist() for group in groups) == [[0, 1], [2]]


def test_closing_writers_ends_their_episodes_but_not_the_local_ones():
    buffer = rbcore.TransitionBuffer(10, n_step=2, gamma=1)

    def add_for_each_owner(obs):
        buffer._core.set_schema(buffer._core.checker.infer(step(0, 1), None, None, True))
        rows = buffer._core.checker.row(step(obs, obs + 1))
        return [buffer._core.insert(rows, owner, 0, 1) for owner in (0, 1, 4)]

    ids = add_for_each_owner(1)
    buffer = parse(dump(buffer))
    assert buffer._core.owners() == {0, 1, 4}
    _snapshot.close_writers(buffer)
    assert buffer._core.owners() == {0}
    add_for_each_owner(2)
    assert buffer.get(ids)["reward"].tolist() == [3, 1, 1]


def test_saves_from_several_threads_are_whole_while_rows_arrive(tmp_path):
    buffer = rbcore.ReplayBuffer(500)
    buffer.add({"x": np.zeros(200, np.int64)})

    def save_often():
        for _ in range(10):
            buffer.save(tmp_path / "b")

    threads = [threading.Thread(target=save_often) for _ in range(3)]
    buffer.save(tmp_path / "b")
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        buffer.add({"x": np.full(200, buffer._core.next_id)})
        batch = rbcore.load(tmp_path / "b").sample(20)
        assert (batch["x"] == batch.ids[:, None]).all()
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
