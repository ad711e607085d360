"""`ADDRESS [ACK]`. It trains on a queue, and then prints why `ack=ACK` is refused."""

import asyncio
import sys

import numpy as np
import torch
from talk import TOKEN, say

import training
from rbcore.service import ReplayClient


async def train(client, **options):
    seen = []

    def step(model, batch):
        seen.extend(batch["n"].tolist())
        return {}

    await training.EpochRunner(
        training.Trainer(torch.nn.Identity(), None, step),
        {"queue": training.ReplayLoader(client, 2, batches=4, table="queue", **options)},
        training.ErrorRecorder([]),
        epochs=1,
        run_dir=options.get("ack"),
        progress=False,
    ).run()
    return seen


async def main(address):
    async with ReplayClient(address, token=TOKEN) as client:
        await client.extend("queue", {"n": np.arange(10)})
        say({"seen": await train(client), "left": await client.size("queue")})
        if sys.argv[2:]:
            try:
                await train(client, ack=sys.argv[2])
            except training.SetupError as error:
                say(str(error))


asyncio.run(main(sys.argv[1]))
