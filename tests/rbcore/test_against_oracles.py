import copy
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import rbcore
from rbcore._core import weigh
from rbcore._rows.chunks import ChunkBuilder
from rbcore._samplers import SAMPLERS
from tests.rbcore.oracles import RowOracle, StepOracle
from tests.rbcore.test_snapshots import dump, parse

priorities = st.sampled_from([0.0, 0.25, 1.0, 7.0])
ages = st.lists(st.integers(0, 14), max_size=4)
routes = st.sampled_from(["add", "extend", "chunk"])
labels = st.sampled_from([0, 0, 0, 1, -2])
keys = {"episode": lambda row: row["episode"], ("inner", "part"): lambda row: row["inner"]["part"]}
options = {
    "capacity": st.integers(1, 12),
    "sampler": st.sampled_from([rbcore.Prioritized(0), *(cls() for cls in SAMPLERS.values())]),
    "max_uses": st.sampled_from([None, None, 1, 3]),
}


def columns_of(rows):
    if isinstance(rows[0], dict):
        return {key: columns_of([row[key] for row in rows]) for key in rows[0]}
    return rows if isinstance(rows[0], str | bytes | AnyLength) else np.array(rows)


class AnyLength(list):
    """A value of a variable field."""


def row_of(batch, index, width=0):
    if isinstance(batch, Mapping):
        return {key: row_of(value, index, width) for key, value in batch.items()}
    if isinstance(batch, list | rbcore.Ragged):
        value = batch[index[0] * width + index[1] if width else index]
        return value if isinstance(batch, list) else value.tolist()
    assert batch.flags.c_contiguous
    return batch[index].tolist()


class TwoSteps:
    """Draws as the service does: first the batch, which uses nothing, and then `use_up`."""

    def __init__(self, buffer):
        self.buffer, self.core = buffer, buffer._core

    def finish(self, draw, beta):
        size = len(self.buffer)
        drawn = draw()
        assert len(self.buffer) == size
        for _, ids, _, _ in drawn:
            given = ids.copy()
            self.core.use_up(given)
            assert (given == ids).all()
        if drawn[0][2] is None:
            return drawn, np.ones(max(len(drawn), len(drawn[0][1])), np.float32)
        return drawn, weigh(np.concatenate([masses for _, _, masses, _ in drawn]), beta)

    def sample(self, count, beta, replace):
        [(columns, ids, _, _)], weights = self.finish(
            lambda: [self.core.sample(count, replace)], beta
        )
        return rbcore.Batch(columns, ids, weights)

    def sample_windows(self, count, length, by, pad, replace):
        [(columns, ids, _, mask)], weights = self.finish(
            lambda: [self.core.sample_windows(count, length, by, pad, replace)], 0.4
        )
        return rbcore.Batch(columns, ids, weights, mask)

    def sample_groups(self, count, by, replace):
        drawn, weights = self.finish(lambda: self.core.sample_groups(count, by, replace), 0.4)
        return [rbcore.Batch(group[0], group[1], weights[n:]) for n, group in enumerate(drawn)]


def draw_runs(buffer, count, by, length, pad, replace):
    """Return the ids, rows and weight of each window, or of each group if `length` is None."""
    if length is None:
        return [
            (
                group.ids.tolist(),
                [row_of(group, i) for i in range(len(group.ids))],
                group.weights[0],
            )
            for group in buffer.sample_groups(count, by=by, replace=replace)
        ]
    batch = buffer.sample_windows(count, length=length, by=by, pad=pad, replace=replace)
    assert not batch["inner"]["x"][~batch.mask].any()
    assert (batch.ids[~batch.mask] == -1).all()
    return [
        (
            batch.ids[n, :size].tolist(),
            [row_of(batch, (n, i), length) for i in range(size)],
            batch.weights[n],
        )
        for n, size in enumerate(batch.mask.sum(axis=1))
    ]


