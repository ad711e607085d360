"""An aiohttp app that learns y from x while it serves. It needs `pip install aiohttp`.

    python examples/web_app.py [--port 8080]
    curl localhost:8080/rows -d '{"x": [1, 0, 2], "y": 3.5}'
    curl localhost:8080/status

A replay server and an epoch runner live inside the app's own lifespan, on the app's event loop.
Rows come over HTTP, or much faster from a `ReplayClient` at the address that /status gives.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any

import torch
from aiohttp import web
from torch import Tensor, nn

import rbcore
import training
from rbcore.service import ReplayServer, SamplesPerInsert, Table

SCHEMA = {"x": ("float32", (3,)), "y": "float32"}
LARGEST = 1e6


def step(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # This loss keeps one wild `y` from outweighing all the other rows.
    return {"loss": nn.functional.huber_loss(model(batch["x"]).squeeze(1), batch["y"])}


class Learner:
    """Trains as fast as rows arrive, and waits at no cost when none do."""

    def __init__(self) -> None:
        buffer = rbcore.ReplayBuffer(100_000, schema=SCHEMA)
        self.table = Table(buffer, limiter=SamplesPerInsert(32, min_size=32))
        self.server = ReplayServer("tcp://127.0.0.1:0", {"replay": self.table})
        self.model = nn.Linear(3, 1)
        self.latest: dict[str, Any] = {"updates": 0}

    async def run(self) -> None:
        """Train until cancelled, which waits for the step in flight."""
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        await training.EpochRunner(
            training.Trainer(self.model, optimizer, step, clip_grad_norm=1.0),
            {"replay": training.ReplayLoader(self.table, 32, batches=50)},
            training.ErrorRecorder([training.Mean("Loss", "loss")]),
            epochs=sys.maxsize,
            progress=False,
            after_epoch=self.publish,
        ).run()

    async def publish(self, event: training.EpochEvent) -> None:
        """The model holds still during a callback. Handlers read this copy, never the model."""
        state = self.model.state_dict()
        weights = {key: value.tolist() for key, value in state.items()}
        self.latest = {"updates": event.step, "loss": event.row["replay_Loss"], **weights}
        await self.server.publish("model", state)


LEARNER = web.AppKey("learner", Learner)
TRAINING = web.AppKey("training", asyncio.Task[None])


async def lifespan(app: web.Application) -> AsyncIterator[None]:
    learner = app[LEARNER] = Learner()
    async with learner.server:
        task = app[TRAINING] = asyncio.create_task(learner.run())
        try:
            yield
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


def refusal(status: int, cause: object) -> web.Response:
    return web.json_response({"error": str(cause)}, status=status)


def bounded(text: str) -> float:
    """A float32 column would hold NaN and infinity, but the model could not learn from them."""
    if not abs(number := float(text)) <= LARGEST:
        raise ValueError(f"{text[:30]} is not a number between -{LARGEST:g} and {LARGEST:g}")
    return number


async def add_row(request: web.Request) -> web.Response:
    body = await request.read()
    try:
        row = json.loads(body, parse_float=bounded, parse_int=bounded, parse_constant=bounded)
    except (ValueError, RecursionError) as error:
        return refusal(400, f"cannot read the body as JSON: {error}.")
    if not isinstance(row, dict):
        return refusal(400, 'the body must be one JSON object, with "x" and "y".')
    try:
        row_id = await request.app[LEARNER].table.add(row, timeout=30)
    except rbcore.SchemaError as error:
        return refusal(422, error)
    except TimeoutError as error:  # The learner is behind, and the row was not added.
        return refusal(503, error)
    # As text, because an id is too large for JavaScript's numbers.
    return web.json_response({"id": str(row_id)}, status=201)


async def status(request: web.Request) -> web.Response:
    learner, task = request.app[LEARNER], request.app[TRAINING]
    if task.done():
        return refusal(500, f"training has failed: {task.exception()!r}")
    figures = {"rows": len(learner.table), "replay_address": learner.server.address}
    return web.json_response({**figures, **learner.latest})


def make_app() -> web.Application:
    app = web.Application()
    app.cleanup_ctx.append(lifespan)
    app.add_routes([web.post("/rows", add_row), web.get("/status", status)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn from rows that arrive over HTTP.")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one")
    torch.set_num_threads(1)  # The steps are too small to share.
    with socket.create_server(("127.0.0.1", parser.parse_args().port)) as listener:
        print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        web.run_app(make_app(), sock=listener, print=None)
