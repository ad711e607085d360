"""256 MiB of weights, from a learner into the models of its actors."""

from typing import Any

from bench.harness import BYTES, PEERS, TIME, Case, Contender, Limit, Program, Ratio

SIZE = 256 << 20
FOUR_MODELS = {"size": SIZE, "actors": 4}
OURS, WHOLE = "rbcore.service", "the whole"


def ours(name: str, entry: str, **params: Any) -> Contender:
    return Contender(name, Program(f"bench.weights.ours:{entry}", params, own_network=True))


def ray(name: str, **params: Any) -> Contender:
    inner = {"entry": "bench.weights.ray_store:one_host", "params": params}
    return Contender(name, Program("bench.pipeline.isolation:isolated", inner, PEERS, ["ray"]))


RAYS = [
    ray("Ray", **FOUR_MODELS, as_arrays=False),
    ray("Ray, as NumPy arrays", **FOUR_MODELS, as_arrays=True),
]

CASES = [
    Case(
        name="weights-one-host",
        title="256 MiB of weights into the models of four other processes",
        unit=TIME,
        ours=ours(OURS, "one_host", **FOUR_MODELS, figure="time"),
        others=RAYS,
        targets=[Ratio(2.5, [each.name for each in RAYS])],
        timeout=180,
    ),
    Case(
        name="weights-loop",
        title="the longest turn of any event loop while 256 MiB go into four models",
        unit=TIME,
        ours=ours(OURS, "one_host", **FOUR_MODELS, figure="longest turn"),
        others=[
            ours(
                "over a socket",
                "one_host",
                **FOUR_MODELS,
                figure="longest turn",
                shared_memory=False,
            )
        ],
        targets=[Limit(0.05)],
        timeout=180,
    ),
    Case(
        name="weights-difference",
        title="bytes over a socket for 256 MiB of bfloat16 weights with 1% changed",
        unit=BYTES,
        ours=ours("drawn afresh", "bytes_sent", size=SIZE, change="drawn", holds_last=True),
        others=[
            ours("moved one step", "bytes_sent", size=SIZE, change="step", holds_last=True),
            ours(WHOLE, "bytes_sent", size=SIZE, change="drawn", holds_last=False),
        ],
        targets=[Ratio(25, [WHOLE])],
        extra_units={"time": TIME},
        rounds=3,
    ),
]
