"""Where the stones of a handicap stand, for records that give only their number."""

import re

_COUNT = re.compile(rb"\+?0*([2-9])(?![0-9])")
_SMALLEST_BOARD = 7
_SMALLEST_WITH_FOURTH_LINE = 13


def handicap_layouts(header: dict[str, bytes], size: int) -> list[list[int]]:
    """The points that HA may stand for, the Go Text Protocol's fixed ones first."""
    found = _COUNT.match(header.get("HA", b""))
    if found is None or size < _SMALLEST_BOARD:
        return []
    count = int(found[1])
    if count > 4 and (size % 2 == 0 or size == _SMALLEST_BOARD):
        return []
    near = 3 if size >= _SMALLEST_WITH_FOURTH_LINE else 2
    middle, far = size // 2, size - 1 - near
    corners = [(far, near), (near, far), (near, near), (far, far)]
    sides = [(middle, near), (middle, far), (far, middle), (near, middle)]
    has_centre = count > 4 and count % 2 == 1
    layouts = [(corners + sides)[: count - has_centre] + [(middle, middle)] * has_centre]
    if count == 3:  # in Japan, the third stone takes the other corner
        layouts.append([*corners[:2], corners[3]])
    return [[row * size + column for row, column in layout] for layout in layouts]
