"""The lengths of token rows: 64 to 4,096, with a mean of 1,000. The peers import this too."""

import numpy as np

from bench.replay.rows import Numbers

SHORTEST, MEAN, LONGEST = 64, 1000, 4096

_SHARES = np.random.default_rng(0).beta(1, (LONGEST - MEAN) / (MEAN - SHORTEST), 100_003)
_LENGTHS = (SHORTEST + (LONGEST - SHORTEST) * _SHARES).round().astype(np.int64)


def lengths_of(numbers: Numbers) -> Numbers:
    return _LENGTHS[numbers % len(_LENGTHS)]
