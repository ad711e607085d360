import numpy as np
import pytest

from rbcore import Fifo, NotEnoughData, Prioritized, ReplayBuffer, SchemaError, TransitionBuffer
from tests.rbcore.test_sampling import assert_follows


def filled(episodes, priorities=None, **options):
    buffer = ReplayBuffer(len(episodes), seed=0, **options)
    columns = {"episode": episodes, "x": np.arange(len(episodes)) + 1.0}
    buffer.extend(columns, priorities=priorities)
    return buffer


def windows(buffer, length, by="episode", **options):
    batch = buffer.sample_windows(500, length=length, by=by, **options)
    return np.unique(batch.ids, axis=0).tolist()


def test_windows_of_interleaved_episodes_never_mix_them():
    assert windows(filled([7, 8] * 3), 3) == [[0, 2, 4], [1, 3, 5]]


def test_padded_windows_end_in_zeros_under_a_mask():
    batch = filled([0, 0, 0]).sample_windows(50, length=5, by="episode", pad=True)
    assert batch["x"].shape == batch.mask.shape == batch.ids.shape == (50, 5)
    expected = [[1, 2, 3, 0, 0], [2, 3, 0, 0, 0], [3, 0, 0, 0, 0]]
    assert np.unique(batch["x"], axis=0).tolist() == expected
    np.testing.assert_equal(batch.mask, batch["x"] > 0)


def test_a_window_never_spans_a_deleted_row_but_a_group_does():
    buffer = filled([0] * 5)
    buffer.delete([2])
    assert windows(buffer, 2) == [[0, 1], [3, 4]]
    assert windows(buffer, 2, pad=True) == [[0, 1], [1, -1], [3, 4], [4, -1]]
    assert buffer.sample_groups(1, by="episode")[0].ids.tolist() == [0, 1, 3, 4]


def test_writers_that_use_the_same_value_do_not_share_a_group():
    buffer = ReplayBuffer(4, schema={"episode": "int64"})
    for owner in (0, 1, 0, 1):
        buffer._core.insert(buffer._core.checker.rows({"episode": [0]}), owner, 0, 1)
    assert windows(buffer, 2) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("alpha", [None, 0.6])
@pytest.mark.parametrize("length", [1, 4, 30])
def test_a_window_is_drawn_as_its_first_row_would_be(alpha, length):
    rng = np.random.default_rng(0)
    episodes, priorities = rng.integers(0, 10, 500), rng.integers(0, 5, 500)
    buffer = ReplayBuffer(300, sampler=alpha and Prioritized(alpha), seed=0)
    buffer.extend({"episode": episodes[:250]})
    buffer.sample_windows(1, length=length, by="episode", pad=length == 30)
    buffer.extend({"episode": episodes[250:]})
    buffer.update_priorities(np.arange(500), priorities)
    starts = [i >= 200 and (episodes[i:] == episodes[i]).sum() >= length for i in range(500)]
    masses = starts * (priorities**alpha if alpha else np.ones(500))
    batch = buffer.sample_windows(50_000, length=length, by="episode", beta=0.7)
    assert_follows(batch.ids[:, 0], masses)
    weights = (np.count_nonzero(masses) * masses[batch.ids[:, 0]] / masses.sum()) ** -0.7
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)


@pytest.mark.parametrize(("sampler", "masses"), [(None, [1, 1, 1]), (Prioritized(1), [1, 0, 3])])
def test_a_group_is_drawn_as_its_first_row_would_be_whatever_its_size(sampler, masses):
    buffer = filled([0, 1, 2, 0, 0, 0, 1], [1, 0, 3, 9, 9, 9, 9], sampler=sampler)
    groups = buffer.sample_groups(10_000, by="episode")
    assert_follows([group["episode"][0] for group in groups], masses)


def test_a_queue_of_windows_gives_each_row_once_and_a_refusal_uses_none():
    buffer = filled([0] * 7, sampler=Fifo(), max_uses=1)
    with pytest.raises(NotEnoughData, match="max_uses=1"):
        buffer.sample_windows(3, length=3, by="episode")
    assert buffer.sample_windows(2, length=3, by="episode").ids.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert len(buffer) == 1


def test_more_fields_and_lengths_than_are_indexed_stay_right():
    buffer = ReplayBuffer(100, seed=0)
    for start in (0, 70, 140):
        buffer.extend({f"by{n}": np.arange(start, start + 70) % n for n in range(1, 7)})
        for n in range(1, 7):
            for length in range(2, 12):
                assert (np.diff(windows(buffer, length, f"by{n}")) == n).all()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"by": "x"}, SchemaError, "'x'.*Use one of 'episode'"),
        ({"by": "epsiode"}, SchemaError, "'epsiode'"),
        ({"by": 0}, TypeError, "by must be"),
        ({"length": 0}, ValueError, "length"),
        ({"beta": -1}, ValueError, "beta"),
        ({"length": 3}, NotEnoughData, "windows of 3.*pad=True"),
        ({"replace": False}, NotEnoughData, "1 can be drawn"),
    ],
)
def test_a_bad_request_names_its_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        filled([0, 0]).sample_windows(2, **{"length": 2, "by": "episode", **options})


def test_an_empty_buffer_has_no_groups():
    with pytest.raises(NotEnoughData, match="holds 0"):
        ReplayBuffer(4).sample_groups(1, by="episode")


def test_a_transition_buffer_points_to_the_replay_buffer():
    with pytest.raises(TypeError, match="ReplayBuffer"):
        TransitionBuffer(4).sample_windows(1, length=2, by="episode")
