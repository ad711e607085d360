from dataclasses import replace

import pytest

from bench.harness import RATE, TIME, command, released
from bench.harness.command import main
from tests.bench.scripted import case, contender
from tools.releases import WORKING_TREE


def side(figure, **options):
    """The parameters are the same whatever the figure, as those of a released case are."""
    return contender("ours", "environment", prefix=["env", f"FIGURE={figure}"], **options)


def compare(new, old, **options):
    return released.compare(case(new, **options), replace(old, name="release"))


@pytest.mark.parametrize(
    ("unit", "figure", "cost", "passed"),
    [
        (TIME, 104, 1.04, True),
        (TIME, 106, 1.06, False),
        (RATE, 200, 0.5, True),
        (RATE, 80, 1.25, False),
    ],
)
def test_a_case_may_cost_a_twentieth_more_and_a_doubt_gets_more_starts(unit, figure, cost, passed):
    comparison = compare(side(figure), side(100), unit=unit, rounds=2)
    assert comparison.costs == pytest.approx([cost] * (4 if passed else 12))
    assert comparison.passed == passed


def test_the_order_alternates_and_each_start_has_fresh_processes(tmp_path):
    journal = tmp_path / "journal"
    compare(side(1, journal=journal), side(1, journal=journal), rounds=1)
    turns = [line.split()[1] for line in journal.read_text().splitlines()]
    a, b, c, d = dict.fromkeys(turns)
    assert turns == [a, b, b, a, c, d, d, c]


def test_a_side_that_breaks_or_does_other_work_fails_the_case():
    broken = compare(side(1), side("no number"))
    other_work = compare(contender("ours", 1), contender("ours", 1, 1))
    assert not broken.passed
    assert not other_work.passed
    assert "release: crashed: ValueError" in released.table("release", [broken])
    assert "parameters differ" in released.table("release", [other_work])


def test_the_command_fails_for_a_slower_case_and_for_one_that_has_gone(monkeypatch, capsys):
    programs = dict.fromkeys(["level", "slower"], side(10).program)
    monkeypatch.setattr(command, "build_release", lambda commit: None)
    monkeypatch.setattr(released, "released_programs", lambda release: dict(programs))
    cases = [case(side(f), name=name) for name, f in [("level", 10), ("slower", 8), ("new", 1)]]
    assert main(cases, ["--released", "level", "new"]) == 0
    assert main(cases, ["--released", "slower"]) == 1
    assert "1.250 to 1.250 | 18    | WORSE" in capsys.readouterr().out
    assert main(cases[:1], ["--released"]) == 1
    assert "have gone: slower" in capsys.readouterr().out


def test_a_releases_programs_run_in_its_own_tree_and_environment():
    words = released.released_programs(WORKING_TREE)["replay-sample"].command()
    assert words[:4] == ["env", "--chdir", str(WORKING_TREE.tree), str(WORKING_TREE.python)]
