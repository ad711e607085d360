"""A blocking pyzmq ROUTER that batches pickled calls, and three ways for tasks to call it."""

import asyncio
import itertools
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import ceil
from time import monotonic
from typing import Any

import zmq
import zmq.asyncio

from bench.calls import Array, Ask, Forward, Serving

# Plain integers, because pyzmq's enums are slow to combine.
NOBLOCK, SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
PROTOCOL = pickle.HIGHEST_PROTOCOL


@asynccontextmanager
async def serve(forward: Forward, max_size: int, max_wait: float) -> AsyncIterator[Serving]:
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger = 0
        socket.bind("tcp://127.0.0.1:*")

        def gather() -> list[tuple[Any, ...]]:
            """Frame by frame, which is quicker than `recv_multipart`. It polls only when idle."""
            batch = [(socket.recv(), *pickle.loads(socket.recv()))]
            deadline = monotonic() + max_wait
            while len(batch) < max_size:
                try:
                    batch.append((socket.recv(NOBLOCK), *pickle.loads(socket.recv())))
                except zmq.Again:
                    left = deadline - monotonic()
                    if left <= 0 or not socket.poll(ceil(1000 * left)):
                        break
            return batch

        def answer(calls: int) -> None:
            while calls:
                peers, numbers, values = zip(*gather(), strict=True)
                for peer, number, row in zip(peers, numbers, forward(list(values)), strict=True):
                    socket.send(peer, SNDMORE)
                    socket.send(pickle.dumps((number, row), PROTOCOL))
                calls -= len(peers)

        yield socket.get_string(zmq.LAST_ENDPOINT), answer


@asynccontextmanager
async def connect(address: str, callers: int, sharing: str) -> AsyncIterator[list[Ask]]:
    context = zmq.Context() if sharing == "descriptor" else zmq.asyncio.Context()

    def dealer() -> Any:
        socket = context.socket(zmq.DEALER)
        socket.connect(address)
        return socket

    try:
        if sharing == "none":
            yield [_own_socket(dealer()) for _ in range(callers)]
        else:
            share = _shared_descriptor if sharing == "descriptor" else _shared_socket
            async with share(dealer()) as ask:
                yield [ask] * callers
    finally:
        context.destroy(linger=0)


def _own_socket(socket: Any) -> Ask:
    async def ask(value: Array) -> Any:
        await socket.send(pickle.dumps((0, value), PROTOCOL))
        return pickle.loads(await socket.recv())[1]

    return ask


@asynccontextmanager
async def _shared_socket(socket: Any) -> AsyncIterator[Ask]:
    """Numbered calls on one `zmq.asyncio` socket, whose answers one task hands out."""
    loop, numbers = asyncio.get_running_loop(), itertools.count()
    waiting: dict[int, asyncio.Future[Array]] = {}

    async def hand_out() -> None:
        while True:
            number, result = pickle.loads(await socket.recv())
            waiting.pop(number).set_result(result)

    async def ask(value: Array) -> Any:
        number = next(numbers)
        answer = waiting[number] = loop.create_future()
        await socket.send(pickle.dumps((number, value), PROTOCOL))
        return await answer

    reading = asyncio.create_task(hand_out())
    try:
        yield ask
    finally:
        reading.cancel()
        await asyncio.wait([reading])


@asynccontextmanager
async def _shared_descriptor(socket: Any) -> AsyncIterator[Ask]:
    """The same on a plain socket, with its descriptor on the loop: no futures of `zmq.asyncio`."""
    loop, numbers = asyncio.get_running_loop(), itertools.count()
    waiting: dict[int, asyncio.Future[Array]] = {}
    will_look = False

    def hand_out() -> None:
        nonlocal will_look
        will_look = False
        while True:
            try:
                number, result = pickle.loads(socket.recv(NOBLOCK))
            except zmq.Again:
                return
            waiting.pop(number).set_result(result)

    def ask(value: Array) -> asyncio.Future[Array]:
        nonlocal will_look
        number = next(numbers)
        answer = waiting[number] = loop.create_future()
        socket.send(pickle.dumps((number, value), PROTOCOL))
        # The descriptor is edge-triggered, and a send may use up the edge.
        if not will_look:
            will_look = True
            loop.call_soon(hand_out)
        return answer

    loop.add_reader(socket.FD, hand_out)
    try:
        yield ask
    finally:
        loop.remove_reader(socket.FD)