def can_run_out(oracle, count, key, length, pad, replace, taken):
    runs = {i: run for i, run in oracle.runs(key, length, pad).items() if i not in taken}
    if not oracle.max_uses or not (replace or length):
        return len(runs) < (1 if replace else count)
    for first, run in runs.items() if count > 1 else ():
        after = copy.copy(oracle)
        after.held = {row_id: copy.copy(record) for row_id, record in oracle.held.items()}
        for row_id in run:
            after.use(row_id)
        now_taken = taken if replace else (*taken, first)
        if can_run_out(after, count - 1, key, length, pad, replace, now_taken):
            return True
    return not runs


class BufferMachine(RuleBasedStateMachine):
    # For the machines of test_any_data.py.
    more_fields = storage = MappingProxyType({})

    def more_values(self, number):
        return {}

    def ids(self, ages):
        return [self.oracle.next_id - age for age in ages]

    def write(self, route, rows, given, streams, owner):
        if route == "add":
            keywords = [{} if stream is None else {"stream": stream} for stream in streams]
            calls = zip(rows, given, keywords, strict=True)
            return [self.buffer.add(row, priority=p, **more) for row, p, more in calls]
        if route == "extend":
            more = {} if streams[0] is None else {"stream": streams}
            given = None if given[0] is None else given
            return self.buffer.extend(columns_of(rows), priorities=given, **more).tolist()
        builder = ChunkBuilder(self.buffer._core.description())
        for arguments in zip(rows, given, streams, strict=True):
            builder.add(*arguments)
        chunk = self.buffer._core.checker.chunk(builder.take())
        first = self.buffer._core.insert(chunk, owner, 0, len(rows) // 2)
        self.buffer._core.insert(chunk, owner, len(rows) // 2, len(rows))
        return list(range(first, first + len(rows)))

    def check(self, batch):
        for index, row_id in enumerate(batch.ids):
            assert row_of(batch, index) == self.oracle.expected(row_id)

    def drawers(self, in_two_steps):
        """Return ways into the buffer and into a twin, whose indexes have no history."""
        self.twin = parse(dump(self.buffer))
        if in_two_steps:
            return TwoSteps(self.buffer), self.twin
        return self.buffer, TwoSteps(self.twin)

    @rule(count=st.integers(1, 6), replace=st.booleans(), in_two_steps=st.booleans())
    def sample(self, count, replace, in_two_steps):
        assert self.buffer._core.can_sample(count, replace) == self.oracle.can_draw(count, replace)
        if not self.oracle.can_draw(count, replace):
            with pytest.raises(rbcore.NotEnoughData):
                self.buffer.sample(count, replace=replace)
            return
        batch, same = (
            drawer.sample(count, beta=0.5, replace=replace) for drawer in self.drawers(in_two_steps)
        )
        np.testing.assert_equal((batch.ids, batch.weights), (same.ids, same.weights))
        assert dump(self.buffer) == dump(self.twin)
        self.check(same)
        assert set(batch.ids) <= set(self.oracle.drawable())
        assert len(batch.ids if replace else set(batch.ids)) == count
        assert batch.weights.tolist() == pytest.approx(self.oracle.weights(batch.ids, 0.5))
        self.check(batch)
        previous = None
        for row_id in batch.ids:
            if self.oracle.order:
                assert row_id == self.oracle.next_in_order(self.oracle.drawable(), previous)
            self.oracle.use(previous := row_id)

    @rule(ages=ages, priority=priorities)
    def update_priorities(self, ages, priority):
        values = [priority * (1 + index) for index in range(len(ages))]
        self.buffer.update_priorities(self.ids(ages), values)
        for row_id, value in zip(self.ids(ages), values, strict=True):
            self.oracle.prioritize(row_id, value)

    @rule(ages=ages, reward=st.integers(-9, 9))
    def update(self, ages, reward):
        self.buffer.update(self.ids(ages), {"reward": [reward] * len(ages)})
        for record in filter(None, map(self.oracle.find, self.ids(ages))):
            record.row["reward"] = reward

    @rule(ages=ages)
    def delete(self, ages):
        self.buffer.delete(self.ids(ages))
        for row_id in self.ids(ages):
            self.oracle.delete(row_id)

    @rule()
    def clear(self):
        self.buffer.clear()
        self.oracle.clear()

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(Path(folder) / "buffer")
            self.buffer = rbcore.load(
                Path(folder) / "buffer", storage_dir=self.storage.get("storage_dir")
            )

    @invariant()
    def holds_what_the_oracle_holds(self):
        assert len(self.buffer) == len(self.oracle.held)
        assert self.buffer.stale_updates == self.oracle.stale
        assert self.buffer._core.drawable == len(self.oracle.drawable())
        whole = [row_id for row_id in self.oracle.held if self.oracle.is_whole(row_id)]
        self.check(self.buffer.get(whole))
        for row_id in set(self.ids(range(14))) - set(whole):
            with pytest.raises(KeyError):
                self.buffer.get([row_id])


class RowMachine(BufferMachine):
    @initialize(**options)
    def start(self, capacity, sampler, max_uses):
        schema = {
            "reward": "float32",
            "episode": "int64",
            "inner": {"x": ("int16", (3,)), "flag": "bool", "part": "uint8"},
            **self.more_fields,
        }
        self.buffer = rbcore.ReplayBuffer(
            capacity, sampler=sampler, schema=schema, max_uses=max_uses, seed=0, **self.storage
        )
        self.oracle = RowOracle(capacity, sampler, max_uses)

    @rule(
        route=routes,
        episodes=st.lists(labels, min_size=1, max_size=15),
        priority=st.none() | priorities,
    )
    def add(self, route, episodes, priority):
        owner = int(route == "chunk")
        numbered = list(enumerate(episodes, self.oracle.next_id))
        rows = [
            {
                "reward": n / 2,
                "episode": episode,
                "inner": {"x": [n, -n, 3], "flag": n % 3 == 0, "part": n % 2},
                **self.more_values(n),
            }
            for n, episode in numbered
        ]
        given = [priority and priority * (n % 3) for n, _ in numbered]
        expected = [self.oracle.add(*pair, owner) for pair in zip(rows, given, strict=True)]
        assert self.write(route, rows, given, [None] * len(rows), owner) == expected

    @rule(ages=ages, episode=labels)
    def move_to_another_group(self, ages, episode):
        self.buffer.update(self.ids(ages), {"episode": [episode] * len(ages)})
        for record in filter(None, map(self.oracle.find, self.ids(ages))):
            record.row["episode"] = episode

    @rule(
        count=st.integers(1, 4),
        by=st.sampled_from(list(keys)),
        length=st.none() | st.integers(1, 4),
        pad=st.booleans(),
        replace=st.booleans(),
        in_two_steps=st.booleans(),
    )
    def sample_runs(self, count, by, length, pad, replace, in_two_steps):
        own, twin = self.drawers(in_two_steps)
        if length:
            possible = self.buffer._core.can_sample_windows(count, length, by, pad, replace)
        else:
            possible = self.buffer._core.can_sample_groups(count, by, replace)
        request = (count, by, length, pad, replace)
        if not possible:
            self.check_refusal(*request)
            return
        drawn = draw_runs(own, *request)
        assert drawn == draw_runs(twin, *request)
        assert dump(self.buffer) == dump(self.twin)
        assert len(drawn) == count
        firsts = [ids[0] for ids, _, _ in drawn]
        assert [run[2] for run in drawn] == pytest.approx(self.oracle.weights(firsts, 0.4))
        previous, before = None, self.oracle.runs(keys[by], length, pad)
        for index, (ids, rows, _) in enumerate(drawn):
            runs = self.oracle.runs(keys[by], length, pad) if replace or length else before
            runs = {i: run for i, run in runs.items() if replace or i not in firsts[:index]}
            assert ids == runs[ids[0]]
            assert rows == [self.oracle.expected(row_id) for row_id in ids]
            if self.oracle.order:
                assert ids[0] == self.oracle.next_in_order(runs, previous)
            previous = ids[0]
            for row_id in ids:
                self.oracle.use(row_id)

    def check_refusal(self, count, by, length, pad, replace):
        with pytest.raises(rbcore.NotEnoughData):
            draw_runs(self.buffer, count, by, length, pad, replace)
        # Some order of draws must run out. Under max_uses, not every order has to.
        assert can_run_out(self.oracle, count, keys[by], length, pad, replace, ())

    @invariant()
    def offers_exactly_the_windows_and_groups_that_the_oracle_does(self):
        if self.oracle.max_uses:
            return
        for length in (None, 2, 3):
            expected = sorted(self.oracle.runs(keys["episode"], length, False).values())
            if expected:
                drawn = draw_runs(self.buffer, len(expected), "episode", length, False, False)
                assert sorted(ids for ids, _, _ in drawn) == expected
            with pytest.raises(rbcore.NotEnoughData):
                draw_runs(self.buffer, len(expected) + 1, "episode", length, False, False)


class StepMachine(BufferMachine):
    # Large frames are gathered in another order than small ones.
    @initialize(
        n_step=st.integers(1, 4),
        stack=st.integers(1, 4),
        width=st.sampled_from([3, 3, 3, 1024]),
        **options,
    )
    def start(self, capacity, sampler, max_uses, n_step, stack, width):
        self.width = width
        capacity = max(capacity, stack)
        self.buffer = rbcore.TransitionBuffer(
            capacity,
            n_step=n_step,
            gamma=0.5,
            frame_stack=stack,
            sampler=sampler,
            schema={"obs": {"time": "int32", "image": ("uint8", (width,))}, "action": "int64"}
            | self.more_fields,
            max_uses=max_uses,
            seed=0,
            **self.storage,
        )
        self.oracle = StepOracle(capacity, sampler, max_uses, n_step, 0.5, stack)
        self.frames = 0
        self.latest = {}

    def new_frame(self):
        self.frames += 1
        return {"time": self.frames, "image": [self.frames % 256] + [1] * (self.width - 1)}

    def new_step(self, key, event):
        obs = self.new_frame() if event == "jump" or key not in self.latest else self.latest[key]
        self.latest[key] = self.new_frame()
        return {
            "obs": obs,
            "action": self.frames,
            "reward": self.frames % 7,
            "next_obs": self.latest[key],
            "terminated": event == "terminated",
            "truncated": event == "truncated",
            **self.more_values(self.frames),
        }

    @rule(
        route=routes,
        events=st.lists(
            st.tuples(
                st.sampled_from([0, 0, 0, 1, -5]),
                st.sampled_from([*["step"] * 6, "jump", "terminated", "truncated"]),
            ),
            min_size=1,
            max_size=15,
        ),
        priority=st.none() | priorities,
        owner=st.integers(1, 2),
    )
    def add(self, route, events, priority, owner):
        owner = owner if route == "chunk" else 0
        streams = [stream for stream, _ in events]
        # Writers share frames here, so that only the owner can tell their streams apart.
        rows = [self.new_step(stream, event) for stream, event in events]
        pairs = zip(rows, streams, strict=True)
        expected = [self.oracle.add(row, priority, (owner, stream)) for row, stream in pairs]
        assert self.write(route, rows, [priority] * len(rows), streams, owner) == expected

    @rule(owner=st.integers(0, 2))
    def close_owner(self, owner):
        self.buffer._core.end_streams(owner)
        self.oracle.open = {k: v for k, v in self.oracle.open.items() if k[0] != owner}


TestReplayBufferFollowsItsOracle = RowMachine.TestCase
TestReplayBufferFollowsItsOracle.settings = settings(max_examples=100, stateful_step_count=30)
TestTransitionBufferFollowsItsOracle = StepMachine.TestCase
TestTransitionBufferFollowsItsOracle.settings = settings(max_examples=200, stateful_step_count=30)
