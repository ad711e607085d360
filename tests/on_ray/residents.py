"""What the tests run in Ray's processes. It imports little, so that they start quickly."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
import time

import rbcore
from rbcore.service import ReplayClient, Table

SCHEMA = {"pid": "int64", "n": "int64"}


def note(folder, **facts):
    """Add this process to the folder's list of those that have started."""
    import ray

    node = ray.get_runtime_context().get_node_id()
    with (folder / "started").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "node": node, **facts}) + "\n")


def started(folder):
    path = folder / "started"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def make_tables(folder):
    note(folder)
    if (folder / "broken").exists():
        raise LookupError("no tables today")
    return {"replay": Table(rbcore.ReplayBuffer(1000, schema=SCHEMA))}


def server_context(pem):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    return context


async def write(index, folder, addresses):
    async with ReplayClient(addresses[index]) as client:
        await client.extend("replay", {"pid": [os.getpid()] * 10, "n": list(range(10))})
        await client.flush()
        threads = [os.environ[f"{each}_NUM_THREADS"] for each in ("OMP", "MKL", "OPENBLAS")]
        note(folder, index=index, threads=threads, torch="torch" in sys.modules)
        await asyncio.Event().wait()


def start_a_child(index, folder):
    child = subprocess.Popen(["sleep", "600"])
    note(folder, child=child.pid)
    time.sleep(600)


def end(index, folder):
    note(folder, index=index)
    if index == 1:
        sys.exit(0)


def fail(index, folder):
    note(folder)
    raise LookupError("no luck today")


class Unloadable:
    def __reduce__(self):
        return __import__, ("a_module_that_this_node_lacks",)
