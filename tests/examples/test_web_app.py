"""Runs the example as a process of its own, and talks to it over loopback."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import numpy as np
import pytest

from rbcore.service import ReplayClient
from tests.waiting import PATIENCE

EXAMPLE = Path(__file__).parents[2] / "examples" / "web_app.py"
SLOPES, OFFSET = [2.0, -1.0, 0.5], 1.0


@contextlib.contextmanager
def serving():
    command = [sys.executable, "-W", "error", EXAMPLE, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, line.split()[-1]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def idle_url():
    with serving() as (_, url):
        yield url


async def status(http):
    async with http.get("/status") as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def test_it_learns_from_http_and_tcp_rows_while_serving_and_then_stops_cleanly():
    x = np.random.default_rng(0).normal(size=(600, 3))
    y = x @ SLOPES + OFFSET
    ids = []
    with serving() as (process, url):
        async with aiohttp.ClientSession(url) as http:
            for index in range(300):
                row = {"x": x[index].tolist(), "y": y[index]}
                async with http.post("/rows", json=row) as response:
                    assert response.status == 201
                    ids.append(int((await response.json())["id"]))
            assert ids == list(range(ids[0], ids[0] + 300))
            # The limiter let the last row in only once the learner had drawn its share.
            seen = await status(http)
            assert seen["rows"] == 300
            assert seen["updates"] >= 200
            assert seen["weight"][0] == pytest.approx(SLOPES, abs=0.01)

            async with asyncio.timeout(PATIENCE), ReplayClient(seen["replay_address"]) as client:
                await client.extend("replay", {"x": x[300:], "y": y[300:]})
                await client.flush()
                version, weights = await client.latest("model")
            assert version > seen["updates"] / 50
            assert weights["bias"] == pytest.approx([OFFSET], abs=0.01)
            assert (await status(http))["rows"] == 600
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (0, "")


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b'{"x": [1, 2], "y": 0}', 422, "'x' has shape (2,)"),
        (b'{"x": [1, 2, 3]}', 422, "'y'"),
        (b'{"x": [1, 2, 3], "y": 0, "z": 0}', 422, "'z'"),
        (b'{"x": [1, 2, 3], "y": "7"}', 422, "'y'"),
        (b'{"x": [1, 2, 3], "y": null}', 422, "'y'"),
        (b'{"x": [1, [2], 3], "y": 0}', 422, "'x'"),
        (b'{"x": {"a": 1}, "y": 0}', 422, "'x"),
        (b'{"x": [1, 2, 3], "y": NaN}', 400, "NaN is not a number"),
        (b'{"x": [1, 2, 1e999], "y": 0}', 400, "1e999 is not a number"),
        (b"[1, 2, 3]", 400, "one JSON object"),
        (b"", 400, "as JSON"),
        (b"\xff\xff\xff", 400, "as JSON"),
        pytest.param(b"[" * 100_000, 400, "as JSON", id="deep"),
    ],
)
@pytest.mark.long
async def test_a_bad_row_is_refused_with_its_cause(idle_url, body, code, cause):
    async with aiohttp.ClientSession(idle_url) as http:
        async with http.post("/rows", data=body) as response:
            assert response.status == code
            assert cause in (await response.json())["error"]
        assert (await status(http))["rows"] == 0
