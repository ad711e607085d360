"""The command line: choose cases, run them, and report."""

import argparse
import importlib
import json
import math
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

from bench.harness import network, released, report
from bench.harness.case import Case, Contender
from bench.harness.results import Result
from bench.harness.rounds import run_case
from tools.releases import RELEASES, BuildError, build_release


def find_cases(package: ModuleType) -> list[Case]:
    """Return the `CASES` of every module in `package`."""
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    cases = [case for module in modules for case in importlib.import_module(module.name).CASES]
    names = [case.name for case in cases]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"more than one case is called {', '.join(repeated)}; rename one")
    return cases


def choose(names: Sequence[str], patterns: Sequence[str], kind: str) -> set[str]:
    """Return the names that match a pattern: exactly if possible, else by glob or prefix."""
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or name.startswith(pattern)}
        if not found:
            known = ", ".join(dict.fromkeys(names))
            raise LookupError(f"no {kind} matches {pattern!r}; there are: {known}")
        chosen |= {pattern} if pattern in found else found
    return chosen


def main(cases: Sequence[Case], argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if options.released and (options.only or options.json):
        parser.error("--released runs only our own side, and takes neither --only nor --json")
    try:
        names = choose([case.name for case in cases], options.cases, "case")
        cases = [case for case in cases if case.name in names]
        contenders = [contender.name for case in cases for contender in case.contenders]
        wanted = choose(contenders, options.only, "contender")
    except LookupError as error:
        parser.error(str(error))
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write {options.json}; name a file in a folder that exists")
    if options.list:
        for case in cases:
            print(f"{case.name}: {case.title} ({', '.join(c.name for c in case.contenders)})")
        return 0
    rounds, seconds = options.rounds, options.seconds
    cases = [replace(c, rounds=rounds or c.rounds, seconds=seconds or c.seconds) for c in cases]
    if options.released:
        try:
            passed = [_compare_with(each, cases, every=not options.cases) for each in RELEASES]
        except BuildError as error:
            parser.exit(1, f"error: {error}\n")
        return 0 if all(passed) else 1
    _note_shared_network(cases)
    results = [_run_and_print(case, wanted) for case in cases]
    print(report.target_table(results))
    if options.json:
        options.json.write_text(json.dumps(report.as_json(results), indent=2) + "\n")
    return 0 if all(result.passed for result in results) else 1


def _compare_with(release: str, cases: Sequence[Case], *, every: bool) -> bool:
    """Print the comparison. With `every`, a released case that `cases` lacks is a failure."""
    programs = released.released_programs(build_release(release))
    comparisons = []
    for case in cases:
        if case.name in programs:
            comparisons.append(released.compare(case, Contender(release, programs.pop(case.name))))
            print(*filter(None, released.row(comparisons[-1])), sep="  ", file=sys.stderr)
    print(released.table(release, comparisons) if comparisons else f"{release} has no such case.")
    if gone := every and programs:
        print(f"\nFAILED: these released cases have gone: {', '.join(gone)}")
    return not gone and all(comparison.passed for comparison in comparisons)


def _note_shared_network(cases: Sequence[Case]) -> None:
    uses_tcp = any(each.program.own_network for case in cases for each in case.contenders)
    if uses_tcp and (obstacle := network.obstacle()):
        print(
            f"Note: {obstacle}. The peers use this host's congestion control, and aionet uses "
            "Reno. Unless the host's is Reno too, the ratios over TCP may flatter aionet.\n"
        )


def _run_and_print(case: Case, wanted: set[str]) -> Result:
    result = run_case(case, wanted.__contains__)
    for name, outcome in result.outcomes.items():
        if outcome.broken and outcome.log:
            print(f"Last output of {name} in {case.name}:\n{outcome.log}", file=sys.stderr)
    print(report.case_table(result), end="\n\n", flush=True)
    return result


def positive(kind: type[float] | type[int]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (number := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero and finite, not {text}")
        return number

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Measure this project against its peers, in interleaved rounds.",
        epilog="Exit status: 1 for a clear miss or a missing figure, 2 for wrong usage, else 0.",
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a name, prefix or glob (default: all)")
    add("--list", action="store_true", help="show the cases and their contenders; run nothing")
    add("--released", action="store_true", help="compare with the released code, not the peers")
    add("--only", action="append", default=[], metavar="NAME", help="a contender; repeat for more")
    add("--rounds", type=positive(int), help="counted rounds (default: the case's own)")
    add("--seconds", type=positive(float), help="length of a round (default: the case's own)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, with every round")
    return parser
