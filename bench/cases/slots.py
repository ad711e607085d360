"""The MultiSlot parser against `bytes.split`, and against pyarrow's CSV reader."""

from typing import Any

from bench.harness import PEERS, RATE, Case, Contender, Program, Ratio


def case(name: str, ids: str, ids_below: int, most_ids: int) -> Case:
    def contender(reader: str, **where: Any) -> Contender:
        params = {"reader": reader, "count": 20_000, "ids_below": ids_below, "most_ids": most_ids}
        return Contender(reader, Program("bench.slot_parsing:parse", params, **where))

    others, targets = [contender("Python split")], [Ratio(10, ["Python split"])]
    if most_ids == 1:  # CSV cannot hold lists
        others.append(contender("pyarrow CSV", environment=PEERS, requires=["pyarrow"]))
        targets.append(Ratio(1, ["pyarrow CSV"]))
    return Case(
        name=name,
        title=f"rows parsed on one thread: a label, 13 floats and 26 slots of {ids}",
        unit=RATE,
        ours=contender("training"),
        others=others,
        targets=targets,
    )


CASES = [
    case("slots-criteo", "one id below 1,000,000", 10**6, 1),
    case("slots-64-bit", "one 64-bit id", 2**64, 1),
    case("slots-lists", "one to four 64-bit ids", 2**64, 4),
]
