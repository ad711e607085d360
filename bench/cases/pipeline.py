"""Two actors, a replay server and a learner, each in its own process, over loopback TCP."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.harness import PEERS, RATE, TIME, Case, Contender, Program, Ratio

OURS, ZMQ, REVERB = "rbcore.service", "pyzmq + pickle + cpprb", "Reverb"
ZMQ_FRAMES, ZMQ_GATHERING = "pyzmq + cpprb, out of band", "pyzmq + cpprb, batched in the actor"
REVERB_AHEAD, REVERB_STREAMS = "Reverb, 8,192 in flight", "Reverb, interleaved"
REVERB_WRITERS = [REVERB, REVERB_AHEAD]

FIRST_RELEASE = "9b0bc4c"

# The options of each role.
REVERBS: dict[str, dict[str, dict[str, int]]] = {
    REVERB: {},
    REVERB_AHEAD: {"actor": {"in_flight": 8192}},  # as ours
    REVERB_STREAMS: {"learner": {"streams": 2}},
}
CAPACITY = {"vector": 1_000_000, "atari": 20_000}
SAMPLED_CAPACITY = 10_240  # small enough for Reverb to fill in seconds


def zmq_options(name: str, schema: str, width: int) -> dict[str, dict[str, bool]]:
    """Only chunks and batches of frames are large enough to gain from going out of band."""
    gather = name == ZMQ_GATHERING
    large_batches = name != ZMQ and schema == "atari"
    large_rows = large_batches and (gather or width > 1)
    return {
        "server": {"rows_out_of_band": large_rows, "batches_out_of_band": large_batches},
        "actor": {"out_of_band": large_rows, "gather": gather},
        "learner": {"out_of_band": large_batches},
    }


def contender(name: str, measure: str, params: Mapping[str, Any]) -> Contender:
    entry = f"bench.pipeline.rates:{measure}"
    if name == OURS:
        program = Program(entry, {**params, "library": "ours", "options": {}}, own_network=True)
    elif name in REVERBS:
        program = Program(
            "bench.pipeline.isolation:isolated",
            {"entry": entry, "params": {**params, "library": "reverb", "options": REVERBS[name]}},
            ".venv-reverb",
            ["dm-reverb", "tensorflow"],
        )
    else:
        options = zmq_options(name, params["schema"], params["width"])
        params = {**params, "library": "zmq_cpprb", "options": options}
        program = Program(entry, params, PEERS, ["pyzmq", "cpprb"], own_network=True)
    return Contender(name, program)


def inserts(
    name: str, rows: str, schema: str, width: int, targets: Sequence[Ratio], beside: Sequence[str]
) -> Case:
    params = {"schema": schema, "capacity": CAPACITY[schema], "width": width}
    others = [*(rival for target in targets for rival in target.against), *beside]
    return Case(
        name=f"pipeline-{name}",
        title=f"{rows}, from two actors, while a learner takes 50 batches of 256 a second",
        unit=RATE,
        ours=contender(OURS, "inserts", params | {"must_keep_pace": True}),
        others=[contender(other, "inserts", params) for other in others],
        targets=targets,
        seconds=1,
        timeout=180,  # every process of every Reverb imports TensorFlow at once
    )


def batches(schema: str, rows: str, zmq: Sequence[str], targets: Sequence[Ratio] = ()) -> Case:
    params = {"schema": schema, "capacity": SAMPLED_CAPACITY, "width": 64}
    return Case(
        name=f"pipeline-learner-{schema}",
        title=f"batches of 256 {rows} that a remote learner gets",
        unit=RATE,
        ours=contender(OURS, "batches", params),
        others=[contender(other, "batches", params) for other in (*zmq, REVERB, REVERB_STREAMS)],
        targets=targets,
        seconds=0.5,
        timeout=180,
    )


def crowd(clients: int, release: str | None = None) -> Contender:
    params = {"clients": clients, "release": release}
    program = Program("bench.pipeline.crowd:adds", params, own_network=True)
    return Contender(release or OURS, program)


CASES = [
    inserts(
        "vector-add",
        "vector rows, one `add` each",
        "vector",
        1,
        [Ratio(20, [ZMQ]), Ratio(40, REVERB_WRITERS)],
        [ZMQ_GATHERING],
    ),
    inserts(
        "vector-chunks",
        "vector rows in chunks of 64, which Reverb takes one by one",
        "vector",
        64,
        [Ratio(1.5, [ZMQ]), Ratio(100, REVERB_WRITERS)],
        [],
    ),
    inserts(
        "atari-add",
        "Atari frames, one `add` each",
        "atari",
        1,
        [Ratio(5, [ZMQ, ZMQ_FRAMES]), Ratio(2.5, [ZMQ_GATHERING]), Ratio(10, REVERB_WRITERS)],
        [],
    ),
    inserts("atari-chunks", "Atari frames in chunks of 64", "atari", 64, [], [ZMQ, ZMQ_FRAMES]),
    batches("vector", "vector rows", [ZMQ], [Ratio(2, [ZMQ])]),
    batches("atari", "Atari frames", [ZMQ, ZMQ_FRAMES]),
    Case(
        name="pipeline-400-clients",
        title="rows from 400 clients in one process, which yield after each `add`",
        unit=RATE,
        ours=crowd(400),
        others=[crowd(400, FIRST_RELEASE)],
        targets=[Ratio(3, [FIRST_RELEASE])],
        extra_units={"server's CPU a row": TIME},
        seconds=0.5,
        timeout=900,  # the release may have to be compiled first
    ),
]
