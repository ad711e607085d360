import asyncio
import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rbcore import ReplayBuffer
from rbcore.service import BlockingReplayClient, ReplayServer, Table
from tests.training.cli.command import aionet, assert_one_line, assert_refused, started
from tests.waiting import PATIENCE, wait_until
from training._cli.metrics import metrics_of
from training._cli.metrics_server import MetricsServer

ADDRESS = 'address = "tcp://127.0.0.1:0"\n'
TABLE = "[tables.replay]\ncapacity = 100\n"
ODD = 'a "quote",\na newline\\ and é'
PROMTOOL = shutil.which("promtool", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@contextlib.contextmanager
def serving(folder, text):
    (folder / "server.toml").write_text(ADDRESS + text)
    with started("serve", "server.toml", cwd=folder) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield process, json.loads(line)


def scrape(url):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)) as link:
        link.request("GET", parts.path)
        return link.getresponse().read().decode()


def values(families):
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def hosts_of(process):
    sockets = process.net_connections()
    return sorted(each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The metrics of a server that has every one of them."""
    text = (
        'metrics_port = 0\nsnapshot_dir = "saved"\nsnapshot_interval = 0.05\njournal = true\n'
        f'accept_weights = true\n[tables.{json.dumps(ODD)}]\ncapacity = 10\nlimiter = "queue"\n'
    )
    with (
        serving(tmp_path_factory.mktemp("served"), text) as (_, line),
        BlockingReplayClient(line["address"]) as client,
    ):
        client.extend(ODD, {"x": np.arange(10)})
        client.ack(ODD, client.take(ODD, 7).ids[:3])
        client.publish('po"licy', np.zeros(1), version=5)
        wait_until(lambda: client.status()["snapshots"]["age_seconds"] is not None)
        return scrape(line["metrics"])


@pytest.mark.skipif(PROMTOOL is None, reason="needs promtool, from Prometheus")
def test_promtool_accepts_a_quote_and_a_newline_in_a_tables_name(page):
    def check(text):
        command = [PROMTOOL, "check", "metrics"]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    done = check(page)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    assert check(page.replace("\\n", "\n")).returncode != 0


def test_the_metrics_are_the_servers_figures_and_the_manual_lists_them(page):
    found = values(text_string_to_metric_families(page))
    names = ("rows", "capacity_rows", "inserted_rows_total", "taken_rows", "acked_rows_total")
    assert [found[f"aionet_table_{name}", ODD] for name in names] == [7, 10, 10, 4, 3]
    assert found["aionet_weights_version", 'po"licy'] == 5
    assert (found["aionet_server_connected_clients",], found["aionet_journal_failed",]) == (1, 0)
    manual = (Path(__file__).parents[3] / "docs/reference/server.md").read_text().splitlines()
    for name, *_ in found:
        _, part, rest = name.split("_", 2)
        assert any(f"`aionet_{part}_`" in row and f"`{rest}`" in row for row in manual), name


def test_the_metrics_and_the_status_count_rollouts(tmp_path):
    text = (
        'metrics_port = 0\naccept_weights = true\n[tables.r]\nbuffer = "rollouts"\ncapacity = 50\n'
        'late = ["reward"]\nmax_lag = 1\nrows_per_version = 20\n'
        'schema = { version = "int64", reward = "float32" }\n'
    )
    with serving(tmp_path, text) as (_, line), BlockingReplayClient(line["address"]) as client:
        client.publish("policy", 0, version=3)
        client.extend("r", {"version": [1, 1, 3, 3, 3, 3, 3, 3]})
        client.update("r", client.take("r", 3, missing="reward").ids, {"reward": [0, 0, 0]})
        client.take("r", 1)
        client.reserve("r", 4)
        found = values(text_string_to_metric_families(scrape(line["metrics"])))
        shown = aionet("status", line["address"], cwd=tmp_path).stdout
    names = ("stale_rows_total", "expired_rows_total", "reserved_rows")
    assert [found[f"aionet_table_{name}", "r"] for name in names] == [2, 0, 4]
    assert found["aionet_table_lacking_rows", "reward", "r"] == 5
    assert (
        "In 'r', rows reserved: 4; lacking 'reward': 5; "
        "dropped: 2 past max_lag and 0 expired, 25.0% of all added."
    ) in shown


def test_a_status_gives_only_the_figures_that_it_has():
    status = {
        "tables": {"a": {"size": 1, "rows_acked": 2}, "b": {"size": 3}},
        "snapshots": {"age_seconds": None, "error": "disk full"},
        "journal": None,
    }
    assert values(metrics_of(status)) == {
        ("aionet_table_rows", "a"): 1,
        ("aionet_table_rows", "b"): 3,
        ("aionet_table_acked_rows_total", "a"): 2,
        ("aionet_snapshot_failed",): 1,
    }


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("", []),
        ("metrics_port = 0\n", ["127.0.0.1"]),
        ('metrics_port = 0\nmetrics_host = "127.0.0.2"\n', ["127.0.0.2"]),
    ],
)
def test_it_listens_only_where_it_is_told_and_ends_with_the_server(tmp_path, text, hosts):
    with serving(tmp_path, text + TABLE) as (process, line):
        assert hosts_of(process) == ["127.0.0.1", *hosts]
        assert ("metrics" in line) == bool(hosts)
        if hosts:
            assert "aionet_table_rows" in scrape(line["metrics"])
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stderr.read()) == (130, "")


async def test_silent_connections_are_bounded_and_nothing_outlives_the_block(monkeypatch):
    monkeypatch.setattr("training._cli.metrics_server._Handler.timeout", None)
    threads = set(threading.enumerate())
    with MetricsServer("127.0.0.1", 0) as metrics, contextlib.ExitStack() as stack:
        async with (
            ReplayServer("tcp://127.0.0.1:0", {"t": Table(ReplayBuffer(1))}) as server,
            metrics.serving(server.status),
        ):
            where = metrics.server_address
            crowd = [
                stack.enter_context(socket.create_connection(where, PATIENCE)) for _ in range(17)
            ]
            assert crowd[-1].recv(1) == b""
            crowd[0].sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            crowd[0].setblocking(False)
            assert b"200" in await asyncio.get_running_loop().sock_recv(crowd[0], 100)
        assert crowd[1].recv(1) == b""
        assert set(threading.enumerate()) <= threads
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(where)


def test_a_port_in_use_fails_before_any_file_is_made(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        text = f'snapshot_dir = "saved"\nmetrics_port = {other.getsockname()[1]}\n'
        (tmp_path / "server.toml").write_text(ADDRESS + text + TABLE)
        assert_one_line(aionet("serve", "server.toml", cwd=tmp_path), 1, "in use", "metrics_port")
    assert not (tmp_path / "saved").exists()


def test_without_the_extra_it_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['prometheus_client'] = None"
    )
    (tmp_path / "server.toml").write_text(ADDRESS + "metrics_port = 0\n" + TABLE)
    done = aionet("serve", "server.toml", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert_refused(done, "metrics_port needs the 'prometheus' extra", "pip install")
