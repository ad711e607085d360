"""Operations on a full replay buffer, in one process."""

from collections.abc import Mapping, Sequence
from typing import Any

from bench.harness import PEERS, TIME, Case, Contender, Program, Ratio

# name: (module in bench.replay.libraries, distributions required)
LIBRARIES = {
    "rbcore": ("ours", []),
    "cpprb": ("cpprb", ["cpprb"]),
    "TorchRL": ("torchrl", ["torchrl"]),
    "Tianshou": ("tianshou", ["tianshou"]),
    "SB3": ("sb3", ["stable-baselines3"]),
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
    *targets: Ratio,
) -> Case:
    return Case(
        name=f"replay-{name}",
        title=title,
        unit=TIME,
        ours=contender("rbcore", operation, params),
        others=[contender(peer, operation, params) for peer in peers],
        targets=targets,
        timeout=180,  # all the peers import torch and fill their buffers at once
    )


CASES = [
    replay(
        "sample",
        "sampling 256 vector rows of 1M",
        "sample",
        {"schema": "vector", "capacity": 1_000_000, "batch_size": 256},
        ["cpprb", "TorchRL", "Tianshou", "SB3"],
        Ratio(3, ["cpprb"]),
    ),
]
