"""Snapshots that are written while the buffer changes."""

import contextlib
import io
import sys
import threading

import numpy as np
import pytest

import rbcore
from rbcore import _snapshot
from rbcore._samplers import SAMPLERS
from tests.rbcore.test_snapshots import dump, example_rows, parse

WAIT = 30


class Changes:
    """Random changes of every kind, to a buffer that is several blocks long in each array."""

    def __init__(self, seed, sampler, stack, max_uses):
        self.random = np.random.default_rng(seed)
        self.is_queue = sampler is rbcore.Fifo and max_uses == 1 and stack in (None, 1)
        self.stack, self.capacity = stack, int(self.random.integers(2100, 6000))
        options = {"sampler": sampler(), "max_uses": max_uses, "seed": seed}
        if stack:
            options |= {"n_step": 2, "frame_stack": stack}
        kind = rbcore.TransitionBuffer if stack else rbcore.ReplayBuffer
        self.buffer = kind(self.capacity, **options)
        self.core = self.buffer._core
        self.times = np.zeros(400, np.int64)
        self.core.set_schema(self.core.checker.infer(self.rows(1)[0], None, None, False))

    def rows(self, count):
        actions = self.random.integers(0, 9, count)
        if not self.stack:
            return {"action": actions, "x": self.random.random((count, 5))}, None
        streams = self.random.integers(0, self.random.choice([3, 400]), count)
        obs = np.empty(count, np.int64)
        for row, stream in enumerate(streams):
            obs[row] = self.times[stream]
            self.times[stream] += 1
        ends = {name: self.random.random(count) < 0.03 for name in ("terminated", "truncated")}
        frames = {"obs": obs, "next_obs": obs + 1}
        return {"action": actions, "reward": self.random.random(count), **frames, **ends}, streams

    def insert(self, count):
        columns, streams = self.rows(count)
        rows = self.core.checker.rows(columns, self.random.random(count), streams)
        self.core.insert(rows, self.random.integers(0, 2), 0, count)

    def make_one(self):
        buffer, core, count = self.buffer, self.core, int(self.random.choice([1, 2, 5, 300]))
        ids = core.next_id - self.random.integers(1, self.capacity, count)
        changes = [
            lambda: self.insert(count),
            lambda: buffer.update(ids, {"action": self.random.integers(0, 9, count)}),
            lambda: buffer.update_priorities(ids, self.random.integers(0, 4, count)),
            lambda: buffer.delete(ids),
            lambda: buffer.sample(count, replace=self.random.random() < 0.5),
            lambda: core.use_up(ids),
            lambda: core.jump_ids(3) if count < 3 else core.skip_ids(3),
            lambda: core.end_streams(1),
            lambda: self.random.random() < 0.1 and buffer.clear(),
        ]
        if self.stack:
            changes += [lambda: buffer.update(ids, {"reward": np.ones(count)})]
        else:
            changes += [lambda: buffer.sample_windows(count, length=2, by="action")]
        if self.is_queue:
            changes += [lambda: core.take(ids), lambda: core.release(ids)]
            changes += [lambda: core.close_up(core.gap_end(count))] * 3
        with contextlib.suppress(rbcore.NotEnoughData):
            changes[self.random.integers(len(changes))]()


class Busy(io.BytesIO):
    """A file that does something else before each write."""

    def __init__(self, meanwhile):
        super().__init__()
        self.meanwhile = meanwhile

    def write(self, data):
        self.meanwhile()
        return super().write(data)


