"""Rows of 170 bytes that reach the disk, with the server in another process."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from bench.harness import PEERS, RATE, SHARE, TIME, Case, Contender, Limit, Program, Ratio

OURS, NO_JOURNAL = "rbcore.service", "rbcore.service, no journal"
ONLY_REDIS = shutil.which("redis-server") and not shutil.which("valkey-server")
PEER, COMMAND = ("Redis", "redis-server") if ONLY_REDIS else ("Valkey", "valkey-server")
ASYNC_PEER, LAX_PEER = f"{PEER}, asyncio", f"{PEER}, everysec"
GIGABYTE_ROWS = 10**9 // 170


def queue(name: str, measure: str, params: Mapping[str, Any]) -> Contender:
    entry, libraries = f"bench.journal.rates:{measure}", "bench.journal.libraries"
    if name in (OURS, NO_JOURNAL):
        params = {**params, "library": f"{libraries}.ours", "options": {"journal": name == OURS}}
        return Contender(name, Program(entry, params, own_network=True))
    options = {"command": COMMAND, "blocking": name == PEER}
    params = {**params, "library": f"{libraries}.valkey_streams", "options": options}
    return Contender(name, Program(entry, params, PEERS, ["valkey", "hiredis"], own_network=True))


def adder(name: str) -> Contender:
    entry, libraries = "bench.journal.round_trip:adds", "bench.journal.libraries"
    if name == NO_JOURNAL:
        params = {"library": f"{libraries}.ours", "options": {}}
        return Contender(name, Program(entry, params, own_network=True))
    params = {"library": f"{libraries}.valkey_streams", "options": {"command": COMMAND}}
    return Contender(name, Program(entry, params, PEERS, ["valkey", "hiredis"], own_network=True))


def rate(
    name: str,
    title: str,
    measure: str,
    params: Mapping[str, Any],
    peers: Sequence[str],
    targets: Sequence[Ratio] = (),
) -> Case:
    return Case(
        name=f"journal-{name}",
        title=title,
        unit=RATE,
        ours=queue(OURS, measure, params),
        others=[queue(other, measure, params) for other in (*peers, NO_JOURNAL)],
        targets=targets,
        seconds=0.5,
    )


def saving(rows: int, *, journal: bool) -> Contender:
    params = {"rows": rows, "journal": journal}
    program = Program("bench.journal.saving:pauses", params, own_network=True)
    return Contender(OURS if journal else NO_JOURNAL, program)


def pauses(name: str, *, journal: bool) -> Case:
    return Case(
        name=f"journal-{name}",
        title="the longest `sample` or turn of the loop while 1 GB of prioritized rows is saved",
        unit=TIME,
        ours=saving(GIGABYTE_ROWS, journal=journal),
        targets=[Limit(0.05)],
        extra_units={"rise in memory": SHARE, "writer": RATE},
        rounds=3,
        timeout=180,
    )


def restart(rows: int, *, saved: bool) -> Contender:
    params = {"rows": rows, "saved": saved}
    program = Program("bench.journal.restart:restarts", params, own_network=True)
    return Contender("from a snapshot" if saved else "from the journal", program)


CASES = [
    rate(
        "extend",
        "rows from one client, with a `flush` after each 4,096",
        "writes",
        {"clients": 1, "width": 4096},
        [PEER, ASYNC_PEER],
        [Ratio(2, [PEER, ASYNC_PEER]), Ratio(0.5, [NO_JOURNAL])],
    ),
    rate(
        "32-clients",
        "rows from 32 clients, with a `flush` after each 64",
        "writes",
        {"clients": 32, "width": 64},
        [ASYNC_PEER],
        [Ratio(2, [ASYNC_PEER])],
    ),
    rate(
        "take",
        "rows taken and acknowledged, 256 at a time",
        "takes",
        {"width": 256},
        [PEER, ASYNC_PEER],
        [Ratio(2, [PEER, ASYNC_PEER])],
    ),
    Case(
        name="journal-blocking-add",
        title="one row from a blocking client, until the server has it in memory",
        unit=TIME,
        ours=adder(NO_JOURNAL),
        others=[adder(LAX_PEER)],
        targets=[Ratio(1 / 2, [LAX_PEER])],
    ),
    pauses("save-journalled", journal=True),
    pauses("save-plain", journal=False),
    Case(
        name="journal-restart",
        title="a restart on 1 GB of rows, after SIGKILL",
        unit=TIME,
        ours=restart(GIGABYTE_ROWS, saved=False),
        others=[restart(GIGABYTE_ROWS, saved=True)],
        targets=[Ratio(1 / 3, ["from a snapshot"])],
        rounds=3,
        timeout=180,
    ),
]
