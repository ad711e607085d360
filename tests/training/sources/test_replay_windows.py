import numpy as np
import pytest
import torch

import rbcore
import training
from tests.training.sources.queues import KINDS, queue
from tests.training.sources.test_mixed import loaders_over, priorities_in, runner_for


def episodes(start=0):
    """Twenty episodes of five rows."""
    buffer = rbcore.ReplayBuffer(100, sampler=rbcore.Prioritized(alpha=1.0), seed=0)
    n = np.arange(start, start + 100)
    buffer.extend({"n": n, "episode": n // 5})
    return buffer


@pytest.mark.parametrize("kind", ["buffer", *KINDS])
async def test_windows_come_with_their_mask(kind):
    async with loaders_over(episodes(), kind) as loader:
        drawn = [batch async for batch in loader(batches=5, length=3, by="episode", pad=True)]
    assert not all(batch.mask.all() for batch in drawn)
    for batch in drawn:
        numbers = batch["n"][:, :1] + torch.arange(3)
        assert torch.equal(batch.mask, numbers // 5 == numbers[:, :1] // 5)
        assert torch.equal(batch["n"], numbers * batch.mask)
        assert batch.weights.shape == (4,)


async def test_a_priority_for_each_row_of_a_window_is_refused():
    loader = training.ReplayLoader(episodes(), 4, batches=1, length=3, by="episode")
    with pytest.raises(training.SetupError, match=r"4 windows\. Return one for each window"):
        await runner_for(loader, lambda *_: {"priorities": np.ones((4, 3))}).run()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (episodes, {"burn_in": 2}, "burn_in= is for windows. Give length="),
        (episodes, {"by": "episode"}, "by= is for windows"),
        (episodes, {"length": 0, "by": "episode"}, "length must be"),
        (episodes, {"length": 2, "by": "episode", "stride": 0}, "stride must be"),
        (episodes, {"length": 2, "by": "episode", "burn_in": -1}, "burn_in must be"),
        (episodes, {"length": 2, "by": 3}, "by must be a field's name"),
        (episodes, {"length": 2}, "need by="),
        (lambda: rbcore.TransitionBuffer(9), {"length": 2, "by": "n"}, "Leave out by="),
        (queue, {"length": 2, "by": "n", "ack": "checkpoint"}, "windows are not leased"),
    ],
)
def test_window_arguments_that_do_not_fit_are_refused(source, options, message):
    with pytest.raises(training.SetupError, match=message):
        training.ReplayLoader(source(), 4, batches=1, **options)


def steps(start=0):
    """The same episodes, as transitions."""
    buffer = rbcore.TransitionBuffer(100, sampler=rbcore.Prioritized(alpha=1.0), seed=0)
    n = np.arange(start, start + 100)
    ends = {"terminated": n % 5 == 4, "truncated": np.zeros(100, bool)}
    buffer.extend(
        {"obs": n, "action": n, "reward": np.ones(100), "next_obs": n + 1, "n": n, **ends}
    )
    return buffer


@pytest.mark.parametrize("kind", ["buffer", *KINDS])
@pytest.mark.parametrize(("make", "by"), [(episodes, "episode"), (steps, None)])
async def test_a_priority_goes_to_the_first_row_after_the_burn_in(make, by, kind):
    buffer, seen = make(), set()

    def step(model, batch):
        first = batch["n"][:, 1]
        numbers = first[:, None] + torch.arange(-1, 2)
        assert torch.equal(batch.mask, numbers // 5 == first[:, None] // 5)
        assert torch.equal(batch["n"], numbers * batch.mask)
        seen.update(first.tolist())
        return {"priorities": 2 + first / 100}

    async with loaders_over(buffer, kind) as loader:
        await runner_for(loader(batches=6, length=2, by=by, burn_in=1, stride=2), step).run()
    assert {n % 5 for n in seen} == {0, 2}
    assert priorities_in(buffer) == pytest.approx(
        {n: 2 + n / 100 if n in seen else 1 for n in range(100)}
    )


async def test_mixed_windows_keep_their_masks_and_priorities():
    buffers, seen = [steps(), steps(100)], set()

    def step(model, batch):
        first = batch["n"][:, 2]
        assert (first // 100).tolist() == [0, 0, 0, 1, 1]
        assert torch.equal(batch.mask[:, 0], first % 5 >= 2)
        seen.update(first.tolist())
        return {"priorities": 2 + first / 200}

    loaders = [
        training.ReplayLoader(buffer, size, batches=5, length=2, burn_in=2)
        for buffer, size in zip(buffers, (3, 2), strict=True)
    ]
    await runner_for(training.MixedLoader(loaders), step).run()
    assert priorities_in(buffers[0]) | priorities_in(buffers[1]) == pytest.approx(
        {n: 2 + n / 200 if n in seen else 1 for n in range(200)}
    )
