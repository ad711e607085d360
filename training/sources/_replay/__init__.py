"""Batches from a replay buffer, a table or a client."""

from training.sources._replay.batch import ReplayBatch
from training.sources._replay.loader import ReplayLoader
from training.sources._replay.mixed import MixedLoader

__all__ = ["MixedLoader", "ReplayBatch", "ReplayLoader"]
