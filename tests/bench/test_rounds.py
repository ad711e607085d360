import os
import venv
from contextlib import suppress

import psutil
import pytest

from bench.harness import Process, Ratio, answers
from bench.harness.rounds import run_case
from tests.bench.scripted import case, contender


def outcome_of(*script, **options):
    return run_case(case(contender("ours", *script, **options))).outcomes["ours"]


def read_journal(path):
    return [(name, int(pid)) for name, pid in map(str.split, path.read_text().splitlines())]


def test_contenders_take_turns_each_in_one_lasting_process(tmp_path):
    journal = tmp_path / "journal"
    run_case(case(*(contender(name, 1, journal=journal) for name in "abc"), rounds=2))
    turns = read_journal(journal)
    assert "".join(name for name, _ in turns) == "abc" + "bca" + "cab"
    pids = {pid for _, pid in turns} - {os.getpid()}
    assert len(set(turns)) == len(pids) == 3
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("entry", ["play", "play_async", "play_in_partner"])
def test_warm_up_is_not_counted_and_extras_are_kept(entry):
    outcome = outcome_of(*({"value": x, "p99": 10 * x} for x in (99, 1, 2, 3)), entry=entry)
    assert (outcome.values, outcome.extras) == ([1, 2, 3], {"p99": [10, 20, 30]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"requires": ["no-such-peer"]}, "no-such-peer is not installed"),
        ({"environment": ".venv-absent"}, "there is no .venv-absent"),
        ({"prefix": ["no-such-command"]}, "no-such-command is not installed"),
    ],
)
def test_missing_peer_is_not_measured_and_its_target_not_met(options, cause):
    peer = contender("peer", 1, **options)
    result = run_case(case(contender("ours", 9), peer, targets=[Ratio(1, ["peer"])]))
    assert result.outcomes["peer"].status == "not measured"
    assert cause in str(result.outcomes["peer"].failure)
    assert result.outcomes["ours"].median == 9
    assert not result.passed


@pytest.mark.parametrize(
    ("entry", "step", "status", "cause"),
    [
        ("play", "raise", "crashed", "RuntimeError: the gears slipped"),
        ("play", "import", "crashed", "ModuleNotFoundError"),
        ("play", "die", "crashed", "died of signal 9"),
        ("play", "corrupt", "corrupt data", "row 7 differs"),
        ("play", float("nan"), "crashed", "positive figure"),
        ("play", None, "crashed", "positive figure"),
        ("play", 0, "crashed", "positive figure"),
        ("play_async", "corrupt", "corrupt data", "row 7 differs"),
        ("play_in_partner", "corrupt", "corrupt data", "row 7 differs"),
        ("play_in_partner", "die", "crashed", "died of signal 9"),
        ("fail_set_up", 1, "crashed", "the gears slipped"),
        ("fail_clean_up", 1, "crashed", "the gears slipped"),
    ],
)
def test_broken_peer_is_shown_as_such_and_loses_its_earlier_rounds(entry, step, status, cause):
    result = run_case(case(contender("ours", 9), contender("peer", 1, 1, step, entry=entry)))
    peer = result.outcomes["peer"]
    assert (peer.status, peer.median) == (status, None)
    assert cause in str(peer.failure)
    assert result.outcomes["ours"].values == [9, 9, 9]
    assert not result.passed


def test_last_output_of_a_dead_partner_is_kept():
    assert outcome_of("die", entry="play_in_partner").log.endswith("last words\n")


def test_hung_contender_is_ended_with_its_partners(tmp_path, monkeypatch):
    journal = tmp_path / "journal"
    hanging = contender("ours", 1, "hang", entry="play_in_partner", journal=journal)
    # Only the second round gets a short time-out, so a slow start cannot pass for the hang.
    timeouts = iter([60, 60, 0.1])
    monkeypatch.setattr(Process, "answer", lambda self, _: answers([self], next(timeouts))[0])
    assert run_case(case(hanging)).outcomes["ours"].status == "hung"
    with suppress(psutil.NoSuchProcess):
        partner = psutil.Process(read_journal(journal)[0][1])
        while partner.status() != psutil.STATUS_ZOMBIE:
            psutil.wait_procs([partner], timeout=0.01)


def test_contender_runs_under_its_prefix():
    assert outcome_of("environment", prefix=["env", "FIGURE=42"]).median == 42


def test_contender_runs_in_its_environment_which_needs_no_packages(tmp_path):
    venv.create(tmp_path, symlinks=True)
    outcome = outcome_of("prefix", entry="play_in_partner", environment=str(tmp_path))
    assert outcome.median == len(str(tmp_path))


def test_contender_runs_on_its_loop_and_reports_versions():
    outcome = outcome_of("uvloop", entry="play_async", loop="uvloop", requires=["psutil"])
    assert (outcome.median, outcome.versions) == (2, {"psutil": psutil.__version__})


def test_another_case_of_ours_can_be_the_rival():
    one = case(contender("ours", 10), name="one")
    many = case(contender("ours", 6), one.as_contender(), targets=[Ratio(0.5, ["one"])])
    (verdict,) = run_case(many).verdicts
    assert (verdict.reached, verdict.met) == (0.6, True)
