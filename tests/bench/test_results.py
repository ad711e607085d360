import pytest
from scipy.stats import binom

from bench import summary
from bench.harness import BYTE_RATE, BYTES, RATE, TIME, Limit, Ratio, report
from bench.harness.failures import Corrupt, Crashed, NotMeasured
from bench.harness.intervals import interval
from bench.harness.results import Outcome, Result
from tests.bench.scripted import case, contender

TIMES = "\N{MULTIPLICATION SIGN}"


def result(unit, *targets, **figures):
    """Each contender's figures are a list of rounds, or a failure after one fine round."""
    outcomes = {
        name: Outcome([1.0], failure=rounds) if isinstance(rounds, Exception) else Outcome(rounds)
        for name, rounds in figures.items()
    }
    return Result(case(*map(contender, figures), unit=unit, targets=targets), outcomes)


def cells(table):
    rows = [line for line in table.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows[2:]]


@pytest.mark.parametrize(
    ("unit", "ratio"), [(RATE, 4), (BYTE_RATE, 4), (TIME, 0.25), (BYTES, 0.25)]
)
def test_ratio_is_of_medians_and_above_one_is_a_win(unit, ratio):
    assert result(unit, ours=[8, 900, 7], peer=[3, 2, 1]).advantage_over("peer") == ratio


@pytest.mark.parametrize(("ours", "met"), [(30, True), (29.999, False)])
def test_target_is_met_from_exactly_its_ratio(ours, met):
    assert result(RATE, Ratio(3, ["peer"]), ours=[ours], peer=[10]).passed is met


@pytest.mark.parametrize(("unit", "best", "ratio"), [(RATE, "high", 0.5), (TIME, "low", 0.25)])
def test_target_against_several_takes_the_best_of_those_named(unit, best, ratio):
    target = Ratio(1, ["low", "high"])
    (verdict,) = result(unit, target, ours=[8], low=[2], high=[16], a=[1], b=[99]).verdicts
    assert (verdict.best, verdict.reached, verdict.met) == (best, ratio, False)


@pytest.mark.parametrize("absent", ["ours", "slow"])
@pytest.mark.parametrize("failure", [NotMeasured("x"), Crashed("x"), Corrupt("x")])
def test_target_is_not_met_without_every_figure_that_it_needs(absent, failure):
    figures = {"ours": [100], "fast": [2], "slow": [1], absent: failure}
    outcome = result(RATE, Ratio(1, ["fast", "slow"]), **figures)
    assert not outcome.passed
    assert cells(report.target_table([outcome]))[0][2:] == [
        f"{absent}: {failure.status}",
        "NOT MET",
    ]


@pytest.mark.parametrize(
    ("unit", "ours", "met"),
    [(BYTES, 7300, True), (BYTES, 7301, False), (RATE, 7300, True), (RATE, 7299, False)],
)
def test_limit_is_a_ceiling_or_a_floor_by_its_unit(unit, ours, met):
    assert result(unit, Limit(7300), ours=[ours]).passed is met


@pytest.mark.parametrize(("failure", "passed"), [(NotMeasured("x"), True), (Corrupt("x"), False)])
def test_contender_outside_any_target_may_be_missing_but_not_broken(failure, passed):
    assert result(RATE, ours=[1], peer=failure).passed is passed


@pytest.mark.parametrize("count", [5, 7, 8, 11, 41])
def test_interval_is_the_narrowest_that_holds_the_median_nine_times_in_ten(count):
    low, high = interval(range(count)[::-1])
    assert low + high == count - 1
    assert 1 - 2 * binom.cdf(low, count, 0.5) >= 0.9 > 1 - 2 * binom.cdf(low + 1, count, 0.5)


@pytest.mark.parametrize("target", [Ratio(3, ["peer"]), Limit(30)])
@pytest.mark.parametrize(
    ("ours", "word"),
    [([20, 30, 31], "met"), ([20, 21, 30], "undecided"), ([20, 21, 29], "NOT MET")],
)
def test_only_a_target_that_the_whole_interval_misses_fails(target, ours, word):
    outcome = result(RATE, target, ours=ours, peer=[10] * 3)
    assert cells(report.target_table([outcome]))[0][-1] == word
    assert outcome.passed is (word != "NOT MET")


def test_a_clear_loss_to_any_rival_fails_though_the_best_is_unsteady():
    figures = {"ours": [10] * 3, "steady": [11] * 3, "unsteady": [5, 12, 12]}
    assert not result(RATE, Ratio(1, ["steady", "unsteady"]), **figures).passed


def test_the_summary_of_a_stored_run_has_intervals_targets_and_bold_losses():
    outcome = result(RATE, Ratio(3, ["slow"]), ours=[2, 4, 6], slow=[2] * 3, fast=[8] * 3)
    (stored,) = report.as_json([outcome])["cases"]
    assert summary.row(summary.result_of(outcome.case, stored)).split(" | ")[1:] == [
        "4.00 /s (2.00 /s to 6.00 /s)",
        "slow: 2.00 (1.00 to 3.00) [target 3: undecided]<br>fast: **0.500** (0.250 to 0.750) |",
    ]


def test_table_shows_medians_spread_ratios_and_causes():
    outcome = result(
        TIME, ours=[1e-5, 3e-5, 2e-5], peer=[1.5e-3], gone=NotMeasured("no"), bad=Corrupt("a\nb")
    )
    table = report.case_table(outcome)
    assert cells(table) == [
        ["ours", "20.0 µs", "10.0 µs to 30.0 µs", ""],
        ["peer", "1.50 ms", "1.50 ms to 1.50 ms", f"75.0{TIMES}"],
        ["gone", "not measured", "", ""],
        ["bad", "corrupt data", "", ""],
    ]
    assert table.endswith("- gone: not measured: no\n- bad: corrupt data: a b")


def test_extra_figures_are_shown_in_their_own_units():
    outcome = Outcome([2e-5], {"p99": [1e-4, 2e-4, 9e-4], "memory": [7135]})
    scripted = case(contender("ours"), unit=TIME, extra_units={"memory": BYTES})
    table = report.case_table(Result(scripted, {"ours": outcome}))
    assert cells(table)[0][-1] == "p99 200 µs, memory 7,135 B"


@pytest.mark.parametrize("against", [["typo"], ["ours"], [], "peer"])
def test_target_must_name_other_contenders_of_its_case(against):
    with pytest.raises(ValueError, match=r"give a list of names out of \['peer'\]"):
        case(contender("ours"), contender("peer"), targets=[Ratio(1, against)])


def test_contenders_cannot_share_a_name():
    with pytest.raises(ValueError, match="repeats a contender's name"):
        case(contender("ours"), contender("ours"))
