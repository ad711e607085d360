import contextlib
import json
import os
import pty
import signal
import subprocess
import termios

import numpy as np
import pytest

from rbcore.service import BlockingReplayClient
from tests.training.cli.command import (
    AIONET,
    aionet,
    assert_refused,
    environment,
    interrupt,
    line_with,
    started,
)
from tests.waiting import PATIENCE
from training._cli.status_watch import TextView

TABLE = '[tables."\\u001b[2J"]\ncapacity = 10\nlimiter = "queue"\n'
NAME = "\x1b[2J"
ADDRESS = "unix://replay.sock"
WATCH = ("status", ADDRESS, "--watch", "--interval", "0.05")


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The path of a socket must be short.
    (tmp_path / "server.toml").write_text(f'address = "{ADDRESS}"\n{TABLE}')


@contextlib.contextmanager
def serving(**variables):
    with started("serve", "server.toml", cwd=".", **variables) as process:
        assert process.stdout.readline(), process.stderr.read()
        yield process


def output_up_to(text, process):
    passed = ""
    while text not in passed:
        line = process.stdout.readline()
        assert line, passed + process.stderr.read()
        passed += line
    return passed


def test_into_a_pipe_it_says_who_waits_in_plain_text_and_leaves_quietly():
    with (
        serving() as server,
        started(*WATCH, cwd=".") as watcher,
        BlockingReplayClient(ADDRESS, name="actor") as client,
    ):
        text = output_up_to("Nobody waits", watcher)
        client.extend(NAME, {"x": np.arange(15)})
        text += output_up_to("writers wait for samplers. Waiting to add rows: 'actor'.", watcher)
        assert "Of the last" in text
        assert "\x1b" not in text
        interrupt(watcher)
        client.sample(NAME, 10, timeout=PATIENCE)
        client.flush()
        server.terminate()
        assert "client lost" not in server.stderr.read()


def test_it_outlasts_a_server_that_is_late_killed_or_frozen():
    def next_status_with(rows):
        while json.loads(watcher.stdout.readline())["tables"][NAME]["size"] != rows:
            pass

    with started(*WATCH, "--json", "--timeout", 0.5, cwd=".") as watcher:
        line_with("still trying", watcher)
        for rows in (1, 2):
            with serving() as server:
                with BlockingReplayClient(ADDRESS) as client:
                    client.extend(NAME, {"x": np.arange(rows)})
                next_status_with(rows)
                server.suspend()
                line_with("still trying", watcher)
                server.resume()
                with BlockingReplayClient(ADDRESS) as client:
                    client.extend(NAME, {"x": np.arange(5)})
                next_status_with(rows + 5)
            line_with("still trying", watcher)
        interrupt(watcher)


def test_an_absence_is_told_once_where_nothing_is_redrawn(capsys):
    view = TextView(lambda status: ["here"])
    for _ in range(2):
        view.show_absence("gone")
        view.show_absence("gone")
        view.show({"tables": {}})
    output = capsys.readouterr()
    assert (output.out.count("here"), output.err.count("gone")) == (2, 2)


def test_on_a_terminal_it_redraws_and_leaves_the_cursor_visible():
    def read_until(text, count=1):
        while seen.count(text) < count:
            seen.extend(os.read(screen, 1 << 16))

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    seen, command = bytearray(), [AIONET, *WATCH, "--timeout", "0.5"]
    ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, screen)
        watcher = stack.enter_context(
            subprocess.Popen(command, env=environment(TERM="xterm"), **ends)
        )
        stack.callback(watcher.kill)
        os.close(terminal)
        with serving():
            read_until(b"Nobody waits", 3)
        seen = seen[seen.index(b"Nobody waits") :]
        read_until(b"No status since")
        watcher.send_signal(signal.SIGINT)
        read_until(b"interrupted")
        assert watcher.wait(PATIENCE) == 130
    assert b"\x1b[1A\x1b[2K" in seen  # up a line, and erase it
    assert NAME.encode() not in seen
    assert b"\x1b[?25l" not in seen
    assert b"Traceback" not in seen


def test_it_ends_quietly_when_its_reader_does():
    with serving(), started(*WATCH, cwd=".") as watcher:
        watcher.stdout.readline()
        watcher.stdout.close()
        assert (watcher.wait(PATIENCE), watcher.stderr.read()) == (0, "")


def test_what_waiting_cannot_mend_is_refused():
    with serving(AIONET_TOKEN="sesame"):
        assert_refused(aionet(*WATCH, cwd="."), "AIONET_TOKEN")
    assert_refused(aionet("status", "7000", "--watch", cwd="."), "'7000'")
    assert_refused(aionet("status", ADDRESS, "--interval", 2, cwd="."), "--watch")
