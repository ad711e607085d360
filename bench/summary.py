"""Prints the tables of docs/performance.md, from the JSON of one run of `python -m bench`."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from bench import cases
from bench.harness import Case, Limit, NotMeasured, report
from bench.harness.command import find_cases
from bench.harness.results import Outcome, Result
from bench.harness.units import three_digits


def result_of(case: Case, stored: dict[str, Any]) -> Result:
    outcomes = {}
    for name, each in stored["contenders"].items():
        extras = {extra: [value] for extra, value in each["extras"].items()}
        failure = None if each["rounds"] else NotMeasured(each["cause"])
        outcomes[name] = Outcome(each["rounds"], extras, failure=failure)
    return Result(case, outcomes)


def row(result: Result) -> str:
    """Losses are bold. A target stands beside the figure that decides it."""
    case, ours = result.case, result.outcomes[result.case.ours.name]
    notes: dict[str | None, str] = {}
    for verdict in result.verdicts:
        target = verdict.target
        goal = case.unit.show(target.value) if isinstance(target, Limit) else f"{target.times:.3g}"
        notes[verdict.best] = f" [target {goal}: {result.word_for(verdict).lower()}]"
    figure = report.with_interval(ours.values, case.unit.show) + notes.get(None, "")
    others = []
    for name in list(result.outcomes)[1:]:
        if (ratio := result.advantage_over(name)) is None:
            others.append(f"{name}: not measured")
        else:
            shown = f"**{three_digits(ratio)}**" if ratio < 1 else three_digits(ratio)
            spread = report.span(result.ratios_to(name), three_digits)
            others.append(f"{name}: {shown}{spread}{notes.get(name, '')}")
    cells = (
        f"`{case.name}`: {case.title}",
        "<br>".join([figure, *report.extras_of(case, ours)]),
        "<br>".join(others),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.summary", description=__doc__)
    parser.add_argument("results", type=Path, help="what --json wrote")
    known = {case.name: case for case in find_cases(cases)}
    stored = json.loads(parser.parse_args().results.read_text())["cases"]
    for family, group in itertools.groupby(stored, lambda case: case["name"].split("-")[0]):
        print(f"## {family}\n\n| Case | aionet | Ratio against |\n|---|---|---|")
        print(*(row(result_of(known[each["name"]], each)) for each in group), "", sep="\n")


if __name__ == "__main__":
    main()
