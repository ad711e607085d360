"""Replay buffers served over the network: actors write rows, learners sample and publish."""

from rbcore.service._blocking import BlockingReplayClient
from rbcore.service._client import ReplayClient
from rbcore.service._limiters import MinSize, Queue, SamplesPerInsert
from rbcore.service._server import ReplayServer
from rbcore.service._table import Table

__all__ = [
    "BlockingReplayClient",
    "MinSize",
    "Queue",
    "ReplayClient",
    "ReplayServer",
    "SamplesPerInsert",
    "Table",
]
