"""`aionet export`"""

import argparse
import sys
import warnings
from pathlib import Path

from training._cli.output import print_result
from training._errors import InputError
from training._text import one_line

SUMMARY = "write the rows of a snapshot to a Parquet file"
DESCRIPTION = """\
Write the rows of a snapshot to a Parquet file, oldest first, and print their
count as one line of JSON. It takes a file from a buffer's save(), or with
--table a server's snapshot. It needs the 'arrow' extra.
"""
EXAMPLES = """\
examples:
  aionet export replay.snapshot replay.parquet
  aionet export snapshots/server.snapshot replay.parquet --table replay
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", type=Path, metavar="SNAPSHOT", help="the file to read")
    parser.add_argument("out", type=Path, metavar="OUT.parquet", help="the file to write")
    parser.add_argument("--table", metavar="NAME", help="the table of a server's snapshot")


def execute(arguments: argparse.Namespace) -> int:
    import rbcore

    snapshot, out = arguments.snapshot, arguments.out
    if not snapshot.is_file():
        raise InputError(
            f"{str(snapshot)!r} is not a file. Name a buffer's snapshot, "
            "or the server.snapshot in a server's snapshot_dir."
        )
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            rows = rbcore.to_parquet(snapshot, out, table=arguments.table)
        except (ImportError, ValueError) as error:
            raise InputError(str(error)) from None
    for note in notes:
        print(f"warning: {one_line(str(note.message))}", file=sys.stderr)
    print_result({"parquet": str(out), "rows": rows})
    return 0