def check_interleaved(changes, monkeypatch):
    monkeypatch.setattr("rbcore._snapshot.container.CHUNK", 12_000)
    monkeypatch.setattr("rbcore._store.moment.READ_BYTES", 1500)
    for _ in range(3):
        changes.insert(changes.random.integers(changes.capacity // 2, changes.capacity))
        for _ in range(15):
            changes.make_one()
        quiet = dump(changes.buffer, metadata={"n": 1})
        frozen = _snapshot.freeze(changes.buffer, {"n": 1})
        for _ in range(8):
            changes.make_one()
        frozen.write(file := Busy(changes.make_one))
        assert file.getvalue() == quiet
        assert dump(changes.buffer, metadata={"n": 1}) != quiet


@pytest.mark.parametrize("sampler", SAMPLERS.values())
@pytest.mark.parametrize("stack", [None, 1, 3], ids=["rows", "steps", "stacks"])
@pytest.mark.parametrize(("seed", "max_uses"), [(0, None), (1, 1), (2, 2)])
def test_changes_do_not_show_in_a_snapshot_under_way(sampler, stack, seed, max_uses, monkeypatch):
    check_interleaved(Changes(seed, sampler, stack, max_uses), monkeypatch)


@pytest.mark.parametrize("stack", [None, 1], ids=["rows", "steps"])
@pytest.mark.parametrize("seed", range(10))
def test_nor_do_a_queues_leases_and_moves(stack, seed, monkeypatch):
    check_interleaved(Changes(seed, rbcore.Fifo, stack, 1), monkeypatch)


def test_a_schema_that_comes_after_the_freeze_is_not_saved():
    for buffer in rbcore.ReplayBuffer(4), rbcore.TransitionBuffer(4):
        quiet, frozen = dump(buffer), _snapshot.freeze(buffer)
        flags = {"terminated": False, "truncated": False}
        buffer.add({"obs": 0, "next_obs": 1, "action": 0, "reward": 0, **flags})
        frozen.write(file := io.BytesIO())
        assert file.getvalue() == quiet


def test_closing_ends_a_freeze_but_not_a_later_one():
    buffer = example_rows()
    first = _snapshot.freeze(buffer)
    assert buffer._core.is_frozen
    first.close()
    assert not buffer._core.is_frozen
    second = _snapshot.freeze(buffer)
    first.close()
    with pytest.raises(ValueError, match="closed"):
        first.write(io.BytesIO())
    assert buffer._core.is_frozen
    with pytest.raises(ValueError, match="closed"):
        second.write(Busy(second.close))
    with pytest.raises(RuntimeError, match="in the middle of saving"):
        _snapshot.write(buffer, Busy(lambda: dump(buffer)))
    assert dump(buffer) == dump(example_rows())


def kilobytes(count, value):
    return {"x": np.full((count, 1000), value, np.uint8)}


def test_the_budget_is_a_fifth_of_the_rows_and_comes_back_as_they_are_written():
    buffer = rbcore.ReplayBuffer(50_000)
    buffer.extend(kilobytes(50_000, 1))
    core, spare = buffer._core, []
    assert (core.spare_rows(), core.can_spare(10**9, True)) == (sys.maxsize, True)
    frozen = _snapshot.freeze(buffer)
    assert 9500 < core.spare_rows() <= 10_000
    assert [core.can_spare(rows, True) for rows in (4000, 6000)] == [True, False]
    assert [core.can_spare(rows, False) for rows in (50_000, -1)] == [True, True]
    while count := core.spare_rows():
        buffer.extend(kilobytes(count, 2))
    assert 9500 < core.next_id - 50_000 <= 10_000
    assert not core.can_spare(10, True)
    frozen.write(file := Busy(lambda: spare.append(core.spare_rows())))
    assert spare == sorted(spare)
    assert (spare[0], spare[-1]) == (0, sys.maxsize)
    assert (parse(file.getvalue()).get(np.arange(50_000))["x"] == 1).all()


def test_nothing_is_kept_for_slots_that_were_unfilled():
    buffer = rbcore.ReplayBuffer(50_000)
    buffer.extend(kilobytes(10_000, 1))
    with contextlib.closing(_snapshot.freeze(buffer)):
        before = buffer._core.spare_rows()
        buffer.extend(kilobytes(40_000, 2))
        assert buffer._core.spare_rows() == before < 10_000


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: buffer.extend(kilobytes(10_000, 2)),
        lambda buffer: buffer.update(np.arange(10_000), kilobytes(10_000, 2)),
        dump,
    ],
    ids=["extend", "update", "save"],
)
def test_a_change_over_the_budget_and_a_second_save_wait_while_draws_go_on(change, monkeypatch):
    buffer = rbcore.ReplayBuffer(20_000)
    buffer.extend(kilobytes(20_000, 1))
    waiting, thread = threading.Event(), threading.Thread(target=change, args=(buffer,))
    monkeypatch.setattr("time.sleep", lambda seconds: waiting.set())
    frozen = _snapshot.freeze(buffer)
    thread.start()
    try:
        assert waiting.wait(WAIT)
        assert (buffer.sample(1000)["x"] == 1).all()
        assert thread.is_alive()
    finally:
        frozen.write(file := io.BytesIO())
        thread.join(WAIT)
    assert not thread.is_alive()
    assert (parse(file.getvalue()).get(np.arange(20_000))["x"] == 1).all()
    assert (buffer.sample(1000)["x"] == 2).any() == (change is not dump)
