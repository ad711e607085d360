"""The runner's benchmark runs, and its checks catch a loop that does other work."""

import pytest
import torch

from bench.harness import Corrupt
from bench.runner.loops import bare, bare_prefetching, ours
from bench.runner.steps import STEPS, Epochs
from bench.runner.workload import make_loader


@pytest.fixture(scope="module")
def epochs():
    threads = torch.get_num_threads()
    yield Epochs(width=8, rows=8)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", ["list", "dataloader", "async", "io"])
def test_the_runner_learns_what_the_bare_loop_learns(epochs, kind):
    assert epochs.seconds_a_step(ours.train, make_loader(kind, STEPS, 8)) > 0


def test_prefetching_changes_nothing_that_the_bare_loop_learns(epochs):
    assert epochs.seconds_a_step(bare_prefetching.train, make_loader("io", STEPS, 8)) > 0


def test_a_lost_batch_is_corrupt_data(epochs):
    with pytest.raises(Corrupt, match="weights differ"):
        epochs.seconds_a_step(bare.train, make_loader("list", STEPS, 8)[:-1])


def test_a_wrong_metric_is_corrupt_data(epochs):
    def train(model, loader):
        loss, seconds = bare.train(model, loader)
        return loss * 1.001, seconds

    with pytest.raises(Corrupt, match="mean loss"):
        epochs.seconds_a_step(train, make_loader("list", STEPS, 8))
