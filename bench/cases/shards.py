"""Several servers as one table: behind slow links, beside one address, and against RLlib."""

from typing import Any

from bench.harness import BYTES, PEERS, RATE, TIME, Case, Contender, Program, Ratio

ISOLATED = "bench.pipeline.isolation:isolated"
FOUR, ONE, LISTED, ALONE = "four shards", "one server", "a list of one", "the address alone"
EPISODES, FRAGMENTS = "RLlib, episodes", "RLlib, fragments"
AHEAD = 8  # batches; with the default of 2, a link whose share is small runs dry
RLLIB_CAPACITY = 100_000  # twice the default of its DQN
RLLIB_WIDTH = 256


def ours(
    name: str,
    measure: str,
    server: dict[str, Any],
    *,
    capacity: int = 10_240,
    width: int = 64,
    schema: str = "vector",
    clients: int = 1,
    **learner: int,
) -> Contender:
    options = {"server": server, "actor": {"clients": clients}, "learner": learner}
    entry = f"bench.pipeline.rates:{measure}"
    params = {"schema": schema, "capacity": capacity, "width": width}
    params |= {"library": "ours_shards", "options": options}
    if "megabits" in server:
        return Contender(name, Program(ISOLATED, {"entry": entry, "params": params}))
    return Contender(name, Program(entry, params, own_network=True))


def slow_links(name: str, title: str, measure: str, **params: Any) -> Case:
    return Case(
        name=f"shards-links-{name}",
        title=f"{title}, with 100 Mbit/s to each server",
        unit=RATE,
        ours=ours(FOUR, measure, {"shards": 4, "megabits": 100}, clients=2, **params),
        others=[
            ours(
                ONE, measure, {"shards": 1, "megabits": 100, "as_list": False}, clients=2, **params
            )
        ],
        targets=[Ratio(3.5, [ONE])],
        rounds=3,
        seconds=1,
    )


def list_of_one(name: str, title: str, measure: str, **params: Any) -> Case:
    return Case(
        name=f"shards-one-{name}",
        title=f"{title}, through a list of one address",
        unit=RATE,
        ours=ours(LISTED, measure, {"shards": 1}, **params),
        others=[ours(ALONE, measure, {"shards": 1, "as_list": False}, **params)],
        targets=[Ratio(1 / 1.05, [ALONE])],
        rounds=41,  # short ones, so that the machine drifts little between the two
        seconds=0.05,
    )


def rllib(name: str, unit: str) -> Contender:
    params = {"unit": unit, "capacity": RLLIB_CAPACITY, "width": RLLIB_WIDTH}
    inner = {"entry": "bench.shards.rllib:inserts", "params": params}
    return Contender(name, Program(ISOLATED, inner, PEERS, ["ray", "dm-tree"]))


def costs(shards: int) -> Contender:
    program = Program("bench.shards.costs:costs", {"shards": shards}, own_network=True)
    return Contender(f"{shards} shards", program)


CASES = [
    slow_links("take", "vector rows from four writers", "inserts", capacity=100_000),
    slow_links("give-vector", "a learner's batches of 256 vector rows", "batches", prefetch=AHEAD),
    slow_links(
        "give-atari",
        "a learner's batches of 32 Atari frames",
        "batches",
        schema="atari",
        capacity=2048,
        size=32,
        prefetch=AHEAD,
    ),
    list_of_one("add", "vector rows, one `add` each", "inserts", capacity=100_000, width=1),
    list_of_one("sample", "a learner's batches of 256 vector rows", "batches"),
    Case(
        name="shards-rllib",
        title="vector rows in chunks of 256, from two actors into two shards",
        unit=RATE,
        ours=ours(
            "rbcore.service", "inserts", {"shards": 2}, capacity=RLLIB_CAPACITY, width=RLLIB_WIDTH
        ),
        others=[
            rllib(EPISODES, "episodes"),
            rllib(FRAGMENTS, "fragments"),
        ],
        targets=[Ratio(10, [EPISODES, FRAGMENTS])],
        rounds=3,
        seconds=1,
        timeout=180,  # every Ray actor imports RLlib, and with it torch
    ),
    Case(
        name="shards-costs",
        title="a learner's processor time for a prioritized batch of 256 and its update",
        unit=TIME,
        ours=costs(64),
        others=[costs(4)],
        extra_units={"a shard's memory a client": BYTES, "a client's memory a shard": BYTES},
        rounds=3,
    ),
]
