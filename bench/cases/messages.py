"""Messages between two processes, over loopback TCP or through shared memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bench.harness import BYTE_RATE, PEERS, RATE, TIME, Case, Contender, Program, Ratio


class Library(NamedTuple):
    module: str  # in bench.transport.libraries
    requires: Sequence[str] = ()  # from the peers' environment
    loop: str = "asyncio"
    sending: Mapping[str, Any] = {}
    receiving: Mapping[str, Any] = {}

    def program(self, entry: str, **params: Any) -> Program:
        params |= {"library": self.module, "loop": self.loop}
        environment = PEERS if self.requires else None
        return Program(entry, params, environment, self.requires, own_network=True)


LIBRARIES = {
    "aionet": Library("ours"),
    "aionet, recv_many": Library("ours", receiving={"many": True}),
    "aionet, TLS": Library("ours_tls"),
    "aionet on uvloop": Library("ours", loop="uvloop"),
    "zmq.asyncio": Library("zmq_asyncio", ["pyzmq"]),
    "blocking pyzmq": Library("zmq_blocking", ["pyzmq"]),
    "asyncio streams": Library("streams"),
    "uvloop streams": Library("streams", ["uvloop"], "uvloop"),
    "bare socket": Library("bare_socket"),
    "DGL": Library("dgl_rpc", ["dgl"]),
}

OVER_TCP = "aionet, shared_memory=False"
LEND = {"copy": False}
FOR_ARRAYS = LIBRARIES | {
    "aionet": Library("ours", sending=LEND),
    "aionet, copying": Library("ours"),
    "aionet, TLS": Library("ours_tls", sending=LEND),
    "zmq.asyncio": LIBRARIES["zmq.asyncio"]._replace(sending=LEND),
    "blocking pyzmq": LIBRARIES["blocking pyzmq"]._replace(sending=LEND),
    "bare socket": Library("bare_arrays"),
    "iceoryx2": Library("iceoryx", ["iceoryx2"]),
    OVER_TCP: Library("ours", sending=LEND | {"shared_memory": False}),
}
# pyzmq sends both sizes faster without a copy, but receives only the larger one faster so.
FOR_HUGE_ARRAYS = FOR_ARRAYS | {
    name: FOR_ARRAYS[name]._replace(receiving=LEND) for name in ("zmq.asyncio", "blocking pyzmq")
}
HUGE_BYTES = 1 << 20

# pyzmq queues 1,000 messages of any size, and ours 16 MiB. Either can be the faster for pyzmq,
# so it runs with both, and a target is against the better.
EQUAL_QUEUE, FIXED_LAYOUT = ", 16 MiB queue", ", fixed layout"
ZMQ_ASYNCIO = ["zmq.asyncio", "zmq.asyncio" + EQUAL_QUEUE]
ZMQ_BLOCKING = ["blocking pyzmq", "blocking pyzmq" + EQUAL_QUEUE]
ZMQ = [*ZMQ_ASYNCIO, *ZMQ_BLOCKING]
STREAMS = ["asyncio streams", "uvloop streams"]
RIVALS = [*ZMQ, *STREAMS]
BESIDE_SMALL = ["bare socket", "DGL", "aionet, recv_many", "aionet, TLS"]


def contender(name: str, payload: Mapping[str, Any]) -> Contender:
    """`name` is a library's, and may go on with `EQUAL_QUEUE` and then `FIXED_LAYOUT`."""
    is_array = payload["kind"] == "array"
    libraries = LIBRARIES
    if is_array:
        libraries = FOR_ARRAYS if payload["size"] < HUGE_BYTES else FOR_HUGE_ARRAYS
    library = libraries[name.removesuffix(FIXED_LAYOUT).removesuffix(EQUAL_QUEUE)]
    queue = {"queue_bytes": 16 << 20} if EQUAL_QUEUE in name else {}
    program = library.program(
        "bench.transport.stream:rate",
        payload={"kind": "packed transition"} if FIXED_LAYOUT in name else payload,
        sending={**library.sending, **queue},
        receiving={**library.receiving, **queue},
        per_message=payload["size"] if is_array else 1,
    )
    return Contender(name, program)


def stream(
    name: str, title: str, payload: Mapping[str, Any], others: Sequence[str], *targets: Ratio
) -> Case:
    return Case(
        name=f"messages-{name}",
        title=title,
        unit=BYTE_RATE if payload["kind"] == "array" else RATE,
        ours=contender("aionet", payload),
        others=[contender(other, payload) for other in others],
        targets=targets,
    )


def arrays(count: int, unit: str, of_iceoryx: float) -> list[Case]:
    payload = {"kind": "array", "size": count << {"KiB": 10, "MiB": 20}[unit]}
    title = f"{count} {unit} arrays with copy=False, two processes"
    shared = stream(
        f"{count}{unit}",
        title,
        payload,
        ["iceoryx2", OVER_TCP, "aionet, copying"],
        Ratio(of_iceoryx, ["iceoryx2"]),
    )
    over_tcp = stream(
        f"{count}{unit}-tcp",
        f"{title}, without shared memory",
        payload,
        [*RIVALS, "bare socket", "DGL", "aionet, TLS"],
        Ratio(1, RIVALS),
        Ratio(0.6, ["bare socket"]),
    )
    return [shared, dataclasses.replace(over_tcp, ours=contender(OVER_TCP, payload))]


def round_trip(name: str) -> Contender:
    return Contender(name, LIBRARIES[name].program("bench.transport.round_trip:latency", size=64))


def fan_in(name: str, *, take_turns: bool) -> Contender:
    params = {"senders": 500, "size": 64, "take_turns": take_turns}
    return Contender(name, Program("bench.transport.fan_in:rate", params, own_network=True))


SMALL = stream(
    "64B",
    "64-byte messages, two processes",
    {"kind": "bytes", "size": 64},
    [*RIVALS, *BESIDE_SMALL],
    Ratio(20, ZMQ_ASYNCIO),
    Ratio(1, ZMQ_BLOCKING),
)

CASES = [
    SMALL,
    stream(
        "4KiB",
        "4 KiB messages, two processes",
        {"kind": "bytes", "size": 4096},
        [*RIVALS, *BESIDE_SMALL],
        Ratio(1.5, RIVALS),
    ),
    *arrays(256, "KiB", 0.7),
    *arrays(16, "MiB", 0.9),
    stream(
        "dict",
        "dicts of five small arrays, two processes; the peers use pickle, or a fixed layout",
        {"kind": "transition"},
        [*ZMQ, *(name + FIXED_LAYOUT for name in ZMQ), "aionet, recv_many", "aionet, TLS"],
        Ratio(12, ZMQ_ASYNCIO),
    ),
    Case(
        name="messages-round-trip",
        title="a 64-byte message to another process and back",
        unit=TIME,
        ours=round_trip("aionet"),
        others=[
            round_trip(name)
            for name in ("zmq.asyncio", "blocking pyzmq", *STREAMS, "aionet on uvloop")
        ],
        targets=[Ratio(2, ["zmq.asyncio"]), Ratio(1, ["uvloop streams"])],
    ),
    Case(
        name="messages-500-senders",
        title="64-byte messages from 500 senders, each with its own task, two processes",
        unit=RATE,
        ours=fan_in("aionet", take_turns=False),
        others=[SMALL.as_contender(), fan_in("aionet, no bursts", take_turns=True)],
        targets=[Ratio(0.5, [SMALL.name])],
        seconds=1,  # long enough that a sender cannot finish its share in one turn
    ),
]
