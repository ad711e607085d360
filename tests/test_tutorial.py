"""Follows the tutorial as a reader does, with its own files and real processes."""

import re
import socket
import subprocess
import sys
from pathlib import Path

from rbcore.service import BlockingReplayClient
from tests.training.cli.command import aionet, interrupt, started
from tests.waiting import PATIENCE, wait_until

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def test_the_tutorial_ends_with_each_row_trained_on_once(tmp_path):
    with socket.socket() as reserved:  # Bound but not listening, it keeps the port for the server.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        follow(tmp_path, f"tcp://127.0.0.1:{reserved.getsockname()[1]}")


def follow(folder, address):
    page = PAGE.replace("tcp://127.0.0.1:5555", address)
    *files, durable, line = re.findall(r"^```\w.*?\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)

    def save(text):
        (folder / text.split()[1]).write_text(text)

    def python(name):
        return subprocess.Popen(
            [sys.executable, name], cwd=folder, stdout=subprocess.PIPE, text=True
        )

    def last_line(process):
        output = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 0
        return output.splitlines()[-1]

    def size():
        with BlockingReplayClient(address) as client:
            return client.size("readings")

    for text in files:
        save(text)
    assert f"prints `{last_line(python('loop.py'))}`" in page

    with started("serve", "server.toml", cwd=folder) as server:
        last_line(python("actor.py"))
        assert "3,200" in aionet("status", address, cwd=folder).stdout
        assert f"and prints `{last_line(python('learner.py'))}`" in page
        assert (folder / "runs/first/report.html").exists()
        interrupt(server)

    save(durable)
    save(re.sub(r"RUN_DIR, ACK = .*\n", line, (folder / "learner.py").read_text()))
    with started("serve", "server.toml", cwd=folder) as server:
        last_line(python("actor.py"))
        with python("learner.py") as learner:
            try:
                wait_until(lambda: size() < 3200)
            finally:
                learner.kill()
        server.kill()
    with started("serve", "server.toml", cwd=folder), python("learner.py") as learner:
        last_line(python("actor.py"))
        assert f"The learner prints `{last_line(learner)}`" in page
        assert size() == 0
