"""A TCP proxy on loopback that cuts connections after a random number of bytes."""

import asyncio
import contextlib
import random
import socket
import struct


class CuttingProxy:
    """Each of the first `cuts` connections dies within `max_bytes`, in a random direction.

    `max_bytes` is a pair: towards the listener, and back from it.
    """

    def __init__(self, target, *, cuts, max_bytes, seed=0):
        self.target = target
        self.cuts = [0, 0]
        self._wanted, self._max_bytes = cuts, max_bytes
        self._random = random.Random(seed)
        self._connections = set()

    @property
    def is_done(self):
        return sum(self.cuts) >= self._wanted

    async def __aenter__(self):
        self._listening = socket.create_server(("127.0.0.1", 0))
        self._listening.setblocking(False)
        self.address = f"tcp://127.0.0.1:{self._listening.getsockname()[1]}"
        self._accepting = asyncio.create_task(self._accept())
        return self

    async def __aexit__(self, *_):
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await self.cut_all()
        self._listening.close()

    async def cut_all(self):
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _accept(self):
        while True:
            near, _ = await asyncio.get_running_loop().sock_accept(self._listening)
            task = asyncio.create_task(self._serve(near))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)
            task.add_done_callback(lambda _, near=near: near.close())

    async def _serve(self, near):
        budgets = [float("inf"), float("inf")]
        if not self.is_done:
            side = self._random.randrange(2)
            budgets[side] = self._random.randrange(self._max_bytes[side])
        with socket.socket() as far, contextlib.suppress(OSError):
            far.setblocking(False)
            port = int(self.target.rpartition(":")[2])
            await asyncio.get_running_loop().sock_connect(far, ("127.0.0.1", port))
            for sock in (near, far):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            copies = [
                asyncio.create_task(self._copy(near, far, budgets[0], 0)),
                asyncio.create_task(self._copy(far, near, budgets[1], 1)),
            ]
            try:
                await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in copies:
                    task.cancel()
                await asyncio.gather(*copies, return_exceptions=True)

    async def _copy(self, source, sink, budget, side):
        loop = asyncio.get_running_loop()
        while data := await loop.sock_recv(source, 1 << 16):
            if len(data) > budget and not self.is_done:
                self.cuts[side] += 1
                await loop.sock_sendall(sink, data[:budget])
                if self._random.random() < 0.5:  # a reset, instead of an orderly close
                    sink.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            budget -= len(data)
            try:
                await loop.sock_sendall(sink, data)
            except OSError:
                # The sink has gone, but what it sent before still has to cross.
                await asyncio.Event().wait()
            await asyncio.sleep(0)
