"""Leases, closing up and stable ids, against a queue that never forgets a row."""

import itertools
import random

import numpy as np
import pytest

import rbcore
from tests.rbcore.oracles import StepOracle
from tests.rbcore.test_bad_snapshots import refuse_or_survive, seal, split
from tests.rbcore.test_snapshot_fixtures import example_closed_up
from tests.rbcore.test_snapshots import dump, parse


def new_queue(capacity, kind=rbcore.ReplayBuffer, **options):
    return kind(capacity, sampler=rbcore.Fifo(), max_uses=1, seed=0, **options)


def ids(*values):
    return np.array(values, np.int64)


class Rig:
    """A queue, a twin that is often restored from a snapshot, and the rows that both must hold."""

    def __init__(self, seed, make):
        self.random = random.Random(seed)
        self.buffer, self.twin = make(), make()
        self.core = self.buffer._core
        self.rows, self.states = {}, {}

    def both(self, name, *args):
        getattr(self.twin._core, name)(*args)
        return getattr(self.core, name)(*args)

    def having(self, *states):
        return [row_id for row_id, state in self.states.items() if state in states]

    def insert(self, row, owner, stream=None):
        row_id = self.both("insert", self.core.checker.row(row, None, stream), owner, 0, 1)
        assert row_id > max(self.rows, default=-1)
        self.rows[row_id], self.states[row_id] = row, "open"
        return row_id

    def change_some(self):
        recent = self.having("open", "taken") + list(self.rows)[-3:]
        chosen = self.random.sample(recent, min(len(recent), self.random.randint(1, 3)))
        name, before, after = self.random.choice(
            [
                ("take", ["open"], "taken"),
                ("release", ["taken"], "open"),
                ("delete", ["open", "taken"], "gone"),
                ("use_up", ["open", "taken"], "gone"),
            ]
        )
        self.both(name, ids(*chosen))
        self.states |= {row_id: after for row_id in chosen if self.states[row_id] in before}

    def renumber(self):
        count = self.random.choice([0, 1, 50])
        if self.random.random() < 0.7:
            self.both("jump_ids", count)
        else:
            self.both("skip_ids", count)
            self.rows = {row_id + count: row for row_id, row in self.rows.items()}
            self.states = {row_id + count: state for row_id, state in self.states.items()}

    def close_up(self):
        wanted = self.random.randint(1, 4)
        length, before = self.core.gap_end(wanted), self.core.free_slots()
        assert self.twin._core.gap_end(wanted) == length
        self.both("close_up", length)
        assert (self.core.free_slots() > before) == (length > 0)
        self.check_room(wanted)

    def play(self):
        for _ in range(150):
            roll = self.random.random()
            if roll < 0.45 and self.core.free_slots():
                self.add()
            elif roll < 0.55:
                self.close_up()
            elif roll < 0.85:
                self.change_some()
            elif roll < 0.9:
                self.renumber()
            elif roll < 0.95:
                self.update()
            else:
                self.twin = parse(dump(self.twin))
                self.twin._core.take(ids(*self.having("taken")))
            assert dump(self.twin) == dump(self.buffer)
            for buffer in self.buffer, self.twin:
                self.check(buffer)

    def check(self, buffer):
        drawable = self.having("open")
        assert len(buffer) == len(self.having("open", "taken"))
        assert buffer._core.drawable == len(drawable)
        if drawable:
            assert buffer._core.sample(len(drawable), False)[1].tolist() == drawable
        for row_id in self.having("gone")[-5:]:
            with pytest.raises(KeyError):
                buffer.get([row_id])


