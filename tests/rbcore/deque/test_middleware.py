import json

import numpy as np
import pytest
import torch

from rbcore import BufferedData, DequeBuffer
from rbcore.middleware import (
    PriorityExperienceReplay,
    clone_object,
    group_sample,
    padding,
    sample_range_view,
    staleness_check,
    use_time_check,
)
from tests.rbcore.deque.records import assert_drawn_in_proportion, data, filled

COLLECTED = "train_iter_data_collected"


def prioritized(priorities, size=10, **options):
    buffer = DequeBuffer(size)
    middleware = PriorityExperienceReplay(buffer, size, **options)
    buffer.use(middleware)
    for number, priority in enumerate(priorities):
        buffer.push(number, meta={"priority": priority, COLLECTED: number})
    return buffer, middleware


def test_clone_object_copies_both_ways():
    buffer, value = DequeBuffer(1).use(clone_object()), [1]
    index = buffer.push(value).index
    value.append(2)
    buffer.sample(1)[0].data.append(3)
    assert data(buffer) == [[1]]
    buffer.update(index, data=value)
    value.append(4)
    assert data(buffer) == [[1, 2]]


@pytest.mark.parametrize("max_use", [1, 2])
@pytest.mark.parametrize("options", [{}, {"groupby": "g"}])
def test_record_goes_with_its_last_use(max_use, options):
    buffer, _ = filled(3)
    buffer.use(use_time_check(buffer, max_use))
    for _ in range(max_use):
        assert len(buffer.sample(3, **options)) == 3
    with pytest.raises(ValueError, match=r"^There are less than"):
        buffer.sample(1)


def test_use_count_covers_repeats_and_copies_but_not_blanks():
    buffer, _ = filled(3)
    buffer.use(use_time_check(buffer, 3)).use(clone_object()).use(padding("none"))
    buffer.sample(3, rolling_window=3)
    assert [(record.data, record.meta["use_count"]) for record in buffer] == [(0, 1), (1, 2)]


def test_staleness_above_the_limit_is_deleted_before_sampling():
    buffer = DequeBuffer(10)
    buffer.use(staleness_check(buffer, 10))
    with pytest.raises(AssertionError, match="keyword"):
        buffer.push(0, {COLLECTED: 0})
    for number in range(3):
        buffer.push(number, meta={COLLECTED: number})
    assert len(buffer.sample(10, 3)) == 3
    assert sorted(data(buffer.sample(size=2, train_iter_sample_data=11))) == [1, 2]
    assert [record.meta["staleness"] for record in buffer] == [10, 9]


def test_padding_extends_short_lists_only():
    buffer, _ = filled(4, lambda i: i == 0)
    copies, blanks = buffer.view().use(padding()), buffer.view().use(padding("none"))
    short, long = sorted(copies.sample(2, groupby="g"), key=data)
    assert (data(short), data(long)) == ([0, 0, 0], [1, 2, 3])
    assert short[1].meta is not short[0].meta
    short, _ = sorted(blanks.sample(2, groupby="g"), key=lambda group: group[0].data)
    assert short[1:] == [BufferedData(None, None, None)] * 2
    assert sorted(data(copies.sample(4))) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="policy"):
        padding("zeros")


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ((2,), [(0, 1), (1, 2)]),
        ((5,), [(0, 1, 2)]),
        ((2, True, False), [(0, 1), (1, 2), (2,)]),
        ((2, False), [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]),
    ],
)
def test_group_sample_cuts_each_group(options, runs):
    buffer = filled(3, lambda i: 0)[0].use(group_sample(*options))
    assert set(map(tuple, data(buffer.sample(200, groupby="g", replace=True)))) == set(runs)


def test_group_sample_refuses_flat_samples_and_small_unordered_groups():
    buffer = filled(3)[0].use(group_sample(2, ordered_in_group=False))
    with pytest.raises(TypeError, match="groupby"):
        buffer.sample(1)
    with pytest.raises(ValueError, match=r"^There are less than"):
        buffer.sample(1, groupby="g")


def test_sample_range_view_counts_from_capacity_and_keeps_keywords():
    buffer, _ = filled(7)
    buffer.use(sample_range_view(buffer, start=-5, end=-2))
    assert set(data(buffer.sample(size=50, replace=True, sample_range=slice(1)))) == {5, 6}
    with pytest.raises(AssertionError):
        sample_range_view(buffer)


