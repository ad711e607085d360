"""Buffers that are pickled, copied, or inherited by a child process."""

import copy
import io
import multiprocessing
import pickle
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import rbcore
from rbcore import _snapshot
from tests.rbcore.test_bad_snapshots import seal, split
from tests.rbcore.test_snapshot_fixtures import EXAMPLES, example_closed_up
from tests.rbcore.test_snapshots import dump, parse

WAIT = 30

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
each_copier = pytest.mark.parametrize(
    "copier", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)


class Named(rbcore.TransitionBuffer):
    __slots__ = ("__dict__", "name")

    def __init__(self, name):
        super().__init__(5, n_step=3)
        self.name, self.notes = name, {"itself": self}


def numbers(**options):
    buffer = rbcore.ReplayBuffer(1000, **options)
    buffer.extend({"n": np.arange(1000)})
    return buffer


def draw(buffer):
    return tuple(buffer.sample(16).ids.tolist())


@each_copier
@pytest.mark.parametrize("example", [*EXAMPLES.values(), example_closed_up, numbers])
def test_a_copy_has_the_same_state_and_its_own_rows(copier, example):
    buffer = example()
    before, copied = dump(buffer), copier(buffer)
    assert (type(copied), dump(copied)) == (type(buffer), before)
    copied.clear()
    assert dump(buffer) == before


@each_copier
def test_a_subclass_keeps_its_attributes(copier):
    copied = copier(Named("jobs"))
    assert (type(copied), copied.name, copied.n_step) == (Named, "jobs", 3)
    assert copied.notes["itself"] is copied


def test_reseeding_gives_the_batches_of_a_buffer_with_that_seed():
    buffer = numbers()
    buffer.reseed(5)
    assert dump(buffer) == dump(numbers(seed=5))
    for seed, error in (-1, ValueError), (0.5, TypeError):
        with pytest.raises(error):
            buffer.reseed(seed)
    assert draw(buffer) == draw(numbers(seed=5))
    buffer.reseed(None)
    header, body = split(dump(buffer))
    assert (header["unseeded"], dump(buffer)[8]) == (True, 1)
    with pytest.raises(rbcore.SnapshotError, match="unseeded"):
        parse(seal(header | {"unseeded": 0}, body))


def report(pipe, function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        result = function(*args)
    pipe.send((result, [str(warning.message) for warning in caught]))


def in_child(method, function, *args):
    """Return what a call gives in a child process, and its warnings."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=report, args=(theirs, function, *args))
    with ours, theirs:
        child.start()
        try:
            assert ours.poll(WAIT), "the child hangs"
            return ours.recv()
        finally:
            child.kill()
            child.join()


def draw_from_each(unseeded, loaded, seeded, reseeded, ordered):
    reseeded.reseed(2)
    return [draw(buffer) for buffer in (unseeded, loaded, seeded, seeded, reseeded, ordered)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_reseeds_an_unseeded_buffer_and_warns_once_of_a_seeded_one(method):
    buffers = [numbers(), parse(dump(numbers())), numbers(seed=1), numbers(seed=1)]
    buffers.append(numbers(seed=1, sampler=rbcore.Fifo()))
    batches, (warning,) = in_child(method, draw_from_each, *buffers)
    same = [ours == theirs for ours, theirs in zip(draw_from_each(*buffers), batches, strict=True)]
    assert same == [False, False, True, True, True, True]
    assert "reseed" in warning


def test_a_child_that_is_forked_during_a_save_can_change_and_save_its_buffer():
    def use(buffer):
        buffer.extend({"x": np.ones((10_000, 1000), np.uint8)})  # more than a freeze could spare
        return len(parse(dump(buffer)))

    class Stalled(io.BytesIO):
        def write(self, data):
            writing.set()
            forked.wait(WAIT)
            return super().write(data)

    buffer = rbcore.ReplayBuffer(10_000)
    buffer.extend({"x": np.zeros((10_000, 1000), np.uint8)})
    writing, forked, file = threading.Event(), threading.Event(), Stalled()
    thread = threading.Thread(target=_snapshot.write, args=(buffer, file))
    thread.start()
    try:
        assert writing.wait(WAIT)
        assert in_child("fork", use, buffer) == (10_000, [])
    finally:
        forked.set()
        thread.join()
    assert file.getvalue() == dump(buffer)


def test_a_child_gets_whole_rows_from_a_buffer_that_another_thread_keeps_locked():
    def write():
        while not done.is_set():
            for columns in batches:
                buffer.extend(columns)

    def count_values(buffer):
        return len(np.unique(buffer.sample(100, replace=False)["x"][:, ::1000]))

    buffer, done = rbcore.ReplayBuffer(100), threading.Event()
    batches = [{"x": np.full((100, 100_000), value, np.uint8)} for value in (1, 2)]
    buffer.extend(batches[0])
    thread = threading.Thread(target=write)
    thread.start()
    try:
        assert [in_child("fork", count_values, buffer) for _ in range(10)] == [(1, [])] * 10
    finally:
        done.set()
        thread.join()


LOADER = """
import numpy as np, rbcore, torch

class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (buffer.sample(16).ids for _ in range(50))

buffer = rbcore.ReplayBuffer(1000)
buffer.extend({"n": np.arange(1000)})
loader = torch.utils.data.DataLoader(
    Batches(), batch_size=None, num_workers=2, multiprocessing_context="fork"
)
batches = [tuple(batch.tolist()) for _ in range(3) for batch in loader]
print(len(set(batches)), "of", len(batches))
"""


def test_a_data_loaders_workers_draw_distinct_batches_in_every_epoch():
    command = [sys.executable, "-c", LOADER]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout == "300 of 300\n", result.stderr
