"""Ours against itself: ten times the rows, or the streams, may cost three times as much."""

from bench.harness import BYTES, TIME, Case, Contender, Program, Ratio

BUFFERS = {"groups": "ReplayBuffer", "streams": "TransitionBuffer"}
OPERATIONS = {
    "add": "adding one row",
    "sample": "sampling 256",
    "sample_windows": "sampling 32 windows of 8",
    "update_priorities": "updating 256 priorities",
    "delete": "deleting 256",
    "memory": "resident bytes a row",
}


def scaling(kind: str, operation: str) -> Case:
    def contender(rows: str, capacity: int, streams: int) -> Contender:
        params = {"kind": kind, "operation": operation, "capacity": capacity, "streams": streams}
        program = Program("bench.replay.scaling:measure", params)
        return Contender(f"{rows} rows in {streams} {kind}", program)

    is_memory = operation == "memory"
    smaller = [contender("100k", 100_000, 1000), contender("1M", 1_000_000, 100)]
    return Case(
        name=f"scaling-{kind}-{operation.replace('_', '-')}",
        title=f"a prioritized {BUFFERS[kind]}, {OPERATIONS[operation]}",
        unit=BYTES if is_memory else TIME,
        ours=contender("1M", 1_000_000, 1000),
        others=[*smaller, contender("10M", 10_000_000, 1000)],
        targets=[Ratio(1 / 1.1 if is_memory else 1 / 3, [each.name]) for each in smaller],
        rounds=1 if is_memory else 5,
        seconds=0.03,
    )


CASES = [
    scaling(kind, operation)
    for kind in BUFFERS
    for operation in OPERATIONS
    if (kind, operation) != ("streams", "sample_windows")
]
