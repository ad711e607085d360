"""Replay buffers served over the network: actors write rows, learners sample and publish."""

from rbcore.service._client.blocking import BlockingReplayClient
from rbcore.service._client.client import ReplayClient
from rbcore.service._protocol import ServerFinished, ServerRestarted
from rbcore.service._rollouts.queue import RolloutQueue
from rbcore.service._server.server import ReplayServer
from rbcore.service._table.limiters import MinSize, Queue, SamplesPerInsert
from rbcore.service._table.table import Table

__all__ = [
    "BlockingReplayClient",
    "MinSize",
    "Queue",
    "ReplayClient",
    "ReplayServer",
    "RolloutQueue",
    "SamplesPerInsert",
    "ServerFinished",
    "ServerRestarted",
    "Table",
]
