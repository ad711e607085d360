"""What cases and contenders are written with.

This package is imported in the peers' environments too, so it needs only the standard library.
"""

from bench.harness.case import Case, Contender, Limit, Ratio
from bench.harness.failures import Corrupt, NotMeasured
from bench.harness.process import PEERS, Process, Program, answers
from bench.harness.timing import seconds_per_call
from bench.harness.units import BYTE_RATE, BYTES, RATE, SHARE, TIME

__all__ = [
    "BYTES",
    "BYTE_RATE",
    "PEERS",
    "RATE",
    "SHARE",
    "TIME",
    "Case",
    "Contender",
    "Corrupt",
    "Limit",
    "NotMeasured",
    "Process",
    "Program",
    "Ratio",
    "answers",
    "seconds_per_call",
]
