"""Contenders that use TCP get a network of their own, or the report says that they did not."""

import os
from pathlib import Path

import pytest

from bench import cases
from bench.harness import Contender, NotMeasured, Program, network
from bench.harness.command import find_cases, main
from bench.harness.rounds import run_case
from bench.pipeline.isolation import isolated
from tests.bench.scripted import case, contender

SETTING = Path("/proc/sys/net/ipv4/tcp_congestion_control")
TCP_CASES = [each for each in find_cases(cases) if each.name.startswith(("messages", "pipeline"))]


@pytest.fixture
def no_namespaces(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    network.obstacle.cache_clear()
    yield
    network.obstacle.cache_clear()


def test_contender_has_only_loopback_and_reno_and_the_host_keeps_its_setting():
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    before = SETTING.read_text()
    program = Program("tests.bench.scripted:look_at_network", own_network=True)
    outcome = run_case(case(Contender("ours", program), rounds=1)).outcomes["ours"]
    assert outcome.extra_medians == {"only lo": 1, "reno": 1}
    assert outcome.median != os.stat("/proc/self/ns/net").st_ino
    assert SETTING.read_text() == before


def test_without_namespaces_a_contender_still_runs_and_a_note_says_so(no_namespaces, capsys):
    assert main([case(contender("ours", 1))], []) == 0
    assert "Note" not in capsys.readouterr().out
    assert main([case(contender("ours", 1, own_network=True))], []) == 0
    assert capsys.readouterr().out.startswith("Note: cannot set up a network namespace")


def test_without_namespaces_an_isolated_contender_does_not_run(no_namespaces):
    params = {"name": "peer", "script": [1], "journal": None}
    with (
        pytest.raises(NotMeasured, match="network namespace"),
        isolated("tests.bench.scripted:play", params),
    ):
        pass


@pytest.mark.parametrize("each", TCP_CASES, ids=lambda each: each.name)
def test_no_tcp_contender_shares_the_network_and_every_reverb_is_isolated(each):
    for rival in each.contenders:
        if rival.program.environment == ".venv-reverb":
            assert rival.program.entry == "bench.pipeline.isolation:isolated"
        else:
            assert rival.program.own_network
