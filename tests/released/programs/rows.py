"""Rows and steps whose values follow from their numbers."""

import numpy as np


def rows(start, stop):
    n = np.arange(start, stop)
    pixels = (n[:, None, None] + np.arange(6).reshape(2, 3)).astype(np.uint8)
    return {"n": n, "episode": n % 3, "obs": {"pixels": pixels, "speed": n.astype(np.float32) / 2}}


def steps(start, stop):
    """One stream's steps. Episodes have seven, and terminate and are truncated in turn."""
    n = np.arange(start, stop)
    obs = np.stack([n + 100 * (n // 7), -n], axis=1).astype(np.float32)
    return {
        "obs": obs,
        "action": n,
        "reward": n.astype(np.float32),
        "next_obs": obs + np.float32([1, -1]),
        "terminated": n % 14 == 6,
        "truncated": n % 14 == 13,
    }


def first(columns):
    return {
        name: first(column) if isinstance(column, dict) else column[0]
        for name, column in columns.items()
    }
