import copy
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rbcore import Buffer, BufferedData, DequeBuffer, apply_middleware
from rbcore._objects.series import Series
from rbcore.middleware import PriorityExperienceReplay, use_time_check
from rbcore.utils import FastCopy, fastcopy
from tests.rbcore.deque.records import assert_drawn_in_proportion, data, filled


def test_update_after_a_delete_hits_the_right_record():
    buffer, ids = filled(5)
    buffer.delete(ids[0])
    buffer.update(buffer.push("new").index, "X")
    assert data(buffer) == [1, 2, 3, 4, "X"]


def test_deleted_group_is_not_drawn():
    buffer, ids = filled(2)
    buffer.sample(1, groupby="g")
    buffer.delete(ids[0])
    assert data(buffer.sample(20, groupby="g", replace=True)) == [[1]] * 20


def test_groups_repeat_with_replacement():
    groups = data(filled(4, lambda i: i % 2)[0].sample(5, groupby="g", replace=True))
    assert len(groups) == 5
    assert all(group in ([0, 2], [1, 3]) for group in groups)


def test_too_few_windows_can_be_ignored_with_a_warning(caplog):
    assert filled(2)[0].sample(3, rolling_window=2, ignore_insufficient=True) == []
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_range_narrows_the_groups():
    buffer, _ = filled(10, lambda i: i // 2)
    for _ in range(20):
        assert data(buffer.sample(1, groupby="g", sample_range=slice(0, 2))) == [[0, 1]]


def test_negative_range_counts_from_the_newest():
    assert sorted(data(filled(10)[0].sample(3, sample_range=slice(-3, None)))) == [7, 8, 9]


@pytest.mark.parametrize("make_view", [DequeBuffer.view, copy.copy])
def test_view_shares_the_records_and_has_no_middleware(make_view):
    buffer, _ = filled(3)
    view = make_view(buffer.use(lambda *args, **kwargs: None))
    view.update(view.push("new").index, "X")
    assert data(buffer) == [0, 1, 2, "X"]


def test_id_given_twice_deletes_one_record():
    buffer, ids = filled(3)
    buffer.delete([ids[0], ids[0]])
    assert data(buffer) == [1, 2]


def test_export_imports_as_a_copy_past_the_middleware():
    buffer, other = filled(3)[0], DequeBuffer(10).use(lambda *args, **kwargs: None)
    other.import_data(buffer.export_data())
    assert [(r.data, r.meta) for r in other] == [(r.data, r.meta) for r in buffer]
    assert other[0].meta is not buffer[0].meta


def test_records_are_references_until_they_repeat():
    buffer, value, meta = DequeBuffer(1), {"a": [1]}, {}
    record = buffer.push(value, meta)
    assert re.fullmatch("[0-9a-f]{32}", record.index)
    assert record.data is value
    assert record.meta is meta
    for first, second in (
        buffer.sample(2, replace=True),
        buffer.sample(indices=np.array([record.index] * 2)),
        [window[0] for window in buffer.sample(2, replace=True, rolling_window=3)],
    ):
        assert first is record is buffer.get_by_index(record.index)
        assert second == record
        assert second.data["a"] is not value["a"]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda b, k: b.sample(), AssertionError),
        (lambda b, k: b.sample(0, []), AssertionError),
        (lambda b, k: b.sample(1, k), AssertionError),
        (lambda b, k: b.sample(indices=k, groupby="g"), AssertionError),
        (lambda b, k: b.sample(indices=k, rolling_window=2), AssertionError),
        (lambda b, k: b.sample(1, groupby="g", rolling_window=2), AssertionError),
        (lambda b, k: b.sample(1, unroll_len=2), AssertionError),
        (lambda b, k: b.sample(-1), ValueError),
        (lambda b, k: b.sample(4, groupby="g", ignore_insufficient=True), ValueError),
        (lambda b, k: b.sample(indices=["unknown"]), KeyError),
        (lambda b, k: b.sample(indices=k, sample_range=slice(1)), KeyError),
        (lambda b, k: b.sample(1, groupby="other"), KeyError),
        (lambda b, k: DequeBuffer(1).sample(1, replace=True), IndexError),
        (lambda b, k: b[3], IndexError),
        (lambda b, k: b.push(1, "meta"), TypeError),
        (lambda b, k: b.push(1, {"g": []}), TypeError),
        (lambda b, k: b.update(k[0], "X", {"g": []}), TypeError),
        (lambda b, k: b.delete([k[0], []]), TypeError),
        (lambda b, k: b.import_data([(1, {}), 2]), TypeError),
        (lambda b, k: b.import_data([(1, {}), (2, {"g": []})]), TypeError),
        (lambda b, k: b.batch_update(k), NotImplementedError),
    ],
)
def test_bad_call_raises_and_changes_nothing(call, error):
    buffer, ids = filled(3, size=3)
    buffer.sample(1, groupby="g")
    with pytest.raises(error):
        call(buffer, ids)
    assert buffer.export_data() == [BufferedData(i, ids[i], {"g": i}) for i in range(3)]


def test_record_whose_meta_was_edited_in_place_leaves_its_old_group():
    buffer, _ = filled(4, lambda i: i % 2)
    buffer.sample(1, groupby="g")
    buffer[0].meta["g"] = 1
    assert sorted(data(buffer.sample(2, groupby="g"))) == [[0, 1, 3], [2]]


