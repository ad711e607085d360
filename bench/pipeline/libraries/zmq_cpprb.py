"""cpprb behind blocking pyzmq and pickle: rows by PUSH and PULL, and batches on request.

With `out_of_band`, arrays travel beside the pickle in frames of their own, which are not copied.
That pays only for large arrays. Both ends of a socket must agree on it.
"""

import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import cpprb  # type: ignore[import-not-found]
import numpy as np
import zmq

from bench.pipeline.libraries import split
from bench.replay.rows import Columns

READS_PER_POLL = 32  # a poll for each message is slower, and no limit would starve the learner
PREFETCH = 2  # as ours
QUEUE_BYTES = 16 << 20  # as ours
CHUNK_ROWS = 64


@contextmanager
def _context() -> Iterator[Any]:
    context = zmq.Context()
    try:
        yield context
    finally:
        context.destroy(linger=0)


def _bind(socket: Any) -> str:
    return f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"


def _send_frames(socket: Any, message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=buffers.append)
    socket.send_multipart([head, *buffers], copy=False)


def _receive_frames(socket: Any, flags: int = 0) -> Any:
    head, *buffers = socket.recv_multipart(flags, copy=False)
    return pickle.loads(head, buffers=buffers)


def _sending(socket: Any, out_of_band: bool) -> Any:
    return partial(_send_frames, socket) if out_of_band else socket.send_pyobj


def _receiving(socket: Any, out_of_band: bool) -> Any:
    return partial(_receive_frames, socket) if out_of_band else socket.recv_pyobj


def _chunks_in_queue(example: Columns) -> int:
    """The default of 1,000 would let gigabytes of frames pile up, and fresh memory is slow."""
    return QUEUE_BYTES // (CHUNK_ROWS * sum(value.nbytes for value in example.values()))


class Gatherer:
    """Copies rows into columns in the actor, and sends those when they are full."""

    _count: int
    _columns: list[tuple[str, Any]]

    def __init__(self, example: Columns, send: Callable[[Columns], None]) -> None:
        self._example, self._send = example, send
        self._start_chunk()

    def add(self, row: Columns) -> None:
        index = self._count
        for name, column in self._columns:
            column[index] = row[name]
        self._count = index + 1
        if self._count == CHUNK_ROWS:
            self.flush()

    def flush(self) -> None:
        if self._count:
            self._send({name: column[: self._count] for name, column in self._columns})
            self._start_chunk()

    def _start_chunk(self) -> None:
        # New arrays, because ZeroMQ may still be reading the last ones.
        self._count = 0
        self._columns = [
            (name, np.empty((CHUNK_ROWS, *value.shape), value.dtype))
            for name, value in self._example.items()
        ]


class Server:
    def __init__(
        self,
        context: Any,
        example: Columns,
        capacity: int,
        rows_out_of_band: bool = False,
        batches_out_of_band: bool = False,
    ) -> None:
        fields = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in example.items()}
        self._buffer, self._context = cpprb.ReplayBuffer(capacity, fields), context
        self._rows, self._requests = context.socket(zmq.PULL), context.socket(zmq.REP)
        if rows_out_of_band:
            self._rows.rcvhwm = _chunks_in_queue(example)
        self._receive_rows = _receiving(self._rows, rows_out_of_band)
        self._send_batch = _sending(self._requests, batches_out_of_band)
        self._receipts: dict[str, Any] = {}
        self.address = f"{_bind(self._rows)} {_bind(self._requests)}"
        self.inserted, self.stopping = 0, False

    def run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._rows, zmq.POLLIN)
        poller.register(self._requests, zmq.POLLIN)
        while not self.stopping:
            ready = dict(poller.poll(200))
            if self._requests in ready:
                self._send_batch(self._buffer.sample(self._requests.recv_pyobj()))
            if self._rows in ready:
                with suppress(zmq.Again):
                    self._insert_some()

    def _insert_some(self) -> None:
        for _ in range(READS_PER_POLL):
            message = self._receive_rows(zmq.NOBLOCK)
            if isinstance(message, str):
                self._confirm(message)
            else:
                self._buffer.add(**message)
                self.inserted += getattr(message["reward"], "size", 1)

    def _confirm(self, address: str) -> None:
        if address not in self._receipts:
            self._receipts[address] = self._context.socket(zmq.PUSH)
            self._receipts[address].connect(address)
        self._receipts[address].send(b"")


@asynccontextmanager
async def server(example: Columns, capacity: int, **options: bool) -> AsyncIterator[object]:
    with _context() as context:
        serving = Server(context, example, capacity, **options)
        thread = threading.Thread(target=serving.run)
        thread.start()
        try:
            yield serving.address, lambda: serving.inserted
        finally:
            serving.stopping = True
            thread.join()


@asynccontextmanager
async def writer(
    address: str, example: Columns, width: int, out_of_band: bool = False, gather: bool = False
) -> AsyncIterator[object]:
    with _context() as context:
        rows, receipts = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        if out_of_band:
            rows.sndhwm = _chunks_in_queue(example)
        rows.connect(address.split()[0])
        return_address = _bind(receipts)
        send = _sending(rows, out_of_band)
        gatherer = Gatherer(example, send)
        insert = gatherer.add if gather else send

        async def write(calls: Sequence[Columns]) -> None:
            for fields in calls:
                insert(fields)

        async def flush() -> None:
            gatherer.flush()
            send(return_address)
            receipts.recv()

        yield partial(split, width=width), write, flush


@asynccontextmanager
async def sampler(address: str, size: int, out_of_band: bool = False) -> AsyncIterator[object]:
    with _context() as context:
        socket = context.socket(zmq.DEALER)
        socket.connect(address.split()[1])
        receive_batch, asked = _receiving(socket, out_of_band), 0

        async def sample() -> Any:
            nonlocal asked
            while asked <= PREFETCH:
                socket.send(b"", zmq.SNDMORE)
                socket.send_pyobj(size)
                asked += 1
            socket.recv()
            asked -= 1
            return receive_batch()

        yield sample
