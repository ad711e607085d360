"""What a recipe's `act` is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rbcore.service import ReplayClient


@dataclass
class Actor:
    """One actor of a run. The command cancels `act` when the run is over."""

    settings: Any
    """The run's."""
    client: ReplayClient
    """It is connected to the run's server."""
    index: int | None
    """Its place among the run's own `actors`, or None if it came through `aionet act`."""
    rng: np.random.Generator
    """A generator of its own."""
    steps: int = 0
    """The rows that it has added, and its share of those that were there when it began."""

    async def add(self, table: str, row: Mapping[str, Any], **options: Any) -> None:
        """Add one row through `client`, and count it in `steps`.

        If it raises or is cancelled, the row was neither taken nor counted.

        Args:
            table: the name of one of the tables that `Run.serve` was given.
            row: each field's value, by name.
            options: more keywords for `ReplayClient.add`, whose errors this raises too.
        """
        await self.client.add(table, row, **options)
        self.steps += 1
