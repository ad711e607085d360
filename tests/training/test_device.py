"""The device argument, as far as a CPU can show it: what is asked to move, and where to."""

import collections
import dataclasses

import pytest
import torch

import training
from tests.training import line
from training.sources._replay import ReplayBatch

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


class Graph:
    def __init__(self, device=None):
        self.device = device

    def to(self, device):
        return Graph(device)


async def test_every_part_of_a_batch_is_moved_in_a_copy():
    batch = ReplayBatch(line.batches([4])[0], parts=[Pair(Graph(), "text"), {"box": Box(Graph())}])
    batch.weights, seen = Graph(), []
    trainer = line.make_trainer(device="cpu")
    await line.make_runner(trainer, {"train": [batch]}, epochs=1, after_step=seen.append).run()

    def devices(batch):
        pair, nested = batch["parts"]
        return {pair.left.device, nested["box"].content.device, batch.weights.device}

    assert devices(seen[0].batch) == {torch.device("cpu")}
    assert seen[0].batch["parts"][0].right == "text"
    assert devices(batch) == {None}


def test_the_model_is_moved():
    class Watched(torch.nn.Linear):
        def to(self, device):
            self.moved_to = device

    model = Watched(3, 1)
    training.Trainer(model, None, line.step, device="cpu")
    assert model.moved_to == torch.device("cpu")


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_missing_device_is_refused(device):
    with pytest.raises(training.SetupError, match=f"device '{device}' cannot be used"):
        line.make_trainer(device=device)
