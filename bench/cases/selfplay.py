"""The self-play window against replaying games with sgfmill, and against copying planes."""

from bench.harness import BYTES, RATE, TIME, Case, Contender, Limit, Program, Ratio

WINDOW = {"iterations": 20, "moves": 300_000}


def contender(name: str, function: str, **params: str) -> Contender:
    return Contender(name, Program(f"bench.go_batches:{function}", WINDOW | params))


def batches(source: str) -> Contender:
    return contender(source, "batches", source=source)


CASES = [
    Case(
        name="selfplay-batches",
        title="9x9 positions in batches of 256 on one thread, from a window of 6M",
        unit=RATE,
        ours=batches("training"),
        others=[batches("sgfmill + NumPy"), batches("ready-made")],
        targets=[Ratio(20, ["sgfmill + NumPy"])],
        seconds=0.15,
    ),
    Case(
        name="selfplay-memory",
        title="resident memory of 20 iterations of 300,000 9x9 moves, each with 20 visited moves",
        unit=BYTES,
        ours=contender("training", "memory"),
        targets=[Limit(2e9)],
        rounds=1,
    ),
    Case(
        name="selfplay-loading",
        title="loading that window from SGF: one iteration's time, multiplied by 20",
        unit=TIME,
        ours=contender("training", "loading"),
        rounds=3,
    ),
]
