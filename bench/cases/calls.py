"""Calls to a server in another process, over loopback TCP."""

from bench.cases import messages
from bench.harness import PEERS, RATE, TIME, Case, Contender, Program, Ratio

TRANSPORT = Contender("Sender and Receiver", messages.round_trip("aionet").program)


def one_call(name: str, *, blocking: bool) -> Contender:
    params = {"size": 64, "blocking": blocking}
    return Contender(name, Program("bench.calls.round_trip:latency", params, own_network=True))


def batching(name: str, library: str, sharing: str) -> Contender:
    """`sharing` is what the callers of one process share: "socket", "descriptor" or "none"."""
    params = {"library": library, "sharing": sharing, "processes": 2, "callers": 64}
    requires = ["pyzmq"] if library == ROUTER else []
    environment = PEERS if requires else None
    program = Program("bench.calls.batching:rate", params, environment, requires, own_network=True)
    return Contender(name, program)


OURS, ROUTER = "bench.calls.ours", "bench.calls.zmq_router"
ROUTERS = [
    batching("pyzmq ROUTER", ROUTER, "socket"),
    batching("pyzmq ROUTER, a socket each", ROUTER, "none"),
    batching("pyzmq ROUTER, add_reader", ROUTER, "descriptor"),
]

CASES = [
    Case(
        name="calls-round-trip",
        title="one call of 64 bytes to another process",
        unit=TIME,
        ours=one_call("aionet.Client", blocking=False),
        others=[TRANSPORT, one_call("aionet.BlockingClient", blocking=True)],
        targets=[Ratio(1 / 1.3, [TRANSPORT.name])],
    ),
    Case(
        name="calls-batched",
        title="64 callers in two processes, and a server that batches an MLP's forward pass",
        unit=RATE,
        ours=batching("aionet", OURS, "socket"),
        others=[*ROUTERS, batching("aionet, a client each", OURS, "none")],
        targets=[Ratio(2, [each.name for each in ROUTERS])],
        extra_units={"CPU a call": TIME},
        seconds=0.5,
    ),
]