def test_list_assigned_to_meta_index_follows_the_records():
    buffer, labels = DequeBuffer(3), []
    buffer.meta_index = {"label": labels}
    ids = [buffer.push(i, {"label": i}).index for i in range(4)]
    buffer.delete(ids[2])
    buffer.update(ids[3], meta={})
    assert buffer.meta_index["label"] is labels
    assert labels == [1, None]


def test_first_middleware_is_outermost_and_sees_arguments_as_spelled():
    seen = []

    def spy(name):
        def middleware(action, chain, *args, **kwargs):
            seen.append((name, action, args, kwargs))
            return chain(*args, **kwargs)

        return middleware

    DequeBuffer(1).use(spy("a")).use(spy("b")).push(1, meta={})
    assert seen == [(name, "push", (1,), {"meta": {}}) for name in "ab"]


def test_own_buffer_class_takes_middleware():
    class ListBuffer(Buffer):
        push = update = count = clear = get = None

        @apply_middleware("sample")
        def sample(self):
            return list(records)

        def delete(self, indices):
            records[:] = [record for record in records if record.index not in indices]

    records, buffer = [BufferedData(1, "a", {})], ListBuffer()
    buffer.use(use_time_check(buffer, 2))
    assert [data(buffer.sample()) for _ in range(3)] == [[1], [1], []]


def test_buffer_is_a_dataset():
    batches = DataLoader(filled(10)[0], batch_size=6, shuffle=True, collate_fn=data)
    assert sorted(number for batch in batches for number in batch) == list(range(10))


def test_fastcopy_copies_exact_types_and_shares_the_rest():
    class Subclass(dict):
        pass

    copied, shared = [{}, [], np.ones(1), torch.ones(1)], [([],), Subclass(), {1}]
    record = BufferedData(copied + shared, "id", {})
    result = fastcopy.copy(record)
    assert isinstance(fastcopy, FastCopy)
    assert result == record
    assert [a is b for a, b in zip(result.data, record.data, strict=True)] == [0] * 4 + [1] * 3
    result.data[2][0] = result.data[3][0] = 5
    assert copied[2] == copied[3].item() == 1


def test_every_import_path_works_without_loading_torch():
    program = """
import importlib, sys
from rbcore.buffer import Buffer, BufferedData, apply_middleware
from rbcore.utils import fastcopy
from rbcore import middleware
for name in middleware.__all__:
    module = "priority" if name == "PriorityExperienceReplay" else name
    found = getattr(importlib.import_module(f"rbcore.middleware.{module}"), name)
    assert found is getattr(middleware, name)
fastcopy.copy([object()])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_threads_use_each_record_exactly_once():
    buffer = DequeBuffer(10_000)
    buffer.use(use_time_check(buffer, 1))

    def work(first):
        view, drawn = buffer.view(), []
        for number in range(first, first + 1000):
            view.push(number)
            drawn += data(buffer.sample(1))
        return drawn

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            drawn = [number for part in pool.map(work, range(0, 4000, 1000)) for number in part]
    finally:
        sys.setswitchinterval(interval)
    assert sorted(drawn) == list(range(4000))


def test_everyday_calls_read_few_records(monkeypatch):
    buffer, ids = filled(2000, lambda i: i % 2, size=2000)
    buffer.sample(1, groupby="g")
    layered = buffer.view()
    layered.use(use_time_check(layered, 1)).use(PriorityExperienceReplay(layered))
    take = Series.take

    def take_few(self, positions):
        records = take(self, positions)
        assert len(records) <= 8
        return records

    monkeypatch.setattr(Series, "all", lambda self: pytest.fail("scanned"))
    monkeypatch.setattr(Series, "take", take_few)
    buffer.push(0, {"g": 0})
    buffer.delete(ids[500])
    buffer.update(ids[600], 1, {"g": 0})
    assert buffer.sample(indices=[ids[1001]]) == [buffer[999]]
    for options in (
        {},
        {"sample_range": slice(5, -5)},
        {"rolling_window": 8},
        {"groupby": "g", "unroll_len": 8},
    ):
        assert len(buffer.sample(2, **options)) == 2
    assert len(layered.sample(8)) == 8


@pytest.mark.parametrize("holes", [[], [31, 32, 40, 57]])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 3},
        {"size": 12},
        {"size": 3, "replace": True},
        {"size": 3, "sample_range": slice(2, -3)},
        {"size": 3, "rolling_window": 4},
        {"size": 3, "groupby": "g"},
    ],
    ids=str,
)
def test_sampling_is_uniform(options, holes):
    buffer, ids = filled(60, lambda i: int(i**2 / 400), size=35)
    buffer.delete([ids[hole] for hole in holes])
    held = buffer.export_data()[options.get("sample_range", slice(None))]
    if "groupby" in options:
        held = {record.meta["g"]: record for record in reversed(held)}.values()
    draws = [np.ravel(item)[0] for _ in range(1500) for item in data(buffer.sample(**options))]
    assert_drawn_in_proportion(draws, dict.fromkeys(data(held), 1))


@pytest.mark.parametrize(
    ("sliced", "shares"), [(False, dict.fromkeys(range(7), 1)), (True, {0: 4, 4: 4, 6: 2})]
)
def test_unrolled_runs_start_where_they_should(sliced, shares):
    buffer, _ = filled(10, lambda i: 0, sliced=sliced)
    runs = data(buffer.view().sample(3000, groupby="g", unroll_len=4, replace=True))
    assert all(run == list(range(run[0], run[0] + 4)) for run in runs)
    assert_drawn_in_proportion([run[0] for run in runs], shares)
