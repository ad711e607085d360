"""The result line and the error line."""

import json
import math
import sys
from collections.abc import Mapping

from training._text import one_line


def print_result(figures: Mapping[str, object]) -> None:
    """Write the one JSON object that ends standard output."""
    # JSON has no NaN or infinity.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in figures.items()
    }
    print(json.dumps(finite), flush=True)


def print_error(error: Exception) -> None:
    print(f"aionet: {one_line(str(error))}", file=sys.stderr, flush=True)