class RowRig(Rig):
    def __init__(self, seed):
        schema = {"a": "int8", "b": "int64", "owner": "float32", "x": "float64"}
        super().__init__(seed, lambda: new_queue(3 + seed % 12, schema=schema))
        self.new_keys = itertools.count(100)

    def add(self):
        a, b, owner = (self.random.randint(0, most) for most in (1, 2, 1))
        owner += 1
        self.insert({"a": a, "b": b, "owner": owner, "x": self.random.random()}, owner)

    def update(self):
        if held := self.having("open", "taken"):
            row_id, key = self.random.choice(held), next(self.new_keys)
            self.both("update", ids(row_id), {"b": [key]})
            self.rows[row_id]["b"] = key

    def check_room(self, wanted):
        room = self.buffer.capacity - len(self.buffer)
        if len(self.rows) >= self.buffer.capacity:
            assert min(wanted, room) <= self.core.free_slots() <= room

    def group(self, row_id, by):
        def key(other):
            return self.rows[other]["owner"], self.rows[other][by]

        return [other for other in self.rows if other >= row_id and key(other) == key(row_id)]

    def windows(self, by, length, pad):
        left, windows = self.having("open"), []
        for row_id in self.having("open"):
            run = list(itertools.takewhile(left.__contains__, self.group(row_id, by)[:length]))
            if len(run) == length or (pad and run):
                windows.append(run + [-1] * (length - len(run)))
                left = [other for other in left if other not in run]
        return windows

    def check(self, buffer):
        super().check(buffer)
        core, held = buffer._core, self.having("open", "taken")
        assert buffer.get(held)["x"].tolist() == [self.rows[row_id]["x"] for row_id in held]
        for by, length, pad in ("a", 2, False), ("b", 2, False), ("a", 3, False), ("b", 3, True):
            windows = self.windows(by, length, pad)
            assert not core.can_sample_windows(len(windows) + 1, length, by, pad, True)
            if windows:
                drawn = core.sample_windows(len(windows), length, by, pad, True)
                assert drawn[1].tolist() == windows
        if drawable := self.having("open"):
            expected = [row_id for row_id in self.group(drawable[0], "a") if row_id in drawable]
            assert core.sample_groups(1, "a", True)[0][1].tolist() == expected


class StepRig(Rig):
    def __init__(self, seed):
        self.n_step = 1 + seed % 3
        options = {"n_step": self.n_step, "gamma": 0.5, "schema": {"obs": "i8", "action": "i8"}}
        super().__init__(seed, lambda: new_queue(3 + seed % 11, rbcore.TransitionBuffer, **options))
        self.oracle = StepOracle(10**6, rbcore.Fifo(), 1, self.n_step, 0.5, 1)
        self.frames = {}

    def add(self):
        stream, number = self.random.randint(0, 2), self.oracle.next_id
        row = {"obs": self.frames.get(stream, -1), "next_obs": number, "action": number}
        row["reward"] = number
        row["terminated"], row["truncated"] = (self.random.random() < 0.08 for _ in range(2))
        self.frames[stream] = number
        self.oracle.add(row, None, stream)
        self.insert(row, 0, stream)

    def update(self):
        pass

    def check_room(self, wanted):
        room = self.buffer.capacity - self.n_step * len(self.buffer)
        if len(self.rows) >= self.buffer.capacity:
            assert self.core.free_slots() >= min(wanted, room)

    def check(self, buffer):
        super().check(buffer)
        for row_id in self.having("open", "taken"):
            found = {name: column[0] for name, column in buffer.get([row_id]).items()}
            assert found == self.oracle.expected(self.rows[row_id]["action"])


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("rig", [RowRig, StepRig])
def test_a_queue_and_its_restored_twin_keep_every_id_row_and_gap(rig, seed):
    rig = rig(seed)
    rig.play()
    assert len(rig.rows) > rig.buffer.capacity


def test_deleting_the_newest_rows_makes_room_for_as_many():
    buffer = new_queue(100)
    buffer.delete(buffer.extend({"n": np.arange(100)})[10:])
    assert (buffer._core.free_slots(), buffer._core.gap_end(1)) == (0, 100)
    buffer._core.close_up(100)
    assert (buffer._core.free_slots(), buffer._core.gap_end(1)) == (90, 0)
    buffer.extend({"n": np.arange(100, 190)})
    batch = buffer.sample(100)
    assert batch.ids.tolist() == batch["n"].tolist() == [*range(10), *range(100, 190)]


