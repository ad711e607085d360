"""Operations on a full replay buffer, in one process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bench.harness import BYTES, PEERS, TIME, Case, Contender, Limit, Program, Ratio

# name: (module in bench.replay.libraries, distributions required)
LIBRARIES = {
    "rbcore": ("ours", []),
    "cpprb": ("cpprb", ["cpprb"]),
    "TorchRL": ("torchrl", ["torchrl"]),
    "Tianshou": ("tianshou", ["tianshou"]),
    "SB3": ("sb3", ["stable-baselines3"]),
    "NumPy ring": ("numpy_ring", []),
}


def contender(name: str, operation: str, params: Mapping[str, Any]) -> Contender:
    library, requires = LIBRARIES[name]
    entry = f"bench.replay.operations:{operation}"
    environment = PEERS if requires else None
    return Contender(name, Program(entry, {"library": library, **params}, environment, requires))


def replay(
    name: str,
    title: str,
    operation: str,
    params: Mapping[str, Any],
    peers: Sequence[str],
    times: float | None,
) -> Case:
    """Return a case in which ours must be `times` as fast as the best of `peers`.

    Plain rows also get a NumPy ring, which is a baseline and no part of the target.
    """
    is_plain = operation in ("add", "sample") and params["schema"] in ("vector", "awkward")
    others = [*peers, "NumPy ring"] if is_plain else peers
    return Case(
        name=f"replay-{name}",
        title=title,
        unit=TIME,
        ours=contender("rbcore", operation, params),
        others=[contender(other, operation, params) for other in others],
        targets=[] if times is None else [Ratio(times, peers)],
        seconds=0.1,
        timeout=180,  # all the peers import torch and fill their buffers at once
    )


VECTOR = {"schema": "vector", "capacity": 1_000_000}
AWKWARD = {**VECTOR, "schema": "awkward"}
N_STEP = {**VECTOR, "schema": "3-step"}
EPISODES = {**VECTOR, "schema": "episodes"}
ATARI = {"schema": "atari", "capacity": 100_000}

# bench/README.md says why a peer is missing from a list.
ALL = ["cpprb", "TorchRL", "Tianshou", "SB3"]
FASTEST = ["cpprb", "SB3"]
STACKING = ["cpprb", "Tianshou", "SB3"]

CASES = [
    replay("add", "adding one vector row to 1M", "add", {**VECTOR, "width": 1}, ALL, 8),
    replay(
        "add-256",
        "adding 256 vector rows to 1M",
        "add",
        {**VECTOR, "width": 256},
        ["cpprb", "TorchRL", "SB3"],
        1.2,
    ),
    replay(
        "sample", "sampling 256 vector rows of 1M", "sample", {**VECTOR, "batch_size": 256}, ALL, 5
    ),
    replay(
        "prioritized",
        "sampling 256 vector rows of 1M by priority, and updating them",
        "prioritized",
        {**VECTOR, "batch_size": 256},
        ["cpprb", "Tianshou"],
        5,
    ),
    replay(
        "3-step-add",
        "adding one step to 1M, for 3-step returns",
        "add",
        {**N_STEP, "width": 1},
        FASTEST,
        12,
    ),
    replay(
        "3-step-sample",
        "sampling 256 3-step transitions of 1M",
        "sample",
        {**N_STEP, "batch_size": 256},
        FASTEST,
        3,
    ),
    replay("atari-add", "adding one Atari step to 100k", "add", {**ATARI, "width": 1}, STACKING, 4),
    replay(
        "atari-sample",
        "sampling 32 stacked Atari transitions of 100k",
        "sample",
        {**ATARI, "batch_size": 32},
        STACKING,
        1.25,
    ),
    replace(
        replay(
            "atari-memory",
            "resident bytes for each of 100k Atari steps",
            "memory",
            ATARI,
            ["cpprb"],
            None,
        ),
        unit=BYTES,
        targets=[Limit(7300)],
        rounds=1,
    ),
    replay(
        "windows",
        "sampling 32 windows of 8 vector rows of 1M",
        "windows",
        {**EPISODES, "count": 32, "length": 8},
        ["TorchRL"],
        10,
    ),
    replay(
        "awkward-add",
        "adding one nested row of odd widths and mixed types to 1M",
        "add",
        {**AWKWARD, "width": 1},
        FASTEST,
        12,
    ),
    replay(
        "awkward-sample",
        "sampling 256 nested rows of odd widths and mixed types, of 1M",
        "sample",
        {**AWKWARD, "batch_size": 256},
        FASTEST,
        5,
    ),
]
