"""Times and ranges of slots as settings write them. A converter imports it, so it is light."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from training._errors import SetupError

MINUTES_A_DAY = 24 * 60
MAX_PARTITIONS = 100_000
_MAX_SLOTS = 100_000

_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(\d\d))?", re.ASCII)


def parse_time(value: object, name: str = "begin_time") -> datetime:
    """Return the time that `YYYYMMDD` or `YYYYMMDDHHMM` stands for. It has no time zone."""
    cause = ""
    if match := _TIME.fullmatch(str(value)):
        year, month, day, hour, minute = map(int, match.groups("0"))
        try:
            return datetime(year, month, day, hour, minute)
        except ValueError as error:
            cause = f" ({error})"
    raise SetupError(
        f"{name} {value!r} is not a time{cause}. "
        "Write YYYYMMDD or YYYYMMDDHHMM, such as '202601311430'."
    )


def format_time(time: datetime) -> str:
    return f"{time.year:04}{time:%m%d%H%M}"


def partition_starts(begin: datetime, minutes: int, interval: int) -> list[datetime]:
    """Return the start of each partition in `[begin, begin + minutes)`.

    Partitions start at midnight, and every `interval` minutes until the next midnight.
    """
    if minutes > MAX_PARTITIONS * interval:
        raise SetupError(
            f"a window of {minutes} minutes holds more than {MAX_PARTITIONS:,} partitions. "
            "Read it as several shorter windows."
        )
    if timedelta(minutes=minutes) > datetime.max - begin:
        raise SetupError(f"the window from {format_time(begin)} ends after the year 9999.")
    midnight = begin.replace(hour=0, minute=0)
    first = begin.hour * 60 + begin.minute
    end = first + minutes
    return [
        midnight + timedelta(minutes=start)
        for day in range(0, end, MINUTES_A_DAY)
        for start in range(day, min(day + MINUTES_A_DAY, end), interval)
        if start >= first
    ]


def expand_ranges(names: Iterable[str]) -> list[str]:
    """Return the names, with 26 of them in place of `1-26`."""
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
