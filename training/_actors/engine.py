"""What the supervision asks of a way to run actors."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Failure:
    what: str  # follows the actor's name in a sentence
    traceback: str = ""
    while_loading: bool = False  # `act` was never called


class Engine(Protocol):
    async def run(self, index: int, name: str) -> Failure | None:
        """Run one actor once, and return how it failed. Cancelling kills it, and waits for that."""
