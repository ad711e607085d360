"""The result line, the error line, and the wording of both errors and logs."""

import json
import math
import re
import sys
from collections.abc import Mapping

from training._text import one_line, printable

# The library's advice names Python's arguments.
_COMMAND_TERMS = {
    "token=": "AIONET_TOKEN or --token-file",
    "ssl=": "the TLS options (a client's --tls-ca or --tls, a server's --tls-cert or tls_cert)",
    "table=": "--table",
    "recipe=": "--recipe",
    "resume=True": "--resume",
    "journal=True": "journal = true",
}
_TRACEBACK = "\nTraceback (most recent call last):"
# Whole words only, so that a path, or a log's field such as table='jobs', is left as it is.
_PYTHON_TERM = re.compile(rf"(?<= )({'|'.join(_COMMAND_TERMS)})(?=[.,;]|['\"]?(?: |$))")


def print_result(figures: Mapping[str, object]) -> None:
    """Write the one JSON object that ends standard output."""
    # JSON has no NaN or infinity.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in figures.items()
    }
    print(json.dumps(finite), flush=True)


def print_error(error: Exception) -> None:
    print(f"aionet: {in_command_terms(str(error))}", file=sys.stderr, flush=True)


def in_command_terms(text: str) -> str:
    """Return a message of the library as one line, with options in place of arguments.

    An actor's traceback at its end keeps its lines.
    """
    text, mark, frames = text.partition(_TRACEBACK)
    line = one_line(_PYTHON_TERM.sub(lambda term: _COMMAND_TERMS[term[0]], text))
    return line + mark + "\n".join(map(printable, frames.split("\n")))
