"""The time of a training step in the epoch runner, a bare PyTorch loop and Lightning."""

from collections.abc import Sequence

from bench.harness import PEERS, TIME, Case, Contender, Program, Ratio

OURS, BARE = "EpochRunner", "bare loop"
LOOPS = "bench.runner.loops"
TWO_MILLISECONDS = {"width": 320, "rows": 128}
TINY = {"width": 8, "rows": 8}
CLOSE_TO_BARE = [Ratio(1 / 1.1, [BARE])]


def contender(name: str, loop: str, loader: str) -> Contender:
    params = {"loop": f"{LOOPS}.{loop}", "loader": loader, **TWO_MILLISECONDS}
    return Contender(name, Program("bench.runner.steps:step_time", params))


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


def overhead(name: str, loop: str, *, peer: bool = False) -> Contender:
    entry, params = "bench.runner.steps:overhead", {"loop": f"{LOOPS}.{loop}", **TINY}
    if peer:
        return Contender(name, Program(entry, params, environment=PEERS, requires=[loop]))
    return Contender(name, Program(entry, params))


CASES = [
    against_bare("list", "a list", CLOSE_TO_BARE),
    against_bare("dataloader", "a torch DataLoader", CLOSE_TO_BARE),
    against_bare("async", "an async loader (the bare loop has a list)", []),
    against_bare(
        "io",
        "a loader that waits 1 ms for each batch",
        [Ratio(1, [BARE])],
        contender("bare loop, prefetching", "bare_prefetching", "io"),
    ),
    Case(
        name="runner-overhead",
        title="a training step of a tiny model, and its overhead over a bare loop",
        unit=TIME,
        ours=overhead(OURS, "ours"),
        others=[overhead("Lightning", "lightning", peer=True)],
    ),
]
