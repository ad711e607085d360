"""Our own side of each released case, on the working tree and on a release, round by round."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from bench.harness.case import Case, Contender
from bench.harness.intervals import interval
from bench.harness.process import Program
from bench.harness.report import markdown, times
from bench.harness.rounds import run_case
from tools.releases import WORKING_TREE, Build

TOLERANCE = 1.05
# A process can be lucky with its memory for as long as it lives, so one pair proves little.
FEWEST_STARTS, MOST_STARTS = 2, 6

LIST_PROGRAMS = """
import dataclasses, json
from bench import cases
from bench.harness.command import find_cases
print(json.dumps({case.name: dataclasses.asdict(case.ours.program) for case in find_cases(cases)}))
"""


@dataclass
class Comparison:
    """The figures of a case's rounds, in pairs of the working tree's and the release's."""

    case: Case
    pairs: list[tuple[float, float]] = field(default_factory=list)
    fault: str | None = None

    @property
    def costs(self) -> list[float]:
        """How many times the release's time or memory the working tree took, in each pair."""
        return [self.case.unit.advantage(old, new) for new, old in self.pairs]

    @property
    def passed(self) -> bool:
        return self.fault is None and interval(self.costs)[0] <= TOLERANCE


def released_programs(release: Build) -> dict[str, Program]:
    """Return our side of each case that `release` has, set to run on its code, from its tree."""
    listing = subprocess.check_output([release.python, "-c", LIST_PROGRAMS], cwd=release.tree)
    programs: dict[str, Program] = {}
    for name, fields in json.loads(listing).items():
        fields["environment"] = str(release.programs.parent)
        fields["prefix"] = ["env", "--chdir", str(release.tree), *fields["prefix"]]
        programs[name] = Program(**fields)
    return programs


def compare(case: Case, released: Contender) -> Comparison:
    """Run both in turn, in fresh processes each time. If any start is too slow, run more."""
    ours, comparison = Contender(WORKING_TREE.name, case.ours.program), Comparison(case)
    if _as_sent(ours.program.params) != _as_sent(released.program.params):
        return replace(comparison, fault="its parameters differ from the release's")
    in_doubt = False
    for start in range(MOST_STARTS):
        if start >= FEWEST_STARTS and not in_doubt:
            break
        first, second = (released, ours) if start % 2 else (ours, released)
        outcomes = run_case(replace(case, ours=first, others=[second], targets=())).outcomes
        for name, outcome in outcomes.items():
            if outcome.failure:
                cause = " ".join(str(outcome.failure).split())
                return replace(comparison, fault=f"{name}: {outcome.status}: {cause}")
        pairs = list(zip(outcomes[ours.name].values, outcomes[released.name].values, strict=True))
        comparison.pairs += pairs
        in_doubt |= median(Comparison(case, pairs).costs) > TOLERANCE
    return comparison


def _as_sent(params: Mapping[str, Any]) -> str:
    return json.dumps(dict(params), sort_keys=True)


def table(release: str, comparisons: Sequence[Comparison]) -> str:
    rows = [["Case", release, "Working tree", "Cost", "Interval", "Pairs", "Verdict"]]
    return f"### Beside the release {release}\n\n" + markdown(rows + list(map(row, comparisons)))


def row(comparison: Comparison) -> list[str]:
    case, costs = comparison.case, comparison.costs
    if comparison.fault:
        return [case.name, "", "", "", "", "", f"FAILED: {comparison.fault}"]
    new, old = (case.unit.show(median(side)) for side in zip(*comparison.pairs, strict=True))
    spread = " to ".join(f"{end:.3f}" for end in interval(costs))
    verdict = "ok" if median(costs) <= TOLERANCE else "undecided" if comparison.passed else "WORSE"
    return [case.name, old, new, times(f"{median(costs):.3f}"), spread, str(len(costs)), verdict]
