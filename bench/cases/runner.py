"""The time of a training step in the epoch runner, a bare PyTorch loop and two frameworks."""

from collections.abc import Mapping, Sequence

from bench.harness import PEERS, TIME, Case, Contender, Program, Ratio

OURS, BARE = "EpochRunner", "bare loop"
FRAMEWORKS = {"lightning": "Lightning", "accelerate": "Accelerate"}
LOOPS = "bench.runner.loops"
TWO_MILLISECONDS = {"width": 320, "rows": 128}
TINY = {"width": 8, "rows": 8}
CLOSE_TO_BARE = [Ratio(1 / 1.1, [BARE])]


def contender(name: str, loop: str, loader: str, entry: str = "steps:step_time") -> Contender:
    params = {"loop": f"{LOOPS}.{loop}", "loader": loader, **TWO_MILLISECONDS}
    return Contender(name, _program(entry, loop, params))


def frameworks(loader: str, entry: str = "steps:step_time") -> list[Contender]:
    return [contender(name, loop, loader, entry) for loop, name in FRAMEWORKS.items()]


def _program(entry: str, loop: str, params: Mapping[str, object]) -> Program:
    if loop in FRAMEWORKS:
        return Program(f"bench.runner.{entry}", params, environment=PEERS, requires=[loop])
    return Program(f"bench.runner.{entry}", params)


def against_bare(loader: str, source: str, targets: Sequence[Ratio], *beside: Contender) -> Case:
    return Case(
        name=f"runner-{loader}",
        title=f"a training step of about 2 ms, from {source}",
        unit=TIME,
        ours=contender(OURS, "ours", loader),
        others=[contender(BARE, "bare", "list" if loader == "async" else loader), *beside],
        targets=targets,
        rounds=41,  # One epoch each: a machine's speed drifts by more than the margin.
        seconds=0.01,
    )


def overhead(name: str, loop: str) -> Contender:
    return Contender(name, _program("steps:overhead", loop, {"loop": f"{LOOPS}.{loop}", **TINY}))


CASES = [
    against_bare("list", "a list", CLOSE_TO_BARE, *frameworks("list")),
    against_bare("dataloader", "a torch DataLoader", CLOSE_TO_BARE, *frameworks("dataloader")),
    against_bare("dataset", "a DataLoader over a Dataset of the user's own", []),
    against_bare("async", "an async loader (the bare loop has a list)", []),
    against_bare(
        "io",
        "a loader that waits 1 ms for each batch",
        [Ratio(1, [BARE])],
        contender("bare loop, prefetching", "bare_prefetching", "io"),
    ),
    Case(
        name="runner-two-ranks",
        title="a training step of about 2 ms and its exchange, on two gloo ranks",
        unit=TIME,
        ours=contender(OURS, "ours", "list", "ranks:two_ranks"),
        others=[
            contender("bare DDP", "bare", "list", "ranks:two_ranks"),
            *frameworks("list", "ranks:two_ranks"),
        ],
        targets=[Ratio(1 / 1.15, ["bare DDP"])],
        rounds=21,
        seconds=0.01,
    ),
    Case(
        name="runner-overhead",
        title="a training step of a tiny model, and its overhead over a bare loop",
        unit=TIME,
        ours=overhead(OURS, "ours"),
        others=[overhead(name, loop) for loop, name in FRAMEWORKS.items()],
    ),
]
