"""Importing this plants the bug that PLANTED_BUG names in every row that an actor writes.

Gymnasium imports it, in each process, for `--set env=tests.pipeline.planted:Chain-v0`.
"""

import os
import random

from rbcore.service import ReplayClient
from tests.pipeline import envs


def next_obs_off_by_one(row):
    return [{**row, "next_obs": row["obs"]}]


def truncation_as_termination(row):
    return [{**row, "terminated": row["terminated"] or row["truncated"], "truncated": False}]


class StreamsMixed:
    """Interleaves the rows of a second environment, and takes the two for one stream.

    Each row's successor is then the next row to arrive, whichever environment made it.
    """

    def __init__(self):
        self._other = envs.gymnasium.make("Chain-v0")
        self._obs = self._other.reset()[0].copy()
        self._held = None

    def __call__(self, row):
        other = self._step_other()
        pairs = [(self._held, row), (row, other)] if self._held else [(row, other)]
        self._held = other
        return [{**first, "next_obs": second["obs"]} for first, second in pairs]

    def _step_other(self):
        action = random.choice((3, 4))
        seen, reward, terminated, truncated, _ = self._other.step(action)
        row = {"obs": self._obs, "action": action, "reward": reward}
        self._obs = (self._other.reset()[0] if terminated or truncated else seen).copy()
        return {**row, "terminated": terminated, "truncated": truncated}


BUGS = {
    "next_obs off by one": next_obs_off_by_one,
    "truncation as termination": truncation_as_termination,
    "streams mixed": StreamsMixed(),
}


def plant(bug):
    sound_add = ReplayClient.add

    async def add(self, table, row):
        for damaged in bug(row):
            await sound_add(self, table, damaged)

    ReplayClient.add = add


plant(BUGS[os.environ["PLANTED_BUG"]])
