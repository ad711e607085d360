import io

import numpy as np
import pytest

from rbcore import SchemaError, TransitionBuffer, _snapshot
from tests.rbcore.test_bad_snapshots import split
from tests.rbcore.test_snapshots import dump, parse


def step(obs, next_obs, reward=1, **more):
    flags = {"terminated": False, "truncated": False}
    return {"obs": obs, "action": 0, "reward": reward, "next_obs": next_obs, **flags, **more}


def transitions(steps, **options):
    buffer = TransitionBuffer(100, **options)
    batch = buffer.get([buffer.add(row) for row in steps])
    return {name: column.tolist() for name, column in batch.items()}


def test_truncation_bootstraps_from_the_true_last_observation():
    rows = transitions([step(0, 1), step(1, 2, truncated=True), step(100, 101)], gamma=0.5)
    assert (rows["next_obs"], rows["discount"]) == ([1, 2, 101], [0.5] * 3)


@pytest.mark.parametrize(
    ("ending", "discount"), [({"truncated": True}, 0.25), ({}, 0.25), ({"terminated": True}, 0)]
)
def test_returns_stop_at_the_end_of_an_episode(ending, discount):
    rows = transitions([step(0, 1), step(1, 2, **ending), step(100, 101, 100)], n_step=3, gamma=0.5)
    assert (rows["reward"][0], rows["next_obs"][0], rows["discount"][0]) == (1.5, 2, discount)


def test_returns_stop_at_the_newest_step():
    rows = transitions([step(i, i + 1) for i in range(5)], n_step=3)
    assert (rows["obs"], rows["next_obs"]) == ([0, 1, 2, 3, 4], [3, 4, 5, 5, 5])


def test_interleaved_streams_do_not_mix():
    buffer = TransitionBuffer(10, n_step=2, gamma=1)
    ids = [buffer.add(step(t, t + 1, 100**s), stream=s) for t in range(2) for s in range(2)]
    assert buffer.get(ids)["reward"].tolist() == [2, 200, 1, 100]


def test_a_stack_repeats_the_first_frame_of_its_episode():
    rows = transitions([step(1, 2, terminated=True), step(10, 11), step(11, 12)], frame_stack=3)
    assert rows["obs"][1:] == [[10, 10, 10], [10, 10, 11]]


def test_a_stream_that_outlives_its_rows_gets_no_false_episode_start():
    buffer = TransitionBuffer(3, frame_stack=2, seed=0)
    buffer.add(step(1, 2), stream=1)
    for time in range(10, 13):
        buffer.add(step(time, time + 1))
    buffer.add(step(2, 3), stream=1)
    assert np.unique(buffer.sample(100)["obs"], axis=0).tolist() == [[11, 12]]


def test_thousands_of_streams_keep_their_own_returns_and_leave_no_state_behind():
    buffer = TransitionBuffer(6000, n_step=2, gamma=1)
    for start in range(0, 30_000, 3000):
        streams = np.arange(start, start + 3000)
        for time in range(2):
            columns = {k: np.full(3000, v) for k, v in step(time, time + 1).items()}
            ids = buffer.extend({**columns, "reward": streams}, stream=streams)
        np.testing.assert_equal(buffer.get(ids - 3000)["reward"], 2 * streams)
    assert split(dump(buffer))[0]["streams"] == 3000


def test_large_frames_are_stored_once_and_stacked_in_order():
    frames = np.random.default_rng(0).integers(0, 256, (501, 84, 84), np.uint8)
    buffer = TransitionBuffer(400, frame_stack=4, n_step=2, seed=0)
    for time in range(500):
        buffer.add(step(frames[time], frames[time + 1], extra=time))
    batch = buffer.sample(64)
    np.testing.assert_equal(batch["extra"], batch.ids)
    np.testing.assert_equal(batch["obs"], frames[batch.ids[:, None] + np.arange(-3, 1)])
    newest = np.minimum(batch.ids + 2, 500)
    np.testing.assert_equal(batch["next_obs"], frames[newest[:, None] + np.arange(-3, 1)])
    assert len(dump(buffer)) / 400 < 7300


def test_an_integer_first_reward_does_not_make_an_integer_column():
    assert transitions([step(0, 1, 0), step(1, 2, 0.5)])["reward"] == [0, 0.5]


def test_fields_that_the_buffer_owns_are_refused():
    buffer = TransitionBuffer(4)
    with pytest.raises(SchemaError, match="'discount' is computed"):
        buffer.add(step(0, 1, discount=1.0))
    with pytest.raises(SchemaError, match="'obs' links steps"):
        buffer.update([buffer.add(step(0, 1))], {"obs": [5]})


