"""The port for workers that are plain ZeroMQ DEALER sockets."""

import asyncio
import contextlib

from aionet._internal import Address, Tasks
from training._distribution import missing
from training._errors import SetupError
from training.sources.selfplay._coordinator import Tally, ignore_malformed

try:
    import zmq
    import zmq.asyncio
except ImportError as error:
    raise SetupError(missing("zmq", "zmq_address=")) from error

_MAX_FRAME_BYTES = 1 << 16
_MAX_DIGITS = 18
_MAX_NODES = 1 << 16


class DealerPort:
    """A ROUTER that takes `[iteration, moves]` and sends `[iteration]`, all in ASCII."""

    def __init__(self, address: str, tally: Tally) -> None:
        self._address = Address.parse(address)
        if self._address.path:
            raise SetupError(f"zmq_address must be of the form tcp://host:port, not {address!r}.")
        self.address = address
        self._tally = tally
        self._told: dict[bytes, int | None] = {}
        self._tasks = Tasks()
        self._resources = contextlib.ExitStack()

    async def open(self) -> None:
        """Raises OSError if the address cannot be bound."""
        (_, (host, port, *_)), *_ = await self._address.resolve()
        context = self._resources.enter_context(zmq.asyncio.Context())
        self._socket = socket = self._resources.enter_context(context.socket(zmq.ROUTER))
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_FRAME_BYTES)
        socket.setsockopt(zmq.IPV6, ":" in host)
        # A restarted worker takes its id back, even if its old connection seems alive.
        socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        try:
            socket.bind(str(Address(host, port)))
        except zmq.ZMQError as error:
            raise OSError(error.errno, f"cannot listen on {self.address}: {error}") from None
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._tasks.spawn(self._listen())
        self._tasks.spawn(self._announce())

    async def close(self) -> None:
        """Stop. Cancelling it leaves nothing open."""
        with self._resources:
            await self._tasks.close()

    async def _listen(self) -> None:
        while True:
            await self._take(await self._socket.recv_multipart())
            await asyncio.sleep(0)  # A waiting message is returned without a turn of the loop.

    async def _take(self, frames: list[bytes]) -> None:
        identity = frames[0]
        if len(frames) != 3 or not all(f.isdigit() and len(f) <= _MAX_DIGITS for f in frames):
            ignore_malformed(identity, frames[1:])
            return
        node, iteration, moves = map(int, frames)
        self._tally.report(node, iteration, moves)
        is_greeting = iteration == moves == 0
        # A worker that is behind may have been cut off when the others were told.
        is_behind = iteration < (self._tally.iteration or 0)
        if is_greeting or is_behind or identity not in self._told:
            self._remember(identity, None if is_greeting else iteration)
            await self._tell(identity)

    def _remember(self, identity: bytes, iteration: int | None) -> None:
        self._told.pop(identity, None)
        if len(self._told) == _MAX_NODES:
            del self._told[next(iter(self._told))]
        self._told[identity] = iteration

    async def _announce(self) -> None:
        seen = restarts = 0
        while True:
            while seen == self._tally.version:
                await self._tally.changed.wait()
            seen = self._tally.version
            if restarts != self._tally.restarts:
                restarts, self._told = self._tally.restarts, dict.fromkeys(self._told)
            for identity in list(self._told):
                await self._tell(identity)

    async def _tell(self, identity: bytes) -> None:
        iteration = self._tally.iteration
        if iteration is not None and self._told.get(identity, iteration) != iteration:
            self._told[identity] = iteration
            # A ROUTER drops what a dead or full peer cannot take, so this never waits.
            await self._socket.send_multipart([identity, b"%d" % iteration])
