import json
import subprocess
import sys

import pytest

from bench.harness import Ratio
from bench.harness.command import choose, main
from bench.harness.process import ROOT
from tests.bench.scripted import case, contender

CASES = [
    case(contender("ours", 6), contender("peer", 2), name=name, targets=[Ratio(times, ["peer"])])
    for name, times in [("easy", 3), ("hard", 4)]
]


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        ([], {"add", "add-256", "sample-256"}),
        (["add"], {"add"}),
        (["ad"], {"add", "add-256"}),
        (["*256"], {"add-256", "sample-256"}),
        (["add", "s"], {"add", "sample-256"}),
    ],
)
def test_names_are_chosen_exactly_or_by_prefix_or_glob(patterns, chosen):
    assert choose(["add", "add-256", "sample-256"], patterns, "case") == chosen


def test_exit_status_tells_whether_every_target_was_met(capsys):
    assert main(CASES, ["easy"]) == 0
    assert "NOT MET" not in capsys.readouterr().out
    assert main(CASES, []) == 1
    assert capsys.readouterr().out.count("NOT MET") == 1


def test_json_holds_every_round_and_the_verdict(tmp_path):
    path = tmp_path / "results.json"
    main(CASES, ["hard", "--rounds", "2", "--json", str(path)])
    written = json.loads(path.read_text())
    del written["machine"]
    assert written == json.loads((ROOT / "tests/bench/results-v1.json").read_text())


def test_peer_left_out_is_not_measured_and_its_target_not_met(capsys):
    assert main(CASES, ["easy", "--only", "ours"]) == 1
    assert "peer: not measured: left out of this run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["typo"], "no case matches 'typo'; there are: easy, hard"),
        (["--only", "typo"], "no contender matches 'typo'; there are: ours, peer"),
        (["--rounds", "0"], "must be above zero"),
        (["--seconds", "nan"], "must be above zero"),
        (["--json", "absent/results.json"], "a folder that exists"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(CASES, argv)
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


def test_real_cases_are_listed_without_any_peer():
    command = [sys.executable, "-m", "bench", "--list"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    names = {line.partition(":")[0] for line in listing.splitlines()}
    assert names >= {"messages-64B", "messages-dict", "replay-sample"}
