import numpy as np
import pytest
import torch

import rbcore
import training
from tests.training.line import contents, load, make_runner, make_trainer, step


def rows(count, start=0):
    x = np.random.default_rng(start).normal(size=(count, 3)).astype(np.float32)
    return {"x": x, "y": x.sum(axis=1)}


def replay_runner(folder, *, seed, epochs, capacity=40):
    """Like a user's script, it fills the buffer before each run, resumed or not."""
    buffer = rbcore.ReplayBuffer(capacity, sampler=rbcore.Prioritized(), seed=seed)
    buffer.extend(rows(20, seed))

    def prioritising(model, batch):
        outputs = step(model, batch)
        return outputs | {"priorities": (outputs["pred"] - batch["y"]).abs() + 0.01}

    runner = make_runner(
        make_trainer(prioritising, seed=seed),
        {"replay": training.ReplayLoader(buffer, 8, batches=5)},
        epochs=epochs,
        run_dir=folder,
        resume=True,
        state={"replay": buffer},
        after_step=lambda event: buffer.extend(rows(3, event.step)),
    )
    return runner, buffer


async def test_a_registered_buffer_resumes_in_place_with_the_same_draws(tmp_path):
    runner, unbroken = replay_runner(tmp_path / "a", seed=0, epochs=4)
    expected = await runner.run()
    await replay_runner(tmp_path / "b", seed=0, epochs=2)[0].run()
    runner, resumed = replay_runner(tmp_path / "b", seed=1, epochs=4)
    assert await runner.run() == expected

    ours, theirs = resumed.sample(64), unbroken.sample(64)
    np.testing.assert_equal(dict(ours), dict(theirs))
    np.testing.assert_equal([ours.ids, ours.weights], [theirs.ids, theirs.weights])
    assert (len(resumed), resumed.stale_updates) == (40, unbroken.stale_updates)
    assert resumed.extend(rows(1)).tolist() == [80]


async def test_the_buffer_in_a_checkpoint_is_an_ordinary_snapshot(tmp_path):
    runner, buffer = replay_runner(tmp_path, seed=0, epochs=1)
    await runner.run()
    snapshot = load(tmp_path / "checkpoint_last.pth")["state"]["replay"]["snapshot"]
    snapshot.numpy().tofile(tmp_path / "replay.rb")
    np.testing.assert_equal(rbcore.load(tmp_path / "replay.rb").sample(9).ids, buffer.sample(9).ids)


async def test_a_buffer_with_other_settings_is_refused_and_keeps_its_rows(tmp_path):
    await replay_runner(tmp_path, seed=0, epochs=1)[0].run()
    before = contents(tmp_path)
    runner, buffer = replay_runner(tmp_path, seed=0, epochs=2, capacity=41)
    with pytest.raises(training.CheckpointError, match="capacity is 40, but the buffer's is 41"):
        await runner.run()
    assert len(buffer) == 20
    assert contents(tmp_path) == before


async def test_other_state_under_a_buffers_name_is_refused(tmp_path):
    await make_runner(run_dir=tmp_path, state={"x": torch.nn.Linear(1, 1)}).run()
    with pytest.raises(training.CheckpointError, match="is not a buffer"):
        await make_runner(run_dir=tmp_path, resume=True, state={"x": rbcore.ReplayBuffer(4)}).run()


def add_step(buffer, t):
    ends = {"terminated": False, "truncated": False}
    buffer.add({"obs": [t], "action": 0, "reward": 1.0, "next_obs": [t + 1], **ends})


async def test_an_open_episode_goes_on_after_a_resume(tmp_path):
    first, second = (rbcore.TransitionBuffer(9, n_step=2, gamma=0.5) for _ in range(2))
    add_step(first, 0)
    await make_runner(run_dir=tmp_path, state={"steps": first}).run()
    await make_runner(run_dir=tmp_path, state={"steps": second}, resume=True).run()
    add_step(second, 1)
    assert second.get([0])["reward"].tolist() == [1.5]


@pytest.mark.parametrize("kind", [rbcore.ReplayBuffer, rbcore.TransitionBuffer])
@pytest.mark.parametrize("filled", [False, True])
async def test_a_buffer_that_was_saved_before_its_first_row_comes_back_empty(
    tmp_path, kind, filled
):
    await make_runner(run_dir=tmp_path, state={"replay": kind(9)}).run()
    buffer = kind(9)
    if filled:
        add_step(buffer, 7)
    await make_runner(run_dir=tmp_path, state={"replay": buffer}, resume=True).run()
    assert len(buffer) == 0
    add_step(buffer, 0)
    assert buffer.sample(1)["obs"].tolist() == [[0]]
