"""Batches from a replay buffer, a table or a client."""

from training.sources._replay.batch import ReplayBatch
from training.sources._replay.loader import ReplayLoader

__all__ = ["ReplayBatch", "ReplayLoader"]
