"""Contenders that run in real processes, and answer from a script instead of a clock."""

import asyncio
import os
import signal
import socket
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from bench.harness import RATE, Case, Contender, Corrupt, Process, Program


def contender(name, *script, entry="play", journal=None, **options):
    """The script's first step is the warm-up's, and its last one repeats."""
    params = {"name": name, "script": script, "journal": journal and str(journal)}
    return Contender(name, Program(f"{__name__}:{entry}", params, **options))


def case(ours, *others, name="case", unit=RATE, rounds=3, **options):
    return Case(
        name=name, title="scripted", unit=unit, ours=ours, others=others, rounds=rounds, **options
    )


def act(step):
    match step:
        case "raise":
            raise RuntimeError("the gears slipped")
        case "import":
            import a_dependency_that_is_absent  # noqa: F401
        case "die":
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        case "corrupt":
            raise Corrupt("row 7 differs")
        case "hang":
            threading.Event().wait()
        case "environment":
            return float(os.environ["FIGURE"])
        case "prefix":
            return len(sys.prefix)
        case "uvloop":
            return 1 + type(asyncio.get_running_loop()).__module__.startswith("uvloop")
    return step


@contextmanager
def play(name, script, journal):
    def run_round(seconds):
        print("a chatty library", flush=True)
        if journal:
            with Path(journal).open("a") as file:
                print(name, os.getpid(), file=file)
        return act(script.pop(0) if len(script) > 1 else script[0])

    yield run_round


@asynccontextmanager
async def play_async(**params):
    with play(**params) as play_round:

        async def run_round(seconds):
            return play_round(seconds)

        async with asyncio.TaskGroup():  # wraps failures in a group
            yield run_round


@contextmanager
def play_in_partner(**params):
    with Process(Program(f"{__name__}:play", params)) as partner:
        partner.answer()
        yield lambda seconds: partner.call("__call__", seconds=seconds)


@contextmanager
def fail_set_up(**params):
    yield act("raise")


@contextmanager
def fail_clean_up(**params):
    with play(**params) as run_round:
        yield run_round
    act("raise")


@contextmanager
def look_at_network():
    """The figure identifies this process's network namespace."""
    with socket.socket() as tcp:
        algorithm = tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")
    yield lambda seconds: {
        "value": os.stat("/proc/self/ns/net").st_ino,
        "only lo": [name for _, name in socket.if_nameindex()] == ["lo"],
        "reno": algorithm == b"reno",
    }