def test_a_capacity_below_one_stack_is_refused():
    with pytest.raises(ValueError, match="capacity of 3 steps cannot hold one stack of 4"):
        TransitionBuffer(3, frame_stack=4)
    buffer = TransitionBuffer(4, frame_stack=4)
    for time in range(9):
        buffer.add(step(time, time + 1))
    assert buffer.sample(1)["obs"].tolist() == [[5, 6, 7, 8]]


def test_a_step_with_another_librarys_names_is_told_what_to_rename():
    with pytest.raises(SchemaError, match=r"'reward' is missing.*Rename 'rew'.*Replace 'done'"):
        TransitionBuffer(4).add({"obs": 0, "act": 0, "rew": 1.0, "next_obs": 1, "done": False})


@pytest.mark.parametrize("name", ["done", "dones"])
def test_a_done_field_is_reported_where_it_would_give_wrong_targets(name, caplog):
    row = step(0, 1, **{name: True})
    assert transitions([row])[name] == [True]
    assert caplog.messages == []
    buffer = TransitionBuffer(4, n_step=3)
    buffer.add(row)
    buffer.add(row)
    assert buffer.get([0])[name].tolist() == [True]
    (message,) = caplog.messages
    assert f"'{name}' describes only the first of n_step=3" in message


@pytest.mark.parametrize(
    ("options", "warnings"), [({"n_step": 3}, 1), ({"frame_stack": 2}, 1), ({}, 0)]
)
def test_environments_that_share_a_stream_are_reported_once(options, warnings, caplog):
    buffer = TransitionBuffer(50, **options)
    for time in range(300):
        for start in 0, 1000:
            buffer.add(step(start + time, start + time + 1))
    assert len(caplog.messages) == warnings
    assert all("its own stream=" in message for message in caplog.messages)


@pytest.mark.parametrize(("length", "terminated"), [(1, True), (2, False)])
def test_short_episodes_are_not_reported(length, terminated, caplog):
    buffer = TransitionBuffer(50, n_step=3)
    for start in range(0, 5000, 10):
        for time in range(start, start + length):
            buffer.add(step(time, time + 1, terminated=terminated))
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("indexes", r"Use batch\.ids"),
        ("weights", r"Use batch\.weights"),
        ("done", r"reward \+ discount"),
        ("terminated", r"reward \+ discount"),
        ("act", r"only \['obs', 'action'"),
    ],
)
def test_a_key_that_a_batch_lacks_is_answered_with_what_to_use(key, advice):
    buffer = TransitionBuffer(4)
    batch = buffer.get(buffer.add(step(0, 1)))
    with pytest.raises(KeyError, match=advice):
        batch[key]
    assert (key in batch, batch.get(key), "obs" in batch) == (False, None, True)


def open_streams(buffer, first, count, obs=0):
    """Add one step to each of some streams, and leave their episodes open."""
    frames, flags = np.full(count, obs, np.int8), np.zeros(count, bool)
    steps = {"obs": frames, "next_obs": frames + 1, "action": frames, "reward": frames}
    steps |= {"terminated": flags, "truncated": flags}
    return buffer.extend(steps, stream=np.arange(first, first + count))


def test_abandoned_streams_take_bounded_room():
    buffer, sizes = TransitionBuffer(100, frame_stack=4), []
    for first in range(0, 100_000, 1000):
        open_streams(buffer, first, 1000)
        sizes.append(len(dump(buffer)))
    assert max(sizes) < sizes[0] + 2 * 4096 * 24


@pytest.mark.parametrize("restored_after", [None, 4000, 5000, 8000])
def test_an_idle_stream_is_remembered_for_two_generations(restored_after):
    buffer = TransitionBuffer(10, frame_stack=2)
    for first in range(0, 9000, 1000):
        if first == restored_after:
            assert dump(buffer)[8] == (1 if first < 4096 else 2)
            buffer = parse(dump(buffer))
        open_streams(buffer, first, 1000)
    assert buffer.get(open_streams(buffer, 4095, 1, obs=1))["obs"].tolist() == [[1, 1]]
    for stream in 4096, 8500:
        with pytest.raises(KeyError, match="overwritten"):
            buffer.get(open_streams(buffer, stream, 1, obs=1))
    buffer._core.end_streams(0)
    assert (buffer._core.owners(), dump(buffer)[8]) == (set(), 1)


def test_streams_that_age_during_a_snapshot_are_saved_as_they_were():
    buffer = TransitionBuffer(10, frame_stack=2)
    open_streams(buffer, 0, 5000)
    quiet, frozen = dump(buffer), _snapshot.freeze(buffer)
    open_streams(buffer, 3900, 400, obs=1)
    open_streams(buffer, 5000, 9000)
    frozen.write(file := io.BytesIO())
    assert file.getvalue() == quiet
