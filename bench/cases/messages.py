"""One-way streams of messages between two processes, over loopback TCP."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.harness import PEERS, RATE, Case, Contender, Program, Ratio

# name: (module in bench.transport.libraries, distributions required, event loop)
LIBRARIES = {
    "aionet": ("ours", [], "asyncio"),
    "zmq.asyncio": ("zmq_asyncio", ["pyzmq"], "asyncio"),
    "blocking pyzmq": ("zmq_blocking", ["pyzmq"], "asyncio"),
    "asyncio streams": ("streams", [], "asyncio"),
    "uvloop streams": ("streams", ["uvloop"], "uvloop"),
    "bare socket": ("bare_socket", [], "asyncio"),
}


def contender(name: str, payload: Mapping[str, Any]) -> Contender:
    library, requires, loop = LIBRARIES[name]
    params = {"library": library, "payload": payload, "loop": loop}
    environment = PEERS if requires else None
    return Contender(name, Program("bench.transport.stream:rate", params, environment, requires))


def stream(
    name: str, title: str, payload: Mapping[str, Any], peers: Sequence[str], *targets: Ratio
) -> Case:
    return Case(
        name=f"messages-{name}",
        title=title,
        unit=RATE,
        ours=contender("aionet", payload),
        others=[contender(peer, payload) for peer in peers],
        targets=targets,
    )


CASES = [
    stream(
        "64B",
        "64-byte messages, two processes",
        {"kind": "bytes", "size": 64},
        ["zmq.asyncio", "blocking pyzmq", "asyncio streams", "uvloop streams", "bare socket"],
        Ratio(10, ["zmq.asyncio"]),
    ),
    stream(
        "dict",
        "dicts of five small arrays, two processes; the peers use pickle",
        {"kind": "transition"},
        ["zmq.asyncio", "blocking pyzmq"],
        Ratio(8, ["zmq.asyncio"]),
    ),
]
