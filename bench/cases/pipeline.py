"""Two actors, a replay server and a learner, each in its own process, over loopback TCP."""

from typing import Any

from bench.harness import PEERS, RATE, Case, Contender, Program, Ratio

OURS, ZMQ, REVERB = "rbcore.service", "pyzmq + pickle + cpprb", "Reverb"
CAPACITY = {"vector": 1_000_000, "atari": 20_000}
SAMPLED_CAPACITY = 10_240  # small enough for Reverb to fill in seconds


def contenders(measure: str, for_ours: dict[str, Any], **params: Any) -> list[Contender]:
    entry = f"bench.pipeline.rates:{measure}"
    ours = Program(entry, params | for_ours | {"library": "ours"})
    zmq = Program(entry, params | {"library": "zmq_cpprb"}, PEERS, ["pyzmq", "cpprb"])
    reverb = Program(
        "bench.pipeline.isolation:isolated",
        {"entry": entry, "params": params | {"library": "reverb"}},
        ".venv-reverb",
        ["dm-reverb", "tensorflow"],
    )
    return [Contender(OURS, ours), Contender(ZMQ, zmq), Contender(REVERB, reverb)]


def inserts(name: str, rows: str, schema: str, width: int, *targets: Ratio) -> Case:
    ours, *others = contenders(
        "inserts", {"must_keep_pace": True}, schema=schema, capacity=CAPACITY[schema], width=width
    )
    return Case(
        name=f"pipeline-{name}",
        title=f"{rows}, from two actors, while a learner takes 50 batches of 256 a second",
        unit=RATE,
        ours=ours,
        others=others,
        targets=targets,
        seconds=1,
    )


def batches(schema: str, rows: str) -> Case:
    ours, *others = contenders("batches", {}, schema=schema, capacity=SAMPLED_CAPACITY, width=64)
    return Case(
        name=f"pipeline-learner-{schema}",
        title=f"batches of 256 {rows} that a remote learner gets",
        unit=RATE,
        ours=ours,
        others=others,
        seconds=0.5,
    )


def against(zmq: float, reverb: float) -> tuple[Ratio, Ratio]:
    return Ratio(zmq, [ZMQ]), Ratio(reverb, [REVERB])


CASES = [
    inserts("vector-add", "vector rows, one `add` each", "vector", 1, *against(20, 40)),
    inserts("vector-chunks", "vector rows in chunks of 64", "vector", 64, *against(1.5, 100)),
    inserts("atari-add", "Atari frames, one `add` each", "atari", 1, *against(5, 10)),
    batches("vector", "vector rows"),
    batches("atari", "Atari frames"),
]
