import contextlib
import json
import re
import resource
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from aionet import Error
from rbcore import ReplayBuffer
from rbcore.service import BlockingReplayClient, ReplayServer, Table
from tests.training.cli.command import (
    ROOT,
    aionet,
    assert_one_line,
    line_with,
    result_line,
    started,
)
from tests.waiting import PATIENCE, wait_until
from training._cli.status_text import lines as status_lines

ADDRESS = 'address = "tcp://127.0.0.1:0"\n'
TABLE = "[tables.replay]\ncapacity = 100\n"
SAVED = 'snapshot_dir = "saved"\n'
JOURNALLED = SAVED + "journal = true\n"


@contextlib.contextmanager
def serving(folder, text, *options):
    (folder / "server.toml").write_text(ADDRESS + text)
    with started("serve", "server.toml", *options, cwd=folder) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield process, json.loads(line)["address"]


def add_ten_rows(address):
    with BlockingReplayClient(address) as client:
        client.extend("replay", {"x": np.arange(10)})


def stored_rows(address):
    with BlockingReplayClient(address) as client:
        batch = client.sample("replay", client.size("replay"), replace=False, timeout=PATIENCE)
    return sorted(batch["x"])


def wait_for_change(file):
    before = file.stat().st_mtime_ns
    wait_until(lambda: file.stat().st_mtime_ns != before)


def status(address, *options, **where):
    return aionet("status", address, "--timeout", PATIENCE, *options, **where)


@pytest.mark.usefixtures("default_sighup")
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda each: each.name
)
def test_a_signal_ends_an_idle_server_and_its_ten_rows_are_restored(tmp_path, number):
    with serving(tmp_path, SAVED + TABLE) as (process, address):
        add_ten_rows(address)
        process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number
        assert "Traceback" not in process.stderr.read()
    with serving(tmp_path, SAVED + TABLE) as (_, address):
        assert stored_rows(address) == list(range(10))


