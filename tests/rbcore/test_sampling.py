from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.stats import chisquare

from rbcore import Fifo, Lifo, MaxHeap, MinHeap, NotEnoughData, Prioritized, ReplayBuffer, Uniform
from rbcore._samplers.sumtree import SumTree
from tests.rbcore.test_snapshots import dump, parse


def prioritized(priorities, alpha=1.0):
    buffer = ReplayBuffer(len(priorities), sampler=Prioritized(alpha), seed=0)
    buffer.extend({"x": np.arange(len(priorities))}, priorities=priorities)
    return buffer


def assert_follows(drawn, masses):
    masses = np.asarray(masses, float)
    counts = np.bincount(drawn, minlength=len(masses))
    assert not counts[masses == 0].any()
    expected = masses[masses > 0] / masses.sum() * len(drawn)
    assert chisquare(counts[masses > 0], expected).pvalue > 1e-3


@pytest.mark.parametrize("kept", [1.0, 0.5, 0.01])
def test_uniform_draws_evenly_from_the_rows_that_are_left(kept):
    buffer = ReplayBuffer(20_000, seed=0)
    ids = buffer.extend({"x": np.arange(30_000)})
    held = (ids >= 10_000) & (np.random.default_rng(0).random(len(ids)) < kept)
    buffer.delete(ids[~held])
    assert_follows(buffer.sample(400_000)["x"], held)


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.parametrize("priorities", [[1, 1], [0.1, 0, 0.2, 0], [1, 9], np.arange(700) % 5])
def test_rows_are_drawn_in_proportion_to_a_power_of_their_priority(priorities, alpha):
    batch = prioritized(priorities, alpha).sample(100_000)
    assert_follows(batch["x"], np.power(priorities, alpha) * (np.array(priorities) > 0))
    assert np.isfinite(batch.weights).all()


def test_uniform_without_replacement_makes_every_pair_as_likely():
    buffer = ReplayBuffer(4, seed=0)
    buffer.extend({"x": np.arange(4)})
    pairs = [buffer.sample(2, replace=False).ids @ [4, 1] for _ in range(5000)]
    assert_follows(pairs, 1 - np.eye(4).ravel())


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_weights_follow_the_formula(beta):
    priorities = np.arange(1.0, 51)
    batch = prioritized(priorities, 0.6).sample(20, beta=beta)
    weights = (50 * priorities[batch.ids] ** 0.6 / (priorities**0.6).sum()) ** -beta
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)


@pytest.mark.parametrize(("sampler", "step"), [(Fifo(), 1), (Lifo(), -1)])
@pytest.mark.parametrize("kept", [1.0, 0.3, 0.001])
def test_ordered_samplers_go_through_the_rows_that_are_left(sampler, step, kept):
    buffer = ReplayBuffer(40_000, sampler=sampler)
    ids = buffer.extend({"x": np.arange(55_000)})
    held = (ids >= 15_000) & (np.random.default_rng(0).random(len(ids)) < kept)
    buffer.delete(ids[~held])
    expected = ids[held][::step]
    np.testing.assert_equal(buffer.sample(2 * len(expected))["x"], np.tile(expected, 2))
    np.testing.assert_equal(buffer.sample(len(expected), replace=False)["x"], expected)


@pytest.mark.parametrize(("sampler", "order"), [(Fifo(), [0, 1, 2, 3]), (Lifo(), [2, 1, 3, 0])])
def test_one_use_makes_a_queue_or_a_stack(sampler, order):
    buffer = ReplayBuffer(4, sampler=sampler, max_uses=1)
    buffer.extend({"x": [0, 1, 2]})
    first = buffer.sample(2)["x"].tolist()
    buffer.add({"x": 3})
    rest = buffer.sample(len(buffer))["x"].tolist()
    assert first + rest == order
    with pytest.raises(NotEnoughData):
        buffer.sample(1)


def test_deleting_a_row_shares_its_probability_out():
    buffer = prioritized([1, 2, 3])
    buffer.delete([1])
    assert_follows(buffer.sample(50_000).ids, [1, 0, 3])


def test_drawing_without_replacement_leaves_the_priorities_as_they_were():
    buffer = prioritized([1, 2, 3])
    assert_follows([buffer.sample(3, replace=False).ids[0] for _ in range(5000)], [1, 2, 3])


def test_new_rows_get_the_largest_priority_seen():
    buffer = prioritized([0.5, 0.1, 0.2])
    buffer.add({"x": 3})
    assert_follows(buffer.sample(50_000).ids, [0, 1, 2, 5])


