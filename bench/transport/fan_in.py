"""Messages a second into one receiver, from many senders that share a process, a task for each."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import chain, cycle, islice
from time import monotonic
from types import SimpleNamespace

import aionet
from bench.harness import Corrupt, Program
from bench.transport.ends import both_ends
from bench.transport.payloads import Bytes
from bench.transport.stream import Stream


@contextmanager
def rate(senders: int, size: int, take_turns: bool) -> Iterator[Callable[[float], float]]:
    """Yield the round, in which a batch is one message from each sender.

    With `take_turns` a task yields to the loop after each message, so it never sends a burst.
    """
    params = {"senders": senders, "size": size}
    with both_ends(
        Program(f"{__name__}:sending_end", params | {"take_turns": take_turns}),
        Program(f"{__name__}:receiving_end", params),
    ) as ends:
        yield Stream(*ends).run_round


def _sequences(senders: int, size: int) -> dict[str, Iterator[bytes]]:
    """Return each sender's endless messages, by its name. Each starts at a different one."""
    messages = list(chain.from_iterable(Bytes(size).batches))
    return {str(n): cycle(messages[n:] + messages[:n]) for n in range(senders)}


@asynccontextmanager
async def sending_end(
    senders: int, size: int, take_turns: bool, address: str
) -> AsyncIterator[object]:
    sequences = _sequences(senders, size)
    async with AsyncExitStack() as stack:
        outlets = {
            name: await stack.enter_async_context(aionet.Sender(address, name=name))
            for name in sequences
        }

        async def send_as(name: str, count: int) -> None:
            outlet = outlets[name]
            for message in islice(sequences[name], count):
                await outlet.send(message)
                if take_turns:
                    await asyncio.sleep(0)
            await outlet.flush()

        async def send(batches: int) -> float:
            began = monotonic()
            await asyncio.gather(*(send_as(name, batches) for name in outlets))
            return began

        yield SimpleNamespace(send=send)


@asynccontextmanager
async def receiving_end(senders: int, size: int) -> AsyncIterator[object]:
    expected = _sequences(senders, size)
    async with aionet.Receiver("tcp://127.0.0.1:0", senders=senders) as inlet:

        async def receive(batches: int, check_all: bool) -> tuple[int, float]:
            for _ in range(batches * senders):
                message = await inlet.recv()
                if message.data != next(expected[message.sender]):
                    raise Corrupt(
                        f"a message of sender {message.sender} was changed, lost, repeated or "
                        "reordered"
                    )
            return batches * senders, monotonic()

        yield SimpleNamespace(address=lambda: inlet.address, receive=receive)
