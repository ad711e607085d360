"""Rollouts from a generator, through a queue, to a learner."""

from typing import Any

from bench.harness import PEERS, RATE, Case, Contender, Program, Ratio


def ours(name: str, *, journal: bool) -> Contender:
    program = Program("bench.rollouts.ours:rate", {"journal": journal}, own_network=True)
    return Contender(name, program)


def on_ray(name: str, module: str, *requires: str, **params: Any) -> Contender:
    inner = {"entry": f"bench.rollouts.{module}:rate", "params": params}
    program = Program("bench.pipeline.isolation:isolated", inner, PEERS, ["ray", *requires])
    return Contender(name, program)


OURS, JOURNALLED = ours("RolloutQueue", journal=False), ours("with a journal", journal=True)
RAYS = [
    on_ray("Ray actor", "ray_actor", in_flight=1),
    on_ray("Ray actor, 64 puts in flight", "ray_actor", in_flight=64),
]
TRANSFER_QUEUES = [
    on_ray("TransferQueue", "transfer_queue", "TransferQueue", in_flight=1, units=2),
    on_ray("TransferQueue, tuned", "transfer_queue", "TransferQueue", in_flight=8, units=1),
]


def case(name: str, peers: list[Contender], times: float) -> Case:
    return Case(
        name=name,
        title="rollouts of 64 to 4,096 tokens, put in eights, taken in 64s and acknowledged",
        unit=RATE,
        ours=OURS,
        others=[JOURNALLED, *peers],
        targets=[Ratio(times, [peer.name for peer in peers])],
        seconds=1,
        timeout=180,
    )


CASES = [case("rollouts-ray", RAYS, 10), case("rollouts-transfer-queue", TRANSFER_QUEUES, 20)]
