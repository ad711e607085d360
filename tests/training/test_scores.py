"""Scores, patience, and evaluating without training."""

import asyncio

import pytest
import torch

import training
from tests.training import line


async def test_scores_become_columns_and_may_be_the_best(tmp_path):
    returns, modes = iter([1, 5, 3]), []

    def play(model):
        modes.append((model.training, torch.is_grad_enabled()))
        return torch.tensor(next(returns))

    async def ask(model):
        await asyncio.sleep(0)
        return 0.5

    scores = {"Return": play, ("valid", "Share"): ask}
    options = {"best": ("scores", "Return"), "maximize": True, "run_dir": tmp_path}
    result = await line.make_runner(scores=scores, epochs=3, **options).run()
    assert (result.best_epoch, result.best_value) == (2, 5)
    assert modes == [(False, False)] * 3
    rows = [(row["scores_Return"], row["valid_Share"]) for row in line.read_curve(tmp_path)]
    assert rows == [("1.0", "0.5"), ("5.0", "0.5"), ("3.0", "0.5")]
    assert "Return" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"scores": [len]}, "must name functions"),
        ({"scores": {"A": 1}}, "must be a function"),
        ({"scores": {("valid", "Loss"): len}}, "twice"),
        ({"scores": {("=cmd", "A"): len}}, "must start with a letter"),
        ({"scores": {"A": len}, "best": ("scores", "B")}, "'A'"),
        ({"patience": 2}, "needs a metric"),
        ({"patience": 0, "best": ("valid", "Loss")}, "patience"),
        ({"checkpoint_every_steps": 0}, "checkpoint_every_steps"),
    ],
)
def test_mistakes_are_refused_at_once(options, text):
    with pytest.raises(training.SetupError, match=text):
        line.make_runner(**options)


async def test_a_score_must_be_one_number():
    with pytest.raises(training.SetupError, match="'A' returned a list"):
        await line.make_runner(scores={"A": lambda _: [1, 2]}).run()


async def test_patience_stops_and_stays_stopped_until_it_is_raised(tmp_path):
    async def last_epoch(patience):
        scores = [3, 2, 2, 4, 5, 1, 2, 2, 2, 2]
        runner = line.scripted(scores, run_dir=tmp_path, resume=True, patience=patience)
        result = await runner.run()
        return result.epoch, result.stopped

    assert await last_epoch(2) == await last_epoch(2) == (4, True)
    assert await last_epoch(3) == (5, True)
    assert await last_epoch(None) == (10, False)


async def test_evaluate_trains_and_writes_nothing(tmp_path):
    trainer, batches = line.make_trainer(), line.batches([8, 3])
    before = line.bits(trainer.model.state_dict())
    runner = line.make_runner(
        trainer, {"test": batches}, run_dir=tmp_path / "run", scores={"One": lambda _: 1}
    )
    figures = await runner.evaluate()
    assert line.bits(trainer.model.state_dict()) == before
    assert trainer.model.training
    assert not (tmp_path / "run").exists()
    first, second = (line.step(trainer.model.eval(), batch)["loss"].item() for batch in batches)
    loss = pytest.approx((8 * first + 3 * second) / 11)
    assert figures == {"test": {"Loss": loss}, "scores": {"One": 1}}