@pytest.mark.usefixtures("default_sighup")
def test_under_nohup_a_server_outlives_its_terminal(tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with serving(tmp_path, TABLE) as (process, address):
        process.send_signal(signal.SIGHUP)
        add_ten_rows(address)
        process.terminate()
        assert process.wait(PATIENCE) == 143


@pytest.mark.long
def test_clients_are_refused_before_snapshots_run_out_of_descriptors(tmp_path):
    settings = SAVED + "snapshot_interval = 0.05\n" + TABLE
    with (
        serving(tmp_path, settings) as (process, address),
        BlockingReplayClient(address) as client,
    ):
        process.rlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.ExitStack() as stack:
            where = ("127.0.0.1", int(address.rpartition(":")[2]))
            crowd = [stack.enter_context(socket.create_connection(where)) for _ in range(100)]
            assert crowd[-1].recv(1) == b""
            file = tmp_path / "saved/server.snapshot"
            for number in range(3):
                client.add("replay", {"x": number})
                client.flush()
                wait_until(file.exists)
                wait_for_change(file)
            assert client.status()["snapshots"]["error"] is None
        add_ten_rows(address)
        process.kill()
        [warning] = [line for line in process.stderr if "cannot accept" in line]
    assert "ulimit -n" in warning


def test_a_killed_server_comes_back_with_the_timers_snapshot(tmp_path):
    with serving(tmp_path, SAVED + "snapshot_interval = 0.05\n" + TABLE) as (process, address):
        add_ten_rows(address)
        file = tmp_path / "saved/server.snapshot"
        wait_until(file.exists)
        for _ in range(2):  # The next one may have begun before the rows came.
            wait_for_change(file)
        process.kill()
    with serving(tmp_path, SAVED + TABLE) as (_, address):
        assert stored_rows(address) == list(range(10))


def test_a_killed_server_with_a_journal_comes_back_with_every_flushed_row(tmp_path):
    with serving(tmp_path, JOURNALLED + TABLE) as (process, address):
        add_ten_rows(address)
        process.kill()
    with serving(tmp_path, JOURNALLED + TABLE) as (_, address):
        assert stored_rows(address) == list(range(10))


def test_a_journal_that_cannot_be_written_ends_the_command(tmp_path):
    with serving(tmp_path, JOURNALLED + "peer_timeout = 1\n" + TABLE) as (process, address):
        add_ten_rows(address)
        process.rlimit(resource.RLIMIT_FSIZE, (1, 1))
        with pytest.raises(Error), BlockingReplayClient(address, peer_timeout=1) as client:
            client.extend("replay", {"x": np.arange(10, 20)})
        assert process.wait(PATIENCE) == 1
        last = process.stderr.read().splitlines()[-1]
    assert re.match("aionet: .*journal.*too large", last)
    with serving(tmp_path, JOURNALLED + TABLE) as (_, address):
        assert stored_rows(address) == list(range(10))


def test_status_shows_the_journal_and_who_holds_rows(tmp_path):
    name = "[red]a[/red]"
    with (
        serving(tmp_path, JOURNALLED + TABLE + 'limiter = "queue"\nlease = 600') as (_, address),
        BlockingReplayClient(address, name=name) as client,
    ):
        add_ten_rows(address)
        client.ack("replay", client.take("replay", 7).ids[:3])
        text = status(address, cwd=tmp_path).stdout
    assert f"rows taken: 4 (4 by '{name}'); acknowledged: 3" in text
    assert re.search(r"Journal: [\d.]+ \w*B, the last sync took [\d.,]+ ms", text)


async def test_status_shows_a_failed_journal_and_does_without_an_older_servers_keys():
    async with ReplayServer("tcp://127.0.0.1:0", {"t": Table(ReplayBuffer(1))}) as server:
        report = server.status()
    report["journal"] = {"bytes": 0, "sync_seconds": None, "error": "disk full"}
    report["tables"]["t"]["rows_taken"] = {str(number): 1 for number in range(1000)}
    text = "\n".join(status_lines([report["address"]], report))
    assert "FAILED: disk full" in text
    assert "992 by others" in text
    del report["journal"], report["tables"]["t"]["rows_taken"], report["tables"]["t"]["rows_acked"]
    assert not re.search("Journal|taken", "\n".join(status_lines([report["address"]], report)))


def test_a_last_snapshot_that_fails_fails_the_command(tmp_path):
    with serving(tmp_path, SAVED + TABLE) as (process, address):
        add_ten_rows(address)
        (tmp_path / "saved").rename(tmp_path / "moved")
        (tmp_path / "saved").write_text("not a folder")
        process.terminate()
        assert process.wait(PATIENCE) == 1
        assert "saved" in process.stderr.read().splitlines()[-1]


def test_a_snapshot_of_another_table_is_refused_and_kept(tmp_path):
    with serving(tmp_path, SAVED + TABLE) as (process, address):
        add_ten_rows(address)
        process.terminate()
        process.wait(PATIENCE)
    (tmp_path / "other.toml").write_text(ADDRESS + SAVED + TABLE + 'buffer = "transitions"')
    assert_one_line(aionet("serve", "other.toml", cwd=tmp_path), 2, "replay")
    with serving(tmp_path, SAVED + TABLE) as (_, address):
        assert stored_rows(address) == list(range(10))


def test_status_shows_who_waits_and_keeps_names_as_text(tmp_path):
    limiter = 'limiter = "samples_per_insert"\nratio = 1\ntolerance = 10\n'
    noisy = '[tables."\\u001b[2J"]\ncapacity = 1\n'
    name = "[red]a[/red]:smile:"
    with (
        serving(tmp_path, TABLE + limiter + noisy) as (process, address),
        BlockingReplayClient(address, name=name) as client,
    ):
        client.extend("replay", {"x": np.arange(15)})
        wait_until(lambda: client.size("replay") == 10)
        text = status(address, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
        data = result_line(status(address, "--json", cwd=tmp_path).stdout)
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
        client.sample("replay", 10, timeout=PATIENCE)
    assert data["tables"]["replay"]["size"] == 10
    assert name in [each["name"] for each in data["clients"]]
    assert name in text.stdout
    assert "\x1b" not in text.stdout
    assert "for samplers" in text.stdout
    assert "numpy" in text.stderr
    assert "torch" not in text.stderr


def test_status_needs_the_servers_token_and_certificate(tmp_path, tls):
    tls.authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = tls.authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "token").write_bytes("sesame\r\n".encode("utf-8-sig"))
    files = 'tls_cert = "cert.pem"\ntls_key = "key.pem"\n'
    with serving(tmp_path, files + TABLE, "--token-file", "token") as (process, address):
        trusting = (address, "--tls-ca", "ca.pem")
        assert status(*trusting, cwd=tmp_path, AIONET_TOKEN="sesame").returncode == 0
        assert_one_line(status(*trusting, cwd=tmp_path), 2, "token", "AIONET_TOKEN")
        assert "token=" not in line_with("token", process)
        assert_one_line(status(address, cwd=tmp_path, AIONET_TOKEN="sesame"), 2, "--tls-ca")
    (tmp_path / "keyless.toml").write_text('tls_cert = "cert.pem"\n' + ADDRESS + TABLE)
    assert_one_line(aionet("serve", "keyless.toml", cwd=tmp_path), 2, "no private key", "tls_key")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_the_manuals_openssl_commands_make_files_that_work(tmp_path):
    page = (ROOT / "docs/howto/secure.md").read_text()
    (script,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    files, token = 'tls_cert = "cert.pem"\ntls_key = "key.pem"\n', ("--token-file", "token")
    with serving(tmp_path, files + TABLE, *token) as (_, address):
        assert status(address, *token, "--tls-ca", "cert.pem", cwd=tmp_path).returncode == 0


def test_a_token_in_an_argument_is_refused_without_being_shown(tmp_path):
    result = aionet("serve", "server.toml", "--token", "sesame", cwd=tmp_path)
    assert_one_line(result, 2, "AIONET_TOKEN")
    assert "sesame" not in result.stderr


def test_a_port_that_another_program_holds_fails_both_commands_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        (tmp_path / "server.toml").write_text(f'address = "{address}"\n{TABLE}')
        assert_one_line(aionet("serve", "server.toml", cwd=tmp_path), 1, "in use")
        assert_one_line(aionet("status", address, "--timeout", 0.2, cwd=tmp_path), 1, address)


def test_a_malformed_address_is_wrong_input(tmp_path):
    (tmp_path / "server.toml").write_text(f'address = "7000"\n{TABLE}')
    assert_one_line(aionet("serve", "server.toml", cwd=tmp_path), 2, "'7000'")
    assert_one_line(aionet("status", "7000", cwd=tmp_path), 2, "'7000'")


def test_clients_publish_weights_if_the_file_allows_it(tmp_path):
    text = "accept_weights = true\nmax_weight_bytes = 1_000_000\n" + TABLE
    with serving(tmp_path, text) as (_, address), BlockingReplayClient(address) as client:
        assert client.publish("policy", np.arange(100_000)) == 1
        with pytest.raises(ValueError, match="max_weight_bytes is 1000000"):
            client.publish("policy", np.arange(200_000))
        assert client.latest("policy")[1].tolist() == list(range(100_000))
