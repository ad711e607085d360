import asyncio
import io
import re
import sys
import threading

import pytest

import training
from tests.training.line import Blocking, batches, make_runner, make_trainer, scripted, step
from training._watch.display import LineDisplay


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines that are left, without their colours."""
        lines = re.sub(r"\x1b\[[\d;]*m", "", self.getvalue()).split("\n")
        return [line.rpartition("\r\x1b[2K")[2] for line in lines]


def attach_terminal(monkeypatch, columns=100):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    return terminal


def failing_once(message):
    errors = [ValueError(message)]

    def failing(model, batch):
        if errors:
            raise errors.pop()
        return step(model, batch)

    return make_trainer(failing)


def constant(name="Energy", unit="eV", **options):
    trainer = make_trainer(lambda model, batch: {**step(model, batch), "c": 1.5})
    metrics = [training.Mean(name, "c", unit=unit), training.Mean("Twice", "c", scale=2)]
    return make_runner(trainer, metrics=metrics, best=("valid", name), **options)


async def test_off_a_terminal_each_epoch_is_one_plain_line(capsys):
    await constant().run()
    out, err = capsys.readouterr()
    figures = "lr 0.02 | train: Energy 1.5 eV, Twice 3 | valid: Energy 1.5 eV, Twice 3"
    assert out == ""
    assert re.sub(r"[\d.]+ s ", "T ", err).splitlines() == [
        "training on train; best is the lowest valid Energy",
        f"epoch 1/2  T  {figures} | new best: valid Energy 1.5 eV",
        f"epoch 2/2  T  {figures}",
    ]


async def test_a_resume_says_where_it_starts_and_what_has_changed(capsys, tmp_path):
    async def notices(epochs, **config):
        await make_runner(run_dir=tmp_path, resume=True, epochs=epochs, config=config).run()
        lines = capsys.readouterr().err.replace(repr(str(tmp_path)), "DIR").splitlines()
        return [line for line in lines if not line.startswith(("epoch", "training on"))]

    assert await notices(2, p=0.2) == [
        "DIR holds no training yet, so the run starts at the beginning"
    ]
    assert await notices(3, p=0.9) == [
        "resuming DIR after epoch 2",
        "config p was 0.2 and is now 0.9",
    ]
    assert await notices(1, p=0.9) == ["DIR has completed epoch 3. To go on, raise epochs."]


@pytest.mark.parametrize("is_long", [False, True])
async def test_a_cancelled_run_says_what_is_saved_and_reports_if_quick(capsys, tmp_path, is_long):
    waiting = asyncio.Event()

    async def hold_epoch_3(event):
        if event.epoch == 3:
            if is_long:
                (tmp_path / "errors.jsonl").write_text("{}\n" * 100_000)
            waiting.set()
            await asyncio.Event().wait()

    runner = make_runner(run_dir=tmp_path, epochs=9, after_epoch=hold_epoch_3)
    task = asyncio.create_task(runner.run())
    await waiting.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    last = capsys.readouterr().err.splitlines()[-1]
    assert last == f"cancelled. Epoch 2 is saved in {str(tmp_path)!r}: go on with resume=True."
    report = tmp_path / "report.html"
    assert not report.exists() if is_long else "2 epochs" in report.read_text()


async def test_progress_can_be_turned_off(capsys):
    await make_runner(failing_once("no"), max_failures=1, progress=False).run()
    assert capsys.readouterr() == ("", "")


async def test_a_long_pass_shows_its_count_with_or_without_a_length(capsys, monkeypatch):
    monkeypatch.setattr(LineDisplay, "seconds_between_updates", 0)
    await make_runner(loaders={"a": batches([4, 4]), "b": Blocking(batches([4]))}, epochs=1).run()
    counts = [line.split("  ")[1:3] for line in capsys.readouterr().err.splitlines()[1:4]]
    assert counts == [["a", "1/2"], ["a", "2/2"], ["b", "1 steps"]]


async def test_a_terminal_gets_bars_and_keeps_only_the_tables(monkeypatch):
    terminal, seen = attach_terminal(monkeypatch), set()
    streams, threads = (sys.stdout, sys.stderr), set(threading.enumerate())
    await constant(epochs=1, after_step=lambda _: seen.add((sys.stdout, sys.stderr))).run()
    _, heading, titles, _, *rows = terminal.screen()
    assert "0/3" in terminal.getvalue()
    assert heading.endswith("new best: valid Energy 1.5 eV")
    assert titles.split() == ["Energy", "(eV)", "Twice"]
    assert [row.split() for row in rows if row] == [["train", "1.5", "3"], ["valid", "1.5", "3"]]
    assert seen == {streams}
    assert set(threading.enumerate()) <= threads


async def test_a_narrow_terminal_gets_a_row_for_each_metric(monkeypatch):
    terminal = attach_terminal(monkeypatch, columns=40)
    await constant("AVeryLongMetric", "meV/A", epochs=1).run()
    assert ["Twice", "3", "3"] in [line.split() for line in terminal.screen()]


async def test_markup_and_escape_codes_stay_text_on_a_terminal(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    metrics = [training.Mean("[/red]:smile:", "loss", unit="\x1b]0;x\x07")]
    loaders = {"a[/b]": batches([4, 4])}
    trainer = failing_once("[/bold]\n\x1b[2J")
    await make_runner(trainer, loaders, metrics, epochs=1, max_failures=1).run()
    screen = "\n".join(terminal.screen())
    assert r"a[/b]  skipped step 1: ValueError: [/bold] \x1b[2J" in screen
    assert r"[/red]:smile: (\x1b]0;x\x07)" in screen
    assert "\x1b" not in screen


async def test_a_failed_run_clears_its_bar_and_writes_its_report(monkeypatch, tmp_path):
    terminal = attach_terminal(monkeypatch)
    with pytest.raises(ValueError, match="<oops>"):
        await make_runner(failing_once("<oops>"), run_dir=tmp_path).run()
    assert terminal.screen() == ["training on train", ""]
    assert "ValueError: &lt;oops&gt;" in (tmp_path / "report.html").read_text()


async def test_a_closed_standard_error_does_not_end_the_run(monkeypatch):
    attach_terminal(monkeypatch)
    result = await make_runner(after_step=lambda _: sys.stderr.close()).run()
    assert result.epoch == 2


async def test_a_finished_run_writes_its_report(tmp_path):
    await constant(run_dir=tmp_path, config={"width": 4321}).run()
    page = (tmp_path / "report.html").read_text()
    assert "Best valid Energy: 1.5 eV, in epoch 1" in page
    assert "4321" in page


async def test_a_report_that_cannot_be_written_does_not_cost_the_result(tmp_path):
    def obstruct(event):
        (tmp_path / "report.html").mkdir(exist_ok=True)

    assert (await make_runner(run_dir=tmp_path, after_epoch=obstruct).run()).epoch == 2


async def test_tensorboard_has_each_point_once_after_going_back_to_a_checkpoint(tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    options = {"run_dir": tmp_path, "tensorboard": True, "resume": True, "checkpoint_every": 1}
    await scripted([4.0, 3.0, 9.0], **options).run()
    (tmp_path / "checkpoint_2.pth").replace(tmp_path / "checkpoint_last.pth")
    await scripted([4.0, 3.0, 2.0, 1.0], **options).run()
    points = [
        (event.step, value.simple_value)
        for path in sorted((tmp_path / "tensorboard").iterdir())
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == "Score/valid"
    ]
    assert points == [(1, 4.0), (2, 3.0), (3, 2.0), (4, 1.0)]


def test_tensorboard_is_refused_without_its_package_or_a_folder(monkeypatch, tmp_path):
    with pytest.raises(training.SetupError, match="needs a run_dir"):
        make_runner(tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(training.SetupError, match=r"'tensorboard' extra\. Run: pip install"):
        make_runner(tensorboard=True, run_dir=tmp_path)
