"""`DequeBuffer` against the `collections.deque` that DI-engine's buffer indexes."""

from bench.harness import TIME, Case, Contender, Program, Ratio


def contender(store: str) -> Contender:
    params = {"store": store, "capacity": 1_000_000, "batch_size": 256}
    return Contender(store, Program("bench.deque_sampling:sample", params))


CASES = [
    Case(
        name="deque-sample",
        title="sampling 256 distinct records of 1,000,000",
        unit=TIME,
        ours=contender("rbcore"),
        others=[contender("collections.deque"), contender("rbcore, a tenth deleted")],
        targets=[Ratio(100, ["collections.deque"])],
    )
]
