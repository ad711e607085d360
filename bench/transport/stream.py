"""Messages a second, from a sender's process to a receiver's, over one lasting connection."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib import import_module
from time import monotonic  # one clock for all processes
from types import SimpleNamespace
from typing import Any

from bench.harness import Corrupt, Process, Program, answers
from bench.transport.ends import both_ends
from bench.transport.payloads import BATCHES, make_payload

# Enough to fill the kernel's buffers several times over, so that messages get split.
FULL_CHECK_SECONDS = 0.1


@contextmanager
def rate(
    library: str,
    payload: dict[str, Any],
    loop: str,
    sending: dict[str, Any] | None = None,
    receiving: dict[str, Any] | None = None,
    per_message: int = 1,
) -> Iterator[Callable[[float], float]]:
    """Start both ends, and yield the round. This process only waits while they work.

    `sending` and `receiving` are options for the library's ends. Each message counts as
    `per_message`, so its size gives bytes a second.
    """
    module = library if "." in library else f"bench.transport.libraries.{library}"
    params = {"library": module, "payload": payload}
    with both_ends(
        Program(f"{__name__}:sending_end", params | (sending or {}), loop=loop),
        Program(f"{__name__}:receiving_end", params | (receiving or {}), loop=loop),
    ) as ends:
        stream = Stream(*ends)
        yield lambda seconds: stream.run_round(seconds) * per_message


class Stream:
    """Rounds have a set count, chosen from the last rate, so neither end watches the clock."""

    def __init__(self, sender: Process, receiver: Process) -> None:
        self._sender, self._receiver = sender, receiver
        batches = BATCHES
        self._transfer(batches, check_all=True)  # some libraries connect on first use
        while (elapsed := self._transfer(batches, check_all=True)[1]) < FULL_CHECK_SECONDS:
            batches *= 2
        self._batch_seconds = elapsed / batches

    def run_round(self, seconds: float) -> float:
        batches = max(BATCHES, round(seconds / self._batch_seconds))
        messages, elapsed = self._transfer(batches, check_all=False)
        self._batch_seconds = elapsed / batches
        return messages / elapsed

    def _transfer(self, batches: int, *, check_all: bool) -> tuple[int, float]:
        self._receiver.request("receive", batches=batches, check_all=check_all)
        self._sender.request("send", batches=batches)
        (messages, ended), began = answers([self._receiver, self._sender])
        return messages, ended - began


@asynccontextmanager
async def sending_end(
    library: str, payload: dict[str, Any], address: Any, **options: Any
) -> AsyncIterator[object]:
    messages = make_payload(**payload)
    async with import_module(library).sender(address, messages, **options) as (send_each, flush):

        async def send(batches: int) -> float:
            began = monotonic()
            for number in range(batches):
                await send_each(messages.batches[number % BATCHES])
            await flush()
            return began

        yield SimpleNamespace(send=send)


@asynccontextmanager
async def receiving_end(
    library: str, payload: dict[str, Any], **options: Any
) -> AsyncIterator[object]:
    messages = make_payload(**payload)
    async with import_module(library).receiver(messages, **options) as (address, receive_some):

        async def receive(batches: int, check_all: bool) -> tuple[int, float]:
            check = messages.is_intact if check_all else messages.is_in_order
            for number in range(batches):
                received = await receive_some(messages.batch_length)
                _require(check, received, number)
            ended = monotonic()
            _require(messages.is_intact, received, batches - 1)
            return batches * messages.batch_length, ended

        yield SimpleNamespace(address=lambda: address, receive=receive)


def _require(check: Callable[[list[Any], int], bool], received: list[Any], number: int) -> None:
    try:
        passed = check(received, number % BATCHES)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Corrupt(f"a message in batch {number} has the wrong form: {error!r}") from error
    if not passed:
        raise Corrupt(f"a message in batch {number} was changed, lost, repeated or reordered")
