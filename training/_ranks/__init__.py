"""The processes that share a run. `Ranks` is the interface, and is itself a run with one rank."""

from training._ranks.many import join_ranks
from training._ranks.one import AlarmListener, Failure, Ranks, StepVote

__all__ = ["AlarmListener", "Failure", "Ranks", "StepVote", "join_ranks"]
