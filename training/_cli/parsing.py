"""What the commands' parsers share."""

import argparse
from typing import Any, NoReturn, TypeAlias

from training._errors import InputError

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

_MAX_SECONDS = 10**9


class Parser(argparse.ArgumentParser):
    """Keeps the layout of its description, and refuses in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working with the next option added.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def seconds(text: str) -> float:
    """The type of a `--timeout`."""
    try:
        if 0 < (value := float(text)) <= _MAX_SECONDS:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number of seconds above 0, not {text!r}")