def test_priority_update_for_an_overwritten_row_is_ignored():
    buffer = prioritized([1, 1])
    buffer.add({"x": 2})
    buffer.update_priorities([0], [1000])
    assert buffer.stale_updates == 1
    assert_follows(buffer.sample(50_000).ids, [0, 1, 1])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e308])
def test_a_bad_priority_names_its_row_and_changes_nothing(bad):
    buffer = prioritized([1, 1])
    with pytest.raises(ValueError, match="row 1"):
        buffer.update_priorities([0, 1], [100, bad])
    with pytest.raises(ValueError, match="row 1"):
        buffer.extend({"x": [5, 6]}, priorities=[100, bad])
    assert_follows(buffer.sample(50_000)["x"], [1, 1])


def test_the_total_stays_the_sum_of_the_leaves_after_huge_updates():
    tree = SumTree(1_000_000)
    rng = np.random.default_rng(0)
    tree.set(np.arange(1_000_000), 1)
    for _ in range(100):
        slots = rng.integers(0, 1_000_000, 256)
        tree.set(slots, rng.random(256) * 1e12)
        tree.set(slots, 1)
    assert tree.total == tree.masses.sum() == 1_000_000


def test_a_target_at_or_past_the_total_finds_a_slot_with_mass():
    tree = SumTree(100)
    tree.set([3, 70], [1, 2])
    assert tree.find([0, 0.99, 1, 3, 4]).tolist() == [3, 3, 70, 70, 70]


def test_an_empty_buffer_has_not_enough_data():
    with pytest.raises(NotEnoughData, match="holds 0"):
        ReplayBuffer(4).sample(1)


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
def test_the_seed_and_the_state_decide_the_batches(sampler):
    first, same, other = (ReplayBuffer(99, sampler=sampler, seed=seed) for seed in (1, 1, 2))
    for buffer in (first, same, other):
        buffer.extend({"x": np.arange(150)}, priorities=np.arange(150))
    assert list(first.sample(20).ids) == list(same.sample(20).ids) != list(other.sample(20).ids)
    other.clear()
    parse(dump(first), into=other)
    assert list(first.sample(20).ids) == list(other.sample(20).ids)


def test_a_large_batch_is_not_reused_while_even_a_view_of_it_lives():
    buffer = ReplayBuffer(50, seed=0)
    buffer.extend({"x": np.arange(50, dtype=np.uint8).repeat(10_000).reshape(50, -1)})
    views = [buffer.get([row] * 16)["x"][3:, ::2] for row in range(10)]
    assert [np.unique(view).tolist() for view in views] == [[row] for row in range(10)]
    del views
    for _ in range(10):
        assert buffer.sample(16)["x"].flags.writeable
        buffer.sample(16)["x"].flags.writeable = False


def test_threads_never_see_a_torn_row():
    buffer = ReplayBuffer(32, sampler=Prioritized())

    def work(number):
        ids = []
        for _ in range(100):
            ids += buffer.extend({"x": np.full((8, 50_000), number, np.uint8)}).tolist()
            batch = buffer.sample(8)
            assert (batch["x"] == batch["x"][:, :1]).all()
            buffer.update_priorities(batch.ids, np.ones(8))
        return ids

    with ThreadPoolExecutor(4) as pool:
        assert sorted(np.concatenate(list(pool.map(work, range(4))))) == list(range(3200))


@pytest.mark.parametrize(("sampler", "sign"), [(MaxHeap(), -1), (MinHeap(), 1)])
def test_a_heap_sorts_rows_and_windows_by_priority_and_age_as_the_ring_turns(sampler, sign):
    random = np.random.default_rng(0)
    buffer = ReplayBuffer(1500, sampler=sampler)
    priorities = np.zeros(0)
    for count in random.integers(100, 900, 12):
        new = random.integers(0, 5, count)
        buffer.extend({"episode": np.zeros(count, int)}, priorities=new)
        priorities = np.append(priorities, new)
        held = np.arange(len(priorities))[-1500:]
        changed = random.choice(held, 50, replace=False)
        priorities[changed] = random.integers(0, 5, 50)
        buffer.update_priorities(changed, priorities[changed])
        expected = held[np.argsort(sign * priorities[held], kind="stable")]
        batch = buffer.sample(len(held) + 3)
        assert batch.ids.tolist() == [*expected, *expected[:3]]
        assert (batch.weights == 1).all()
        windows = buffer.sample_windows(len(held) - 1, length=2, by="episode")
        assert windows.ids[:, 0].tolist() == expected[expected != held[-1]].tolist()
