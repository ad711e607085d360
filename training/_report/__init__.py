"""`report.html`: a run's curves, settings and failures in one file. Nothing here needs torch."""

from pathlib import Path

from aionet._internal import replacing
from training._report.page import render
from training._report.record import RunRecord, read_run

REPORT_FILE = "report.html"


def write_report(folder: Path) -> RunRecord:
    """Write the report of the run in `folder`, and return what it shows.

    Raises:
        SetupError: `lc.csv` is missing, or cannot be read without guessing.
    """
    run = read_run(folder)
    with replacing(folder / REPORT_FILE) as file:
        file.write(render(run).encode())
    return run
