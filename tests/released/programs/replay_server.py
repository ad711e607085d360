"""`ADDRESS [SNAPSHOT_DIR [journal]]`. It prints its address, and answers each word it hears."""

import asyncio
import sys

import numpy as np
from talk import TOKEN, hear, say

from rbcore import Fifo, Lifo, Prioritized, ReplayBuffer, TransitionBuffer
from rbcore.service import MinSize, Queue, ReplayServer, SamplesPerInsert, Table


def tables():
    steps = TransitionBuffer(64, n_step=3, gamma=0.5, frame_stack=2, sampler=Prioritized(), seed=2)
    return {
        "rows": Table(ReplayBuffer(64, sampler=Prioritized(0.7), seed=1), limiter=MinSize(2)),
        "steps": Table(steps),
        "queue": Table(ReplayBuffer(16, sampler=Fifo(), max_uses=1), limiter=Queue(16)),
        "stack": Table(ReplayBuffer(16, sampler=Lifo(), max_uses=2)),
        "paced": Table(ReplayBuffer(64, seed=3), limiter=SamplesPerInsert(2, min_size=8)),
        "many": Table(ReplayBuffer(20_000, seed=4)),
    }


async def serve(address, snapshot_dir=None, *flags):
    options = {"snapshot_dir": snapshot_dir, "token": TOKEN} | dict.fromkeys(flags, True)
    async with ReplayServer(address, tables(), **options) as server:
        weights = {"layer": {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}, "round": 1}
        await server.publish("policy", weights)
        say(server.address)
        while (word := await hear()) not in ("stop", ""):
            if word == "publish":
                await server.publish("policy", weights | {"round": 2})
            elif word == "finish":
                await server.finish()
            say(word)


asyncio.run(serve(*sys.argv[1:]))
