"""Our buffer for Stable-Baselines3, against that library's own. The dev extra has both."""

from typing import Any

from bench.harness import BYTES, TIME, Case, Contender, Program
from bench.harness.units import Unit

OURS, THEIRS = "rbcore.sb3:ReplayBuffer", "stable_baselines3.common.buffers:ReplayBuffer"
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "rbcore": (OURS, {}),
    "SB3": (THEIRS, {}),
    "SB3, optimized": (
        THEIRS,
        {"optimize_memory_usage": True, "handle_timeout_termination": False},
    ),
    "compressed": (OURS, {"compress": ["obs"]}),
}
VECTOR: dict[str, Any] = {"game": None, "capacity": 100_000}
ATARI: dict[str, Any] = {"game": "Seaquest", "capacity": 10_000}


def case(name: str, title: str, unit: Unit = TIME, **params: Any) -> Case:
    program = "bench.sb3.calls:timed" if unit is TIME else "bench.sb3.calls:memory"
    requires = ["stable-baselines3", *["ale-py", "opencv-python-headless"] * bool(params["game"])]
    ours, *others = (
        Contender(
            who, Program(program, {"kind": kind, "options": options, **params}, requires=requires)
        )
        for who, (kind, options) in KINDS.items()
        if params["game"] or not options
    )
    rounds = 5 if unit is TIME else 1
    return Case(
        name=f"sb3-{name}",
        title=title,
        unit=unit,
        ours=ours,
        others=others,
        rounds=rounds,
        seconds=0.1,
        timeout=180,
    )


CASES = [
    case("vector-add", "SB3's add of one vector step", **VECTOR, batch_size=None),
    case("vector-sample", "SB3's sample of 256 vector steps of 100k", **VECTOR, batch_size=256),
    case("atari-add", "SB3's add of one Atari step", **ATARI, batch_size=None),
    case("atari-sample", "SB3's sample of 32 Atari steps of 10k", **ATARI, batch_size=32),
    case("atari-memory", "resident bytes for each of 10k Atari steps in SB3", BYTES, **ATARI),
]
