"""Results as Markdown tables and as JSON."""

import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib import metadata
from statistics import median
from typing import Any

from bench.harness.case import Case, Limit, Ratio
from bench.harness.intervals import interval
from bench.harness.results import Outcome, Result, Verdict
from bench.harness.units import Unit, three_digits

JSON_VERSION = 1


def case_table(result: Result) -> str:
    """Return a heading, one row for each contender, and the cause of each missing figure."""
    case = result.case
    rows = [["Contender", "Median", "Interval", f"{case.ours.name} against it", "Also"]]
    rows += [_contender_row(result, name) for name in result.outcomes]
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    causes = [
        f"- {name}: {outcome.status}: {' '.join(str(outcome.failure).split())}"
        for name, outcome in result.outcomes.items()
        if outcome.failure
    ]
    parts = [f"### {case.name}: {case.title}", markdown(rows), "\n".join(causes)]
    return "\n\n".join(part for part in parts if part)


def target_table(results: Sequence[Result]) -> str:
    rows = [["Case", "Target", "Measured", "Verdict"]]
    rows += [
        [
            result.case.name,
            _show_target(verdict.target, result.case.unit),
            _show_reached(verdict, result),
            result.word_for(verdict),
        ]
        for result in results
        for verdict in result.verdicts
    ]
    return "### Targets\n\n" + (markdown(rows) if rows[1:] else "These cases have none.")


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "machine": {
            "system": platform.system(),
            "architecture": platform.machine(),
            "cores": os.cpu_count(),
            "python": platform.python_version(),
            "numpy": metadata.version("numpy"),
        },
        "passed": all(result.passed for result in results),
        "cases": [_case_json(result) for result in results],
    }


def _contender_row(result: Result, name: str) -> list[str]:
    outcome, case = result.outcomes[name], result.case
    if outcome.median is None:
        return [name, outcome.status, "", "", ""]
    advantage = result.advantage_over(name)
    return [
        name,
        case.unit.show(outcome.median),
        " to ".join(map(case.unit.show, interval(outcome.values))),
        "" if advantage is None else _show_ratio(advantage, result, name),
        ", ".join(extras_of(case, outcome)),
    ]


def extras_of(case: Case, outcome: Outcome) -> list[str]:
    return [
        f"{extra} {case.extra_units.get(extra, case.unit).show(value)}"
        for extra, value in outcome.extra_medians.items()
    ]


def span(values: Sequence[float], show: Callable[[float], str]) -> str:
    """Return the interval in brackets. A single round has none."""
    return f" ({' to '.join(map(show, interval(values)))})" if len(values) > 1 else ""


def with_interval(values: Sequence[float], show: Callable[[float], str]) -> str:
    return show(median(values)) + span(values, show)


def _show_ratio(ratio: float, result: Result, name: str) -> str:
    return times(three_digits(ratio)) + span(result.ratios_to(name), three_digits)


def _show_target(target: Ratio | Limit, unit: Unit) -> str:
    if isinstance(target, Limit):
        return f"{'at least' if unit.higher_is_better else 'at most'} {unit.show(target.value)}"
    # Names may hold commas.
    rivals = ("the best of " if len(target.against) > 1 else "") + "; ".join(target.against)
    return f"{times(f'{target.times:.3g}')} {rivals}"


def _show_reached(verdict: Verdict, result: Result) -> str:
    if verdict.reached is None:
        return ", ".join(f"{name}: {result.outcomes[name].status}" for name in verdict.lacking)
    if verdict.best is None:
        return with_interval(result.outcomes[result.case.ours.name].values, result.case.unit.show)
    return f"{_show_ratio(verdict.reached, result, verdict.best)} {verdict.best}"


def times(number: str) -> str:
    return number + "\N{MULTIPLICATION SIGN}"


def markdown(rows: list[list[str]]) -> str:
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _case_json(result: Result) -> dict[str, Any]:
    case = result.case
    return {
        "name": case.name,
        "title": case.title,
        "unit": case.unit.symbol,
        "higher_is_better": case.unit.higher_is_better,
        "seconds_per_round": case.seconds,
        "ours": case.ours.name,
        "contenders": {
            name: _outcome_json(outcome) | {"ratio": result.advantage_over(name)}
            for name, outcome in result.outcomes.items()
        },
        "targets": [asdict(verdict) for verdict in result.verdicts],
    }


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "status": outcome.status,
        "cause": str(outcome.failure) if outcome.failure else None,
        "versions": outcome.versions,
        "median": outcome.median,
        "rounds": [] if outcome.failure else outcome.values,
        "extras": outcome.extra_medians,
    }
