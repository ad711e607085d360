"""A queue of numbered rollouts, in groups of two."""

import numpy as np

from rbcore.service import RolloutQueue

SCHEMA = {"n": "int64", "prompt": "int64", "version": "int64", "tokens": ("int32", (None,))}


def queue(size=100, **options):
    return RolloutQueue(size, schema=SCHEMA, group_by="prompt", group_size=2, expire=600, **options)


async def fill(table, versions, first=0):
    """Add a group of each version. Every row has three tokens."""
    n = first + np.arange(2 * len(versions))
    tokens = [[0, 1, 2]] * len(n)
    await table.extend(
        {"n": n, "prompt": n // 2, "version": np.repeat(versions, 2), "tokens": tokens}
    )
