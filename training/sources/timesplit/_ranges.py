"""Lists of slots in which `1-26` stands for 26 names. A converter imports it, so it is light."""

import re
from collections.abc import Iterable

from training._errors import SetupError

_MAX_SLOTS = 100_000


def expand_ranges(names: Iterable[str]) -> list[str]:
    expanded: list[str] = []
    for name in names:
        if not (ends := re.fullmatch(r"([0-9]+)-([0-9]+)", name)):
            expanded.append(name)
            continue
        first, last = map(int, ends.groups())
        if not 0 <= last - first < _MAX_SLOTS:
            raise SetupError(f"the range {name} must rise, and hold at most {_MAX_SLOTS:,} slots.")
        expanded += map(str, range(first, last + 1))
    return expanded
