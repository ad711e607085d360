"""A small seeded regression problem that the runner's tests share."""

import csv
import json

import torch
from torch import nn

import training


def batches(sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    xs = [torch.randn(size, 3, generator=generator) for size in sizes]
    return [{"x": x, "y": x.sum(dim=1)} for x in xs]


def poisoned():
    return {"x": torch.full((4, 3), torch.nan), "y": torch.zeros(4)}


def step(model, batch):
    pred = model(batch["x"]).squeeze(1)
    return {"loss": nn.functional.mse_loss(pred, batch["y"]), "pred": pred, "target": batch["y"]}


def make_trainer(step=step, *, width=8, seed=0, lr=0.02, schedule=None, **options):
    """Dropout and batch norm make it depend on the RNG, on buffers and on the mode."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.1), nn.Linear(width, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    scheduler = schedule(optimizer) if schedule else None
    return training.Trainer(model, optimizer, step, scheduler=scheduler, **options)


def make_runner(trainer=None, loaders=None, metrics=None, *, epochs=2, **options):
    loaders = loaders or {"train": batches([8, 8, 5]), "valid": batches([7, 2], seed=1)}
    recorder = training.ErrorRecorder(metrics or [training.Mean("Loss", "loss")])
    return training.EpochRunner(
        trainer or make_trainer(), loaders, recorder, epochs=epochs, **options
    )


def scripted(scores, **options):
    """A runner whose `valid_Score` in epoch n is `scores[n - 1]`."""

    class Scores:
        def set_epoch(self, epoch):
            self.score = scores[epoch - 1]

        def __iter__(self):
            yield {**batches([4])[0], "score": self.score}

    def scoring(model, batch):
        return {**step(model, batch), "score": batch["score"]}

    trainer = make_trainer(scoring, schedule=options.pop("schedule", None))
    loaders = {"train": Scores(), "valid": Scores()}
    options = {"epochs": len(scores), "best": ("valid", "Score"), **options}
    return make_runner(trainer, loaders, [training.Mean("Score", "score")], **options)


class Blocking:
    """A loader that the runner cannot tell to be in memory."""

    def __init__(self, items):
        self.items = items
        self.made = 0
        self.open = 0

    def __iter__(self):
        self.open += 1
        try:
            for item in self.items:
                if isinstance(item, Exception):
                    raise item
                self.made += 1
                yield item
        finally:
            self.open -= 1


class Awaited(Blocking):
    async def __aiter__(self):
        for item in self:
            yield item


def load(path):
    return torch.load(path, weights_only=True)


def read_curve(folder):
    with open(folder / "lc.csv", newline="") as file:
        return list(csv.DictReader(file))


def read_failures(folder):
    return [json.loads(line) for line in (folder / "errors.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    return list(map(bits, value)) if isinstance(value, list | tuple) else value


def assert_same_run(folder, unbroken):
    """The curve, and all that the last checkpoint has of the model and what trains it."""
    assert (folder / "lc.csv").read_bytes() == (unbroken / "lc.csv").read_bytes()
    ours, theirs = (load(each / "checkpoint_last.pth") for each in (folder, unbroken))
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert bits(ours[key]) == bits(theirs[key]), key


def at_step(number, act):
    """An `after_step` callback."""
    return lambda event: act() if event.step == number else None


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)
