import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading

import anyio
import psutil
import pytest

import training
from tests.training import acts
from tests.training.acts import notes
from tests.training.cli.command import environment, has_ended
from tests.waiting import PATIENCE, until, wait_until

SCRIPT = """
import asyncio, logging, os, pathlib, re, sys
import training
logging.basicConfig()

def act(index):
    pathlib.Path(f"pid-{{os.getpid()}}").touch()
    re.match("(a+)+b", "a" * 99)  # never ends, and holds the GIL

async def main():
    {before}
    async with training.Actors(act, 2) as actors:
        await actors.supervise(asyncio.Event().wait())

{guard}
    asyncio.run(main())
"""
GUARD = "if __name__ == '__main__':"


@pytest.fixture(autouse=True)
def nothing_is_left():
    me = psutil.Process()
    children, threads = set(me.children()), set(threading.enumerate())
    yield
    assert set(me.children()) <= children
    assert set(threading.enumerate()) <= threads


@contextlib.contextmanager
def script(folder, *, guard=GUARD, before="pass", how=("main.py",)):
    text = SCRIPT.format(guard=guard, before=before)
    (folder / "main.py").write_text(text)
    command = [sys.executable, *(text if part is None else part for part in how)]
    with psutil.Popen(
        command,
        cwd=folder,
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def actors_in(folder):
    wait_until(lambda: len(list(folder.glob("pid-*"))) == 2)
    return [psutil.Process(int(path.name[4:])) for path in folder.glob("pid-*")]


async def test_arguments_arrive_unseen_and_no_torch_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "training.py").write_text("raise SystemExit('the wrong one')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    secret, descriptors = os.urandom(8).hex(), psutil.Process().num_fds()
    async with training.Actors(acts.idle, 2, args=(tmp_path, secret, bytes(2**22))) as actors:
        for index in range(2):
            [found] = await actors.supervise(until(lambda index=index: notes(tmp_path, index)))
            assert (found["lengths"], found["torch"]) == ([16, 2**22], False)
            process = psutil.Process(found["pid"])
            assert process.cmdline()[-1] == f"actor-{index}"
            assert secret not in str([process.cmdline(), process.environ()])
    assert psutil.Process().num_fds() == descriptors


async def test_torch_has_one_thread_whatever_the_learner_has(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    async with training.Actors(acts.count_threads, 1, args=(tmp_path,)) as actors:
        [found] = await actors.supervise(until(lambda: notes(tmp_path, 0)))
    assert found["threads"] == 1


async def test_actor_that_returns_has_finished_and_prints_where_we_do(tmp_path, caplog):
    with (tmp_path / "out").open("w") as out, contextlib.redirect_stdout(out):
        async with training.Actors(acts.finish, 1, args=(tmp_path,)) as actors:
            [found] = await until(lambda: notes(tmp_path, 0))
            await actors.supervise(until(lambda: not psutil.pid_exists(found["pid"])))
            assert await actors.supervise(asyncio.sleep(0.1, "result")) == "result"
    assert (tmp_path / "out").read_text() == "said by 0\n"
    assert not caplog.records


async def test_killed_actor_is_replaced(tmp_path, caplog):
    async with training.Actors(acts.idle, 1, args=(tmp_path,), name="player") as actors:
        [first] = await until(lambda: notes(tmp_path, 0))
        os.kill(first["pid"], signal.SIGKILL)
        await actors.supervise(until(lambda: len(notes(tmp_path, 0)) == 2))
    assert caplog.messages == [
        "player-0 died of signal 9 (Killed); it is replaced (restart 1 of 3)."
    ]


async def test_run_goes_on_while_one_actor_is_left(tmp_path, caplog):
    async with training.Actors(acts.fail, 2, args=(tmp_path, [0]), restarts=1) as actors:
        await actors.supervise(until(lambda: len(caplog.records) == 2))
        await actors.supervise(until(lambda: notes(tmp_path, 1)))
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert "in fail\n" in caplog.messages[0]
    assert caplog.messages[0].endswith("KeyError: 'life 1'")
    assert "the run goes on with actor-1" in caplog.messages[1]


async def test_last_failure_cancels_the_learner_and_waits_for_it(tmp_path):
    async def learn():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            (tmp_path / "saved").touch()

    async with training.Actors(acts.fail, 2, args=(tmp_path, [0, 1]), restarts=1) as actors:
        with pytest.raises(training.RunFailed, match=r"(?s)none of .*Traceback.*life 2"):
            await actors.supervise(learn())
        assert (tmp_path / "saved").exists()
    assert [len(notes(tmp_path, index)) for index in range(2)] == [2, 2]


async def test_failure_that_nobody_supervises_is_logged_and_raised_later(caplog):
    async with training.Actors(acts.leave, 1, args=(3,), restarts=0) as actors:
        await until(lambda: "SystemExit: 3" in caplog.text)
        with pytest.raises(training.RunFailed):
            await actors.supervise(asyncio.Event().wait())


async def test_without_actors_the_learner_still_runs_and_raises_as_itself():
    async def learn():
        await asyncio.sleep(0.01)
        raise KeyError("mine")

    async with training.Actors(acts.idle, 0) as actors:
        with pytest.raises(KeyError, match="mine"):
            await actors.supervise(learn())
        with pytest.raises(TypeError, match="Call the function"):
            await actors.supervise(learn)
    with pytest.raises(RuntimeError, match="inside"):
        await actors.supervise(learn())
    with pytest.raises(RuntimeError, match="new ones"):
        await actors.__aenter__()


@pytest.mark.parametrize("seconds", [0, 0.01])
async def test_cancelling_while_they_start_leaves_none(tmp_path, seconds):
    with anyio.move_on_after(seconds) as scope:
        async with training.Actors(acts.idle, 2, args=(tmp_path, bytes(2**22))) as actors:
            await actors.supervise(asyncio.Event().wait())
    assert scope.cancelled_caught


async def test_what_an_actor_has_started_ends_with_it(tmp_path):
    async with training.Actors(acts.start_another, 1, args=(tmp_path,)):
        [found] = await until(lambda: notes(tmp_path, 0))
        other = psutil.Process(found["other"])
    wait_until(lambda: has_ended(other))


@pytest.mark.parametrize("how", [("main.py",), ("-m", "main")])
def test_killed_learner_leaves_no_actor_even_a_stuck_or_stopped_one(tmp_path, how):
    with script(tmp_path, how=how) as learner:
        actors = actors_in(tmp_path)
        actors[0].suspend()
        learner.kill()
        wait_until(lambda: all(map(has_ended, actors)))


def test_ctrl_c_reaches_only_the_learner(tmp_path):
    with script(tmp_path) as learner:
        actors = actors_in(tmp_path)
        assert all(os.getpgid(actor.pid) != learner.pid for actor in actors)
        os.killpg(learner.pid, signal.SIGINT)
        _, errors = learner.communicate(timeout=PATIENCE)
    assert all(map(has_ended, actors))
    assert "actor-" not in errors


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"guard": "if True:"}, "starts actors again"),
        ({"guard": "if True:", "before": "os.mkdir('run')"}, "imports the main script, and that"),
        ({"how": ("-c", None)}, "could not import `act`"),
    ],
)
def test_script_that_actors_cannot_import_is_explained_once(tmp_path, arguments, words):
    with script(tmp_path, **arguments) as learner:
        _, errors = learner.communicate(timeout=PATIENCE)
    assert learner.returncode == 1
    assert errors.count(words) == errors.count('__name__ == "__main__"') == 1
    assert "SetupError" in errors
    assert "replaced" not in errors


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"act": lambda index: None}, "top level"),
        ({"args": (threading.Lock(),)}, "pickled"),
        ({"act": None}, "must be a function"),
        ({"args": "tcp://127.0.0.1:1"}, "must be a tuple"),
        ({"count": -1}, "count"),
        ({"restarts": 1.5}, "restarts"),
        ({"name": "a\0"}, "name"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, words):
    with pytest.raises(training.SetupError, match=words):
        training.Actors(**{"act": acts.idle, "count": 1, **arguments})
