"""The processes that share a run. `Ranks` is the interface, and is itself a run with one rank."""

from training._ranks.joining import join_ranks
from training._ranks.one import Failure, Listener, RankError, Ranks, Turn

__all__ = ["Failure", "Listener", "RankError", "Ranks", "Turn", "join_ranks"]