@pytest.mark.parametrize("within", [None, slice(1, None)])
def test_draws_follow_priority_to_the_power_alpha(within):
    priorities = [50, 50, 1, 0, 2, 4, 9]
    buffer, _ = prioritized(priorities, size=5)
    draws = [buffer.sample(1, sample_range=within)[0].data for _ in range(3000)]
    held = [4, 5, 6] if within else [2, 4, 5, 6]
    assert_drawn_in_proportion(draws, {number: priorities[number] ** 0.6 for number in held})


def test_weights_match_the_formula_while_beta_rises_to_one():
    priorities = np.random.uniform(0.1, 5, 3000)
    buffer, _ = prioritized(priorities, size=2000, IS_weight_anneal_train_iter=2)
    for beta in (0.4, 0.7, 1, 1):
        for record in buffer.sample(50):
            weight = (priorities[1000:].min() / priorities[record.data]) ** (0.6 * beta)
            assert record.meta["priority_IS"] == pytest.approx(weight)


def test_weights_can_be_turned_off():
    assert "priority_IS" not in prioritized([1], IS_weight=False)[0].sample(1)[0].meta


def test_only_updates_raise_the_default_priority_and_clear_resets_it():
    buffer, _ = prioritized([5], size=2)
    record = buffer.push("a")
    assert record.meta == {"priority": 1, "priority_idx": 1}
    assert buffer.update(record.index, None, record.meta | {"priority": torch.tensor([3])}) is None
    assert buffer.push("b").meta == {"priority": 3 + 1e-5, "priority_idx": 0}
    buffer.clear()
    assert buffer.sample(1, ignore_insufficient=True) == []
    assert buffer.push("c").meta == {"priority": 1, "priority_idx": 0}


def test_update_of_a_dropped_record_leaves_its_slots_new_owner_alone():
    buffer, middleware = prioritized([1], size=1)
    old, new = buffer[0], buffer.push("new")
    buffer.update(old.index, old.data, old.meta | {"priority": 9})
    assert middleware.state_dict()["masses"] == {new.index: 1}


def test_prioritized_sampling_works_after_deletes():
    buffer, _ = prioritized([1] * 4, size=4)
    buffer.delete(buffer[1].index)
    buffer.delete([buffer[1].index, "unknown"])
    buffer.push(4)
    assert sorted(data(buffer.sample(3))) == [0, 3, 4]


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, "1", None, np.ones(2), torch.ones(2)], ids=str)
def test_bad_priority_changes_nothing(bad):
    buffer, middleware = prioritized([2], size=1)
    before = middleware.state_dict()
    with pytest.raises(ValueError, match="priority must be"):
        buffer.push("X", {"priority": bad})
    with pytest.raises(AssertionError, match="priority must be"):
        buffer.update(buffer[0].index, "X", {"priority": bad, "priority_idx": 0})
    with pytest.raises(KeyError, match="priority_idx"):
        buffer.update(buffer[0].index, "X", {"priority": 1})
    assert (data(buffer), middleware.state_dict()) == ([0], before)


@pytest.mark.parametrize("order", [1, -1])
def test_priority_combines_with_deleting_middleware_in_either_order(order):
    buffer, middleware = prioritized([1] * 6)
    buffer.middleware[:] = [middleware, use_time_check(buffer, 1), staleness_check(buffer, 2)][
        ::order
    ]
    result = buffer.sample(size=3, train_iter_sample_data=5)
    assert [(r.data, r.meta["priority_IS"]) for r in result] == [(3, 1), (4, 1), (5, 1)]
    assert len(buffer) == 0


def test_state_restores_masses_onto_imported_records():
    buffer, middleware = prioritized([1, 2, 3, 4], size=3)
    buffer.update(buffer[0].index, None, buffer[0].meta | {"priority": 7})
    buffer.sample(1)
    state = json.loads(json.dumps(middleware.state_dict()))
    other, restored = prioritized([], size=3)
    other.import_data((record.data, None) for record in buffer)
    restored.load_state_dict(state)
    ids = [record.index for record in other]
    assert restored.state_dict() == state | {
        "masses": dict(zip(ids, state["masses"].values(), strict=True))
    }
    with pytest.raises(ValueError, match="3 records"):
        prioritized([1])[1].load_state_dict(state)
    with pytest.raises(ValueError, match="version"):
        restored.load_state_dict(state | {"version": 2})


def test_first_version_of_the_state_loads():
    _, middleware = prioritized([1])
    state = {"version": 1, "max_priority": 2, "IS_weight_power_factor": 0.5, "masses": {"a": 3}}
    middleware.load_state_dict(state)
    assert list(middleware.state_dict()["masses"].values()) == [3]
