"""A forked child's copy of a `DequeBuffer` neither hangs nor repeats its parent's draws."""

import multiprocessing
import threading

import numpy as np
import pytest

from rbcore import DequeBuffer
from rbcore._objects import fork_lock
from rbcore.middleware import PriorityExperienceReplay
from tests.waiting import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_a_child(function):
    def answer():
        try:
            writer.send(function())
        except RuntimeError as error:
            writer.send(str(error))

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=answer)
    child.start()
    with reader, writer:
        try:
            assert reader.poll(PATIENCE)
            return reader.recv()
        finally:
            child.kill()
            child.join()


def filled(*, prioritized):
    buffer = DequeBuffer(1000)
    if prioritized:
        buffer.use(PriorityExperienceReplay(buffer))
    for number in range(1000):
        buffer.push(number)
    return buffer


def draw(buffer):
    return tuple(record.data for record in buffer.sample(16))


@pytest.fixture
def unseeded_numpy():
    old = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937())
    yield
    np.random.set_bit_generator(old)


@pytest.mark.usefixtures("unseeded_numpy")
@pytest.mark.parametrize("prioritized", [False, True])
def test_children_draw_differently(prioritized):
    buffer = filled(prioritized=prioritized)
    assert len({*(in_a_child(lambda: draw(buffer)) for _ in range(3)), draw(buffer)}) == 4


def test_a_child_that_seeds_numpy_gets_that_seeds_draws():
    buffer = filled(prioritized=True)

    def seeded():
        np.random.seed(5)
        return draw(buffer)

    assert in_a_child(seeded) == seeded()


def test_a_child_gets_a_whole_buffer_while_another_thread_writes(monkeypatch):
    monkeypatch.setattr(fork_lock, "_PATIENCE_SECONDS", PATIENCE)
    buffer, done = filled(prioritized=True), threading.Event()

    def write():
        while not done.is_set():
            buffer.push(0)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        sizes = [in_a_child(lambda: (len(buffer), len(draw(buffer)))) for _ in range(10)]
    finally:
        done.set()
        writer.join()
    assert sizes == [(1000, 16)] * 10


def test_a_copy_made_in_a_call_that_does_not_end_raises(monkeypatch):
    monkeypatch.setattr(fork_lock, "_PATIENCE_SECONDS", 0.01)
    inside, forked = threading.Event(), threading.Event()

    def stall(action, chain, *args):
        inside.set()
        forked.wait(PATIENCE)
        return chain(*args)

    buffer, other = DequeBuffer(10).use(stall), filled(prioritized=False)
    writer = threading.Thread(target=buffer.push, args=(0,))
    writer.start()
    inside.wait(PATIENCE)
    answers = in_a_child(buffer.count), in_a_child(other.count)
    forked.set()
    writer.join()
    assert "forked while another thread" in answers[0]
    assert (answers[1], len(buffer)) == (1000, 1)
