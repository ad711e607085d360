"""What the service relies on. test_against_oracles.py checks drawing in two steps."""

import json

import numpy as np
import pytest

import rbcore
from rbcore._core import weigh
from rbcore._rows.checker import Checker
from tests.rbcore.test_snapshots import dump, example_rows, example_steps, step


def test_a_checker_changes_nothing_and_learns_the_schema_from_its_buffer():
    buffer = rbcore.ReplayBuffer(4)
    checker = buffer._core.checker
    assert checker.infer({"x": np.zeros((0, 2))}, None, None, False) is None
    assert checker.infer({"x": 1.5}, None, None, True) == {"x": ("float32", ())}
    assert len(checker.rows({"x": [1, 2]})) == 2
    assert checker.columns({"x": [1]}, 1) == {}
    assert not checker.has_schema
    buffer.add({"y": 1})
    with pytest.raises(rbcore.SchemaError, match="'x' is unknown"):
        checker.row({"x": 1})


@pytest.mark.parametrize(
    ("public", "checked"),
    [
        (lambda b: b.add({"obs": 1}), lambda c: c.row({"obs": 1})),
        (lambda b: b.add(step(1, 2), priority=-1), lambda c: c.row(step(1, 2), -1)),
        (lambda b: b.add(step(1, 2), stream=0.5), lambda c: c.row(step(1, 2), None, 0.5)),
        (lambda b: b.extend([1]), lambda c: c.rows([1])),
        (lambda b: b.delete([0.5]), lambda c: c.ids([0.5])),
        (lambda b: b.update_priorities([1], [1, 2]), lambda c: c.priorities([1, 2], 1)),
        (lambda b: b.update([1], {"action": [0.5]}), lambda c: c.columns({"action": [0.5]}, 1)),
        (lambda b: b.update([1], {"truncated": [0]}), lambda c: c.columns({"truncated": [0]}, 1)),
    ],
)
def test_a_checker_without_a_buffer_refuses_in_the_buffers_words(public, checked):
    buffer = example_steps()
    checker = Checker(json.loads(json.dumps(buffer._core.description())))
    with pytest.raises((TypeError, ValueError)) as expected:
        public(buffer)
    with pytest.raises(expected.type) as found:
        checked(checker)
    assert str(found.value) == str(expected.value)


def test_checked_values_are_copies_and_changes_leave_them_as_they_were():
    public, core = example_rows(), (applied := example_rows())._core
    given = np.array([8, 0, 6]), np.array([2.0, 3, 4]), np.ones((3, 2), np.float32)
    public.update_priorities(given[0], given[1])
    public.update(given[0], {"inner": {"y": given[2]}})
    public.delete(given[0][:2])
    ids, priorities = core.checker.ids(given[0]), core.checker.priorities(given[1], 3)
    columns = core.checker.columns({"inner": {"y": given[2]}}, 3)
    for array in given:
        array.fill(7)
    core.set_priorities(ids, priorities)
    core.update(ids, columns)
    core.delete(ids[:2])
    assert dump(applied) == dump(public)
    assert (ids.tolist(), priorities.tolist(), list(columns)) == ([8, 0, 6], [2, 3, 4], ["inner"])


def test_row_sizes_count_a_frame_once_in_the_buffer_and_each_stack_in_a_batch():
    core = rbcore.TransitionBuffer(4, frame_stack=3, schema={"obs": ("uint8", (100,))})._core
    assert (core.stored_row_bytes, core.batch_row_bytes) == (100 + 6, 600 + 6 + 4)
    assert rbcore.TransitionBuffer(4)._core.batch_row_bytes == 0


@pytest.mark.parametrize(("beta", "weights"), [(0.5, [0.5, 0, 1]), (0, [1, 0, 1])])
def test_an_infinite_mass_has_no_weight(beta, weights):
    assert weigh([4, np.inf, 1], beta).tolist() == weights


@pytest.mark.parametrize("kind", [rbcore.ReplayBuffer, rbcore.TransitionBuffer])
@pytest.mark.parametrize(("start", "stop"), [(0, 9), (0, 0), (0, 4), (2, 7), (8, 9)])
@pytest.mark.parametrize("priorities", [None, np.arange(9.0)])
def test_packed_rows_are_read_back_as_the_same_rows(kind, start, stop, priorities):
    n = np.arange(9)
    columns = {"obs": n, "next_obs": n + 2, "action": n, "reward": n / 2}
    columns |= {"terminated": n == 3, "truncated": n == 4}
    schema = kind(1)._core.checker.infer(columns, None, None, False)

    def filled(rows, start, stop):
        buffer = kind(20, sampler=rbcore.Prioritized(), schema=schema, seed=0)
        buffer._core.insert(rows, 1, start, stop)
        return dump(buffer)

    checker = kind(1, schema=schema)._core.checker
    given = checker.rows(columns, priorities, n % 2 if kind is rbcore.TransitionBuffer else None)
    whole = checker.pack(given, 0, 9)
    for rows in given, checker.chunk(whole):
        chunk = checker.pack(rows, start, stop)
        assert filled(checker.chunk(chunk), 0, stop - start) == filled(given, start, stop)
        if kind is rbcore.TransitionBuffer:
            assert len(chunk[4]) == stop - start + min(2, stop - start)
    assert np.shares_memory(chunk[2], whole[2]) == (start < stop)
    with pytest.raises(ValueError, match="not among these 9"):
        checker.pack(given, 0, 10)


@pytest.mark.parametrize("max_uses", [None, 5])
def test_groups_with_too_many_rows_are_refused_and_change_nothing(max_uses):
    buffer = rbcore.ReplayBuffer(30, max_uses=max_uses, seed=0)
    buffer.extend({"g": np.arange(30) // 10})
    before = dump(buffer)
    for count, replace, most in (3, False, 29), (3, True, 29), (100, True, 50):
        with pytest.raises(OverflowError, match=f"more than {most} rows"):
            buffer._core.sample_groups(count, "g", replace, most)
    assert dump(buffer) == before
    assert len(buffer._core.sample_groups(3, "g", False, 30)) == 3


def test_an_index_can_be_built_ahead_of_its_first_draw():
    buffer = rbcore.ReplayBuffer(60_000, seed=0)
    core = buffer._core
    assert core.is_indexed("g", 2, False)
    buffer.extend({"g": np.arange(10) // 3})
    assert core.is_indexed("g", 2, False)
    buffer.extend({"g": np.arange(10, 60_000) // 3})
    for length, pad in (3, False), (0, False), (3, True):
        assert not core.is_indexed("g", length, pad)
        core.build_index("g", length, pad)
        assert core.is_indexed(("g",), length, pad)
    windows = buffer.sample_windows(20_000, length=3, by="g", replace=False)
    assert np.sort(windows.ids, axis=None).tolist() == list(range(60_000))
