"""cpprb behind blocking pyzmq and pickle: rows by PUSH and PULL, and batches on request."""

import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import cpprb  # type: ignore[import-not-found]
import zmq

from bench.pipeline.libraries import split
from bench.replay.rows import Columns

READS_PER_POLL = 32  # a poll for each message is slower, and no limit would starve the learner
PREFETCH = 2  # as ours


@contextmanager
def _context() -> Iterator[Any]:
    context = zmq.Context()
    try:
        yield context
    finally:
        context.destroy(linger=0)


def _bind(socket: Any) -> str:
    return f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"


class Server:
    def __init__(self, context: Any, example: Columns, capacity: int) -> None:
        fields = {k: {"shape": v.shape or 1, "dtype": v.dtype} for k, v in example.items()}
        self._buffer, self._context = cpprb.ReplayBuffer(capacity, fields), context
        self._rows, self._requests = context.socket(zmq.PULL), context.socket(zmq.REP)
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
                self._requests.send_pyobj(self._buffer.sample(self._requests.recv_pyobj()))
            if self._rows in ready:
                with suppress(zmq.Again):
                    self._insert_some()

    def _insert_some(self) -> None:
        for _ in range(READS_PER_POLL):
            message = self._rows.recv_pyobj(zmq.NOBLOCK)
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
async def server(example: Columns, capacity: int) -> AsyncIterator[object]:
    with _context() as context:
        serving = Server(context, example, capacity)
        thread = threading.Thread(target=serving.run)
        thread.start()
        try:
            yield serving.address, lambda: serving.inserted
        finally:
            serving.stopping = True
            thread.join()


@asynccontextmanager
async def writer(address: str, example: Columns, width: int) -> AsyncIterator[object]:
    with _context() as context:
        rows, receipts = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        rows.connect(address.split()[0])
        return_address = _bind(receipts)

        async def write(calls: Sequence[Columns]) -> None:
            for fields in calls:
                rows.send_pyobj(fields)

        async def flush() -> None:
            rows.send_pyobj(return_address)
            receipts.recv()

        yield partial(split, width=width), write, flush


@asynccontextmanager
async def sampler(address: str, size: int) -> AsyncIterator[object]:
    with _context() as context:
        socket = context.socket(zmq.DEALER)
        socket.connect(address.split()[1])
        asked = 0

        async def sample() -> Any:
            nonlocal asked
            while asked <= PREFETCH:
                socket.send(b"", zmq.SNDMORE)
                socket.send_pyobj(size)
                asked += 1
            socket.recv()
            asked -= 1
            return socket.recv_pyobj()

        yield sample