@pytest.mark.parametrize("seed", range(5))
def test_the_prefix_to_close_up_is_the_shortest(seed):
    generator = np.random.default_rng(seed)
    buffer = new_queue(3000)
    written = buffer.extend({"n": np.arange(4000)})[1000:]
    gone = np.repeat(generator.random(300) < 0.05, 10)
    buffer.delete(written[gone])
    for wanted in 1, 10, 11, 70, 5000:
        end = np.flatnonzero(gone)[:wanted][-1] + 1
        while end < 3000 and gone[end]:
            end += 1
        assert buffer._core.gap_end(wanted) == (0 if gone[:end].all() else end)


def test_only_a_queue_has_leases_and_closes_up():
    core = rbcore.ReplayBuffer(4)._core
    calls = [(core.take, ids(0)), (core.release, ids(0)), (core.gap_end, 1), (core.close_up, 0)]
    for call, argument in calls:
        with pytest.raises(ValueError, match="max_uses=1"):
            call(argument)
    with pytest.raises(ValueError, match="cannot close up 1 of 0 slots"):
        new_queue(4)._core.close_up(1)


@pytest.mark.parametrize("sampler", [rbcore.Uniform(), rbcore.Prioritized(), rbcore.MaxHeap()])
def test_ids_jump_in_any_buffer_until_the_older_rows_are_overwritten(sampler):
    buffer = rbcore.ReplayBuffer(4, sampler=sampler, seed=0)
    buffer.extend({"n": [0, 1, 2]})
    buffer._core.jump_ids(100)
    assert buffer.extend({"n": [103, 104]}).tolist() == [103, 104]
    buffer.update_priorities([0, 2, 3, 102, 103], 2)
    assert (buffer.stale_updates, dump(buffer)[8]) == (3, 2)
    batch = parse(dump(buffer)).sample(4, replace=False)
    assert sorted(batch.ids.tolist()) == [1, 2, 103, 104]
    assert (batch["n"] == batch.ids).all()
    buffer.extend({"n": [105, 106]})
    assert dump(buffer)[8] == 1
    with pytest.raises(ValueError, match="below 2"):
        buffer._core.jump_ids(2**62)


@pytest.mark.parametrize(
    ("runs", "fault"),
    [
        ([0, 0, 1, 2, 3, 5, 6, 18], "out of range"),
        ([0, -1, 1, 2, 3, 5, 4, 16], "out of range"),
        ([0, 0, 1, 2, 3, 3, 4, 16], "do not rise"),
        ([0, 0, 1, 2, 1, 5, 4, 16], "do not rise"),
        ([0, 0, 1, 2, 3, 5, 4, 15], "do not rise"),
        ([1, 0, 2, 2, 3, 5, 4, 16], "has no id"),
    ],
)
def test_bad_runs_are_refused_with_their_cause(runs, fault):
    header, body = split(dump(example_closed_up()))
    section = slice(5 * 5, 5 * 5 + 64)  # after the statuses and the uses
    assert np.frombuffer(bytes(body[section]), np.int64).tolist() == [0, 0, 1, 2, 3, 5, 4, 16]
    body[section] = ids(*runs).tobytes()
    with pytest.raises(rbcore.SnapshotError, match=fault):
        parse(seal(header, body, version=2))


def test_no_wrong_value_in_a_later_section_reaches_compiled_code():
    header, body = split(dump(example_closed_up()))
    with pytest.raises(rbcore.SnapshotError, match="later format"):
        parse(seal(header, body, version=1))
    with pytest.raises(rbcore.SnapshotError, match="no integer"):
        parse(seal(header, body[:-1] + b"\1", version=2))
    for key, value in itertools.product(["runs", "breaks"], [None, -1, 0, 1, 2**64, "x"]):
        assert refuse_or_survive(seal(header | {key: value}, body, version=2))
    refusals = sum(
        refuse_or_survive(seal(header, body[:at] + bytes([value]) + body[at + 1 :], version=2))
        for at in range(len(body))
        for value in (0, 1, 3, 255)
    )
    assert refusals > 300
