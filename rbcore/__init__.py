"""Replay buffers: store experience, and draw batches of it."""

from rbcore._arrow.parquet import from_parquet, to_parquet
from rbcore._batch import Batch
from rbcore._buffer import ReplayBuffer, TransitionBuffer
from rbcore._deque_buffer import DequeBuffer
from rbcore._errors import NotEnoughData, SchemaError, SnapshotError
from rbcore._rows.ragged import Ragged
from rbcore._samplers.heap import MaxHeap, MinHeap
from rbcore._samplers.ordered import Fifo, Lifo
from rbcore._samplers.prioritized import Prioritized
from rbcore._samplers.uniform import Uniform
from rbcore._snapshot import load
from rbcore._vector_recorder import VectorRecorder
from rbcore.buffer import Buffer, BufferedData, apply_middleware

__all__ = [
    "Batch",
    "Buffer",
    "BufferedData",
    "DequeBuffer",
    "Fifo",
    "Lifo",
    "MaxHeap",
    "MinHeap",
    "NotEnoughData",
    "Prioritized",
    "Ragged",
    "ReplayBuffer",
    "SchemaError",
    "SnapshotError",
    "TransitionBuffer",
    "Uniform",
    "VectorRecorder",
    "apply_middleware",
    "from_parquet",
    "load",
    "to_parquet",
]
