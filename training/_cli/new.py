"""`aionet new`"""

import argparse
import importlib.util
import sys
from pathlib import Path

from training._errors import InputError
from training._recipes import COPYABLE, RECIPES

SUMMARY = "copy a recipe into a file of your own, to change and run"
DESCRIPTION = """\
Copy a recipe into a new file. It holds the settings, the network, the actors
and the learner, and uses only public names. `aionet train FILE.py` runs it,
with the same options as the recipe. An existing file is never overwritten.
"""
EXAMPLES = """\
examples:
  aionet new cartpole mine.py
  aionet train mine.py --set env=Acrobot-v1
  aionet eval runs/mine-1 --recipe mine.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="RECIPE", choices=COPYABLE, help=", ".join(COPYABLE))
    parser.add_argument("file", metavar="FILE.py", type=Path, help="the file to write")


def execute(arguments: argparse.Namespace) -> int:
    target, spec = arguments.file, importlib.util.find_spec(RECIPES[arguments.original])
    assert spec is not None
    if target.suffix != ".py":
        raise InputError(
            f"{str(target)!r} must end in .py, or `aionet train` would read it as TOML."
        )
    source = Path(str(spec.origin)).read_bytes()
    try:
        with target.open("xb") as file:
            file.write(source)
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}. Name another.") from None
    print(f"Wrote {str(target)!r}. Change it, and run it with `aionet train`.", file=sys.stderr)
    return 0
