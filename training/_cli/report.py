"""`aionet report`"""

import argparse
import sys
from pathlib import Path

from training._cli.output import print_result
from training._errors import InputError
from training._text import one_line

SUMMARY = "write a run's curves, settings and failures to report.html"
DESCRIPTION = """\
Write a run's curves, settings and failures to report.html in its folder, and
print a summary as one line of JSON. It takes the folder of any run, finished or
not, from `aionet train` or from your own EpochRunner.
"""
EXAMPLES = """\
examples:
  aionet report runs/cartpole-1
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the folder with lc.csv")


def execute(arguments: argparse.Namespace) -> int:
    from training._report import REPORT_FILE, write_report

    run_dir = arguments.run_dir
    if not (run_dir / "lc.csv").exists():
        raise InputError(f"{str(run_dir)!r} holds no run. Give the folder that has its lc.csv.")
    run = write_report(run_dir)
    for note in run.notes:
        print(f"warning: {one_line(note)}", file=sys.stderr)
    print_result(
        {
            "report": str(run_dir / REPORT_FILE),
            "epochs": len(run.epochs),
            "best_epoch": run.best.epoch if run.best else None,
            "best_value": run.best.value if run.best else None,
            "failures": run.failure_count,
        }
    )
    return 0
