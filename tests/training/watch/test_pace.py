"""Where a run's time went: what the runner records, and what the report makes of it."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch

import training
from tests.training.watch.test_report import Page
from training._errors import RunFolderError
from training._report import write_report
from training._report.pace import return_plots, speed_panels, verdict

FIXTURE = Path(__file__).parents[2] / "fixtures" / "times-v1"
TIMES = "epoch_times.jsonl"
NAP = 0.01
STEPS = [576, 1088, 1600, 2112]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def records(folder):
    return [json.loads(line) for line in (folder / TIMES).read_text().splitlines()]


def rewrite(folder, lines):
    (folder / TIMES).write_text("".join(json.dumps(line) + "\n" for line in lines))


def make_runner(folder, epochs=2, **options):
    """Each of an epoch's 3 batches takes a nap to make and one to train on. Its score takes one."""

    class Slow:
        def __iter__(self):
            for _ in range(3):
                time.sleep(NAP)
                yield torch.ones(1, 1)

    def step(model, x):
        time.sleep(NAP)
        return {"loss": model(x).sum()}

    model = torch.nn.Linear(1, 1)
    return training.EpochRunner(
        training.Trainer(model, torch.optim.SGD(model.parameters()), step),
        {"train": Slow()},
        training.ErrorRecorder([training.Mean("Loss", "loss")]),
        epochs=epochs,
        run_dir=folder,
        prefetch=0,
        scores={"Return": lambda _: time.sleep(NAP) or 1.0},
        **options,
    )


async def test_each_part_of_an_epoch_is_counted_once_in_its_own_place(tmp_path):
    started = time.monotonic()
    await make_runner(tmp_path).run()
    elapsed, lines = time.monotonic() - started, records(tmp_path)
    assert [(line["epoch"], line["steps"]) for line in lines] == [(1, 3), (2, 3)]
    assert sum(line["seconds"] for line in lines) <= elapsed
    for line in lines:
        assert line.keys() == records(FIXTURE)[0].keys()
        assert line["waiting_seconds"] >= 3 * NAP
        assert line["training_seconds"] - line["waiting_seconds"] >= 3 * NAP
        assert line["seconds"] - line["training_seconds"] >= NAP
    assert "Return against time" in Page(tmp_path).text


async def test_a_suspended_epoch_is_summed_over_its_attempts_even_after_a_torn_line(tmp_path):
    runner = make_runner(tmp_path, after_step=lambda event: event.step == 4 and runner.suspend())
    await runner.run()
    with (tmp_path / TIMES).open("a") as file:
        file.write('{"format":1,"ep')
    await make_runner(tmp_path, resume=True).run()
    run = write_report(tmp_path)
    assert {epoch: times.steps for epoch, times in run.times.items()} == {1: 3, 2: 3}
    assert run.notes == [f"Line 3 of {TIMES} is damaged, and is left out."]


async def test_a_fresh_start_forgets_the_times_of_a_failed_attempt(tmp_path):
    with pytest.raises(ZeroDivisionError):
        await make_runner(tmp_path, after_step=lambda event: 1 / 0).run()
    assert len(records(tmp_path)) == 1
    await make_runner(tmp_path).run()
    assert [line["steps"] for line in records(tmp_path)] == [3, 3]


async def test_somebody_elses_file_of_that_name_is_kept(tmp_path):
    (tmp_path / TIMES).write_text("mine")
    with pytest.raises(RunFolderError, match=TIMES):
        await make_runner(tmp_path).run()
    assert (tmp_path / TIMES).read_text() == "mine"


def test_the_stored_times_give_the_axes_and_the_rates(folder):
    run = write_report(folder)
    by_steps, by_time = return_plots(run)
    assert by_steps.places == STEPS
    assert by_time.places == pytest.approx([0.21434, 0.72708, 1.08611, 1.42537], rel=1e-4)
    rates, shares = speed_panels(run)
    acting, learning = rates.series.values()
    assert acting[:2] == pytest.approx([STEPS[0] / 0.21434, (STEPS[1] - STEPS[0]) / 0.51274], 1e-4)
    assert learning[:2] == pytest.approx([64 / 0.21434, 64 / 0.51274], rel=1e-4)
    assert [values[1] for values in shares.series.values()] == [49.2, 13.3, 37.5]
    text = Page(folder).text
    for part in ("against environment steps", "against time (seconds)", "21%", "sets the pace"):
        assert part in text


def test_a_learner_that_mostly_waits_asks_for_actors_but_not_for_its_first_epoch(folder):
    first, *rest = records(folder)
    slow_start = {**first, "seconds": 99, "training_seconds": 99, "waiting_seconds": 98}
    rewrite(folder, [slow_start, *rest])
    assert "sets the pace" in verdict(write_report(folder))
    rewrite(folder, [{**slow_start, "epoch": epoch} for epoch in (1, 2, 3, 4)])
    assert "99% of its training. To go faster, give the actors more" in verdict(
        write_report(folder)
    )


def test_a_folder_from_before_the_times_shows_what_it_can_even_once_resumed(folder):
    later = records(folder)[2:]
    (folder / TIMES).unlink()
    run = write_report(folder)
    assert [plot.axis for plot in return_plots(run)] == ["environment steps"]
    assert (run.notes, list(speed_panels(run))) == ([], [])
    rewrite(folder, later)
    run = write_report(folder)
    assert list(return_plots(run))[1].places[:2] == [None, None]
    assert "2 of the epochs are not recorded" in Page(folder).text


@pytest.mark.parametrize(
    "change", [{"format": 2}, {"seconds": -1}, {"seconds": 1e308}, {"steps": "x"}], ids=str
)
def test_a_line_that_makes_no_sense_is_noted(folder, change):
    first, *rest = records(folder)
    rewrite(folder, [first | change, *rest])
    assert write_report(folder).notes == [f"Line 1 of {TIMES} is damaged, and is left out."]


@pytest.mark.parametrize("steps", [["", ""], ["nan", "5"], ["9", "3"], ["7", "7"]], ids=str)
def test_odd_counts_of_environment_steps_are_still_drawn(folder, steps):
    rows = (f"{epoch},1.5,{count}\n" for epoch, count in enumerate(steps, 1))
    (folder / "lc.csv").write_text("epoch,replay_EvalReturn,replay_EnvSteps\n" + "".join(rows))
    write_report(folder)
    assert "nan" not in (folder / "report.html").read_text()
