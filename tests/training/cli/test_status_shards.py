import contextlib
import json
import re

import numpy as np
import pytest

from rbcore import ReplayBuffer
from rbcore.service import BlockingReplayClient, ReplayServer, Table
from tests.training.cli.command import (
    aionet,
    assert_one_line,
    assert_refused,
    interrupt,
    line_with,
    started,
)
from training._cli.status_text import lines

A, B, C = (f"unix://{name}.sock" for name in "abc")


@pytest.fixture(autouse=True)
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The path of a socket must be short.


@contextlib.contextmanager
def serving(address, rows):
    """Yield a server to which the client "actor" has added `rows`, and is still connected."""
    path = f"{address.removeprefix('unix://')}.toml"
    with open(path, "w") as file:
        file.write(f'address = "{address}"\n[tables.replay]\ncapacity = 1000\n')
    with started("serve", path, cwd=".") as process:
        assert process.stdout.readline(), process.stderr.read()
        with BlockingReplayClient(address, name="actor") as client:
            client.extend("replay", {"x": np.arange(rows)})
            client.flush()
            yield process


def test_it_adds_up_the_shards_and_names_one_that_is_away():
    with serving(A, 100), serving(C, 23):
        whole = aionet("status", A, C, "--json", cwd=".")
        partial = aionet("status", A, B, C, "--timeout", 2, cwd=".")
    assert (whole.returncode, partial.returncode) == (0, 0), whole.stderr + partial.stderr
    status = json.loads(whole.stdout)
    assert status["tables"]["replay"]["size"] == 123
    assert [shard["tables"]["replay"]["size"] for shard in status["shards"]] == [100, 23]
    for shard in status["shards"]:
        assert [client["name"] for client in shard["clients"]] == ["actor"]
    for line in [
        "3 shards, 1 AWAY",
        "replay +123 +2,000 ",
        f"{A} +100 .* 1  up for",
        f"{B}[ -]+AWAY",
        f"{C} +23 ",
        "actor +123 .* connected",
    ]:
        assert re.search(f"^{line}", partial.stdout, re.MULTILINE), partial.stdout


def test_a_watch_follows_shards_that_are_late_frozen_or_all_gone():
    def until(total, *present):
        while True:
            status = json.loads(watcher.stdout.readline())
            seen = tuple(shard is not None for shard in status["shards"])
            if (status["tables"]["replay"]["size"], seen) == (total, present):
                return

    watch = ("status", A, B, "--watch", "--json", "--interval", 0.05, "--timeout", 2)
    with started(*watch, cwd=".") as watcher:
        with serving(A, 100):
            until(100, True, False)
            with serving(B, 23) as second:
                until(123, True, True)
                second.suspend()
                until(100, True, False)
                second.resume()
                until(123, True, True)
        line_with("still trying", watcher)
        interrupt(watcher)


def test_servers_that_are_not_shards_of_one_table_are_refused():
    with serving(A, 1), serving(B, 1):
        assert_refused(aionet("status", A, "unix://./a.sock", cwd="."), "a.sock")
    assert_refused(aionet("status", A, "7000", cwd="."), "'7000'")
    assert_one_line(aionet("status", A, B, "--timeout", 0.2, cwd="."), 1, "a.sock")


async def test_a_shards_failures_are_shown_and_its_text_stays_text():
    async with ReplayServer(A, {"replay": Table(ReplayBuffer(10))}) as server:
        healthy = server.status()
    failed = {**healthy, "journal": {"bytes": 1, "sync_seconds": None, "error": "disk full"}}
    status = {"tables": healthy["tables"], "weights": {}, "shards": [healthy, failed]}
    [shown] = [line for line in lines([A, B], status) if "FAILED" in line]
    assert shown.startswith(f"Journal of {B}")
    assert shown.endswith("disk full")
