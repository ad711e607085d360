"""DequeBuffer against a plain list."""

import pickle
import random
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rbcore import DequeBuffer, NotEnoughData
from rbcore.middleware import PriorityExperienceReplay
from tests.rbcore.deque.records import data

picks = st.integers(0, 1000)
groups = st.integers(0, 3)
sizes = st.integers(1, 6)
bounds = st.none() | st.integers(-12, 12)
ranges = st.none() | st.builds(slice, bounds, bounds, st.sampled_from([None, 2]))


class Machine(RuleBasedStateMachine):
    @initialize(size=st.sampled_from([1, 3, 8, 40]))
    def start(self, size):
        self.size, self.numbers = size, iter(range(10**6))
        self.rows, self.ids = [], ["unknown"]
        self.adopt(DequeBuffer(size))

    def adopt(self, buffer):
        self.buffer, self.prioritized = buffer, buffer.view()
        self.prioritized.use(PriorityExperienceReplay(self.prioritized, self.size, True, 1, 1))

    @rule(values=st.lists(st.tuples(groups, st.integers(0, 4)), min_size=1, max_size=25))
    def push(self, values):
        for group, priority in values:
            number = next(self.numbers)
            index = self.buffer.push(number, {"g": group, "priority": priority}).index
            self.rows.append({"id": index, "data": number, "g": group, "priority": priority})
            self.ids.append(index)
        del self.rows[: -self.size]

    def pick(self, pick):
        return self.ids[-1 - pick % min(len(self.ids), self.size + 2)]

    @rule(chosen=st.lists(picks, max_size=8))
    def delete(self, chosen):
        ids = [self.pick(pick) for pick in chosen]
        self.buffer.delete(ids)
        self.rows = [row for row in self.rows if row["id"] not in ids]

    @rule(pick=picks, group=groups)
    def update(self, pick, group):
        index, number = self.pick(pick), next(self.numbers)
        found = [row for row in self.rows if row["id"] == index]
        meta = {"g": group, "priority": found[0]["priority"] if found else 0}
        assert self.buffer.update(index, number, meta) is bool(found)
        for row in found:
            row.update(data=number, g=group)

    @rule(how=st.sampled_from(["view", "import", "pickle", "clear"]))
    def change_buffer(self, how):
        if how == "view":
            self.buffer = self.buffer.view()
        elif how == "pickle":
            self.buffer, self.prioritized = pickle.loads(
                pickle.dumps((self.buffer, self.prioritized))
            )
        elif how == "clear":
            self.buffer.clear()
            self.rows = []
        else:
            exported = self.buffer.export_data()
            self.adopt(DequeBuffer(self.size))
            self.buffer.import_data(exported)
            for row, record in zip(self.rows, self.buffer, strict=True):
                row["id"] = record.index
                self.ids.append(record.index)

    def draw(self, population, size, replace, **options):
        if population >= (1 if replace else size):
            result = self.buffer.sample(size, replace=replace, **options)
            assert len(result) == size
            return data(result)
        with pytest.raises(NotEnoughData, match=r"^There are less than"):
            self.buffer.sample(size, replace=replace, **options)
        return []

    @rule(size=sizes, replace=st.booleans(), within=ranges, window=st.none() | sizes)
    def sample(self, size, replace, within, window):
        left = [row["data"] for row in self.rows[within or slice(None)]]
        if window:
            left = [left[start : start + window] for start in range(len(left))]
        for item in self.draw(len(left), size, replace, sample_range=within, rolling_window=window):
            assert item in left
            if not replace:
                left.remove(item)

    @rule(size=st.integers(1, 3), replace=st.booleans(), within=ranges, length=st.none() | sizes)
    def sample_groups(self, size, replace, within, length):
        members = defaultdict(list)
        for row in self.rows[within or slice(None)]:
            members[row["g"]].append(row["data"])
        left = [group for group in members.values() if len(group) >= (length or 1)]
        options = {"groupby": "g", "sample_range": within, "unroll_len": length}
        for run in self.draw(len(left), size, replace, **options):
            [group] = [group for group in left if run[0] in group]
            assert run == (group[group.index(run[0]) :][:length] if length else group)
            assert len(run) == (length or len(group))
            if not replace:
                left.remove(group)

    @precondition(lambda self: any(row["priority"] for row in self.rows))
    @rule()
    def sample_by_priority(self):
        # With whole masses and slices of mass 1, each record is drawn `priority` times exactly.
        priorities = {row["data"]: row["priority"] for row in self.rows if row["priority"]}
        result = self.prioritized.sample(sum(priorities.values()))
        assert sorted(data(result)) == sorted(n for n, p in priorities.items() for _ in range(p))
        for record in result:
            weight = min(priorities.values()) / priorities[record.data]
            assert record.meta["priority_IS"] == pytest.approx(weight)

    @invariant()
    def holds_the_same_records(self):
        buffer, expected = self.buffer, [row["data"] for row in self.rows]
        count, ids = len(expected), [row["id"] for row in self.rows]
        assert len(buffer) == buffer.count() == len(buffer.indices) == count
        assert data(buffer) == expected
        assert data(buffer[at] for at in range(-count, count)) == expected * 2
        assert [buffer.indices.get(index) for index in ids] == list(range(count))
        assert [index for index in self.ids if buffer.indices.has(index)] == ids
        if ids:
            assert data(buffer.sample(indices=ids[::-1])) == expected[::-1]
        for column in buffer.meta_index.values():
            assert column == [row["g"] for row in self.rows]


TestAgainstAList = Machine.TestCase
TestAgainstAList.settings = settings(max_examples=100, stateful_step_count=40)


def test_positions_stay_right_through_many_scattered_deletes():
    buffer, ids = DequeBuffer(700), []
    for step in range(8000):
        ids = [*ids[-699:], buffer.push(step).index]
        if random.random() < 0.4:
            buffer.delete(ids.pop(random.randrange(len(ids))))
        if step % 100 == 0:
            assert [buffer[at].index for at in range(len(buffer))] == ids
            assert [buffer.indices.get(index) for index in ids] == list(range(len(ids)))
