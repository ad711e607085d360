"""The same random calls, on a plain model, a local table and both clients."""

import asyncio
import contextlib
import functools
import random

import numpy as np
import pytest

import rbcore
from rbcore.service import BlockingReplayClient, MinSize, Queue, ReplayClient, ReplayServer, Table
from tests.rbcore.service.rig import LOOPBACK

CAPACITY, ALPHA, BETA = 12, 1.0, 0.1
SCHEMA = {"hash": "uint64", "stamp": "int64", "episode": "int32"}
VALUES = {
    "hash": [5, 2**63 + 12_345, 2**64 - 1],
    "stamp": [0.0, -7, 1_798_220_956_011_089_707],
    "episode": [0, 1, 2],
}
PRIORITIES = [0, 1e-30, 0.5, 2, 1e30]
SETUPS = {
    "uniform": (rbcore.Uniform(), None, MinSize(3)),
    "prioritized": (rbcore.Prioritized(ALPHA), None, MinSize(1)),
    "prioritized, used up": (rbcore.Prioritized(ALPHA), 2, MinSize(1)),
    "stack": (rbcore.Lifo(), 1, MinSize(1)),
    "highest first": (rbcore.MaxHeap(), 1, MinSize(1)),
    "lowest first": (rbcore.MinHeap(), 1, MinSize(1)),
    "queue": (rbcore.Fifo(), 1, Queue()),
}


class Model:
    """Ids count from 0. It cannot foresee a random draw, so it checks the one that was made."""

    def __init__(self, sampler, max_uses, limiter):
        self.sampler, self.max_uses, self.limiter = sampler, max_uses, limiter
        self.weighted = isinstance(sampler, rbcore.Prioritized)
        self.rows, self.priorities, self.uses = {}, {}, {}
        self.inserted = self.sampled = self.stale = self.top = 0

    def has_room(self, count):
        overwritten = range(self.inserted - CAPACITY, self.inserted - CAPACITY + count)
        return not (isinstance(self.limiter, Queue) and any(i in self.rows for i in overwritten))

    def add(self, row, priority=None):
        self.extend(
            {key: [value] for key, value in row.items()}, None if priority is None else [priority]
        )

    def extend(self, columns, priorities=None):
        self.check(columns, priorities)
        for index in range(len(columns["hash"])):
            self.rows.pop(self.inserted - CAPACITY, None)
            self.rows[self.inserted] = {key: int(each[index]) for key, each in columns.items()}
            self.uses[self.inserted] = 0
            self.prioritize(self.inserted, priorities[index] if priorities else self.top or 1)
            self.inserted += 1

    def update(self, ids, columns):
        self.check(columns)
        for index, row in self.held(ids):
            self.rows[row] |= {key: int(each[index]) for key, each in columns.items()}

    def update_priorities(self, ids, priorities):
        self.check({}, priorities)
        for index, row in self.held(ids):
            self.prioritize(row, priorities[index])

    def delete(self, ids):
        for _, row in self.held(ids):
            del self.rows[row]

    def clear(self):
        self.rows, self.top = {}, 0

    def get(self, ids):
        return [(ids, self.columns(ids), [1.0] * len(ids))]

    def draw(self, name, seen, count, replace, length=None, by=None):
        if seen is TimeoutError:
            self.check_shortage(name, count, replace, length)
            raise TimeoutError
        assert len(self.rows) >= self.limiter.min_size
        if name == "sample":
            runs = [[row] for row in seen[0][0]]
            if isinstance(self.sampler, rbcore.Fifo | rbcore.Lifo):
                order = sorted(self.rows, reverse=isinstance(self.sampler, rbcore.Lifo))
                assert seen[0][0] == order[:count]
            if isinstance(self.sampler, rbcore.MaxHeap | rbcore.MinHeap):
                sign = -1 if isinstance(self.sampler, rbcore.MaxHeap) else 1
                order = sorted(self.rows, key=lambda row: (sign * self.priorities[row], row))
                assert seen[0][0] == order[:count]
        else:
            runs = seen[0][0] if length else [ids for ids, _, _ in seen]
        assert len(runs) == count
        assert replace or len({run[0] for run in runs}) == count
        masses = [self.priorities[run[0]] ** ALPHA if self.weighted else 1 for run in runs]
        weights = [float(np.float32((min(masses) / mass) ** BETA)) for mass in masses]
        drawn = [self.use(run, name) for run in runs]
        if name == "sample_groups":
            return [
                (run, each, [w] * len(run))
                for run, each, w in zip(runs, drawn, weights, strict=True)
            ]
        columns = {key: [each[key] if length else each[key][0] for each in drawn] for key in SCHEMA}
        return [(seen[0][0], columns, weights)]

    def check_shortage(self, name, count, replace, length):
        starts = [row for row in self.rows if self.priorities[row] or not self.weighted]
        if len(self.rows) < self.limiter.min_size:
            return
        if name == "sample":
            left = sum((self.max_uses or count) - self.uses[row] for row in starts)
            assert (left if replace else len(starts)) < count
        elif length == 1 and not self.max_uses:
            assert len(starts) < (1 if replace else count)

    def use(self, run, name):
        columns = self.columns(run)
        group = [i for i, row in self.rows.items() if row["episode"] == columns["episode"][0]]
        place = group.index(run[0])
        assert run == (group if name == "sample_groups" else group[place : place + len(run)])
        for row in run:
            self.sampled += 1
            self.uses[row] += bool(self.max_uses)
            if self.uses[row] == self.max_uses:
                del self.rows[row]
        return columns

    def check(self, columns, priorities=None):
        if not set(columns) <= set(SCHEMA) or -1 in columns.get("hash", ()):
            raise rbcore.SchemaError
        if -1 in (priorities or ()):
            raise ValueError

    def held(self, ids):
        for index, row in enumerate(ids):
            if row in self.rows:
                yield index, row
            else:
                self.stale += 1

    def prioritize(self, row, priority):
        self.priorities[row], self.top = priority, max(self.top, priority)

    def columns(self, ids):
        return {key: [self.rows[row][key] for row in ids] for key in SCHEMA}


def random_call(rng, model):
    """A call's name, its ids or None, its other arguments and its keywords. Some are wrong."""
    count = rng.randint(1, 4)
    ids = [rng.randint(model.inserted - CAPACITY - 2, model.inserted) for _ in range(count)]
    columns = {key: rng.choices(values, k=count) for key, values in VALUES.items()}
    priorities = rng.choices(PRIORITIES, k=count)
    match rng.randrange(30):
        case 0:
            columns["hash"][0] = -1
        case 1:
            columns["unknown"] = [0] * count
        case 2:
            priorities[0] = -1
    replace = {"replace": rng.random() < 0.5}
    some = dict(rng.sample(sorted(columns.items()), 2))
    calls = [
        ("update", ids, [some], {}),
        ("update_priorities", ids, [priorities], {}),
        ("delete", sorted(set(ids[:2])), [], {}),
        ("get", ids, [], {}),
        ("sample", None, [count], replace),
        ("sample_windows", None, [2], {"length": rng.randint(1, 2), "by": "episode", **replace}),
        ("sample_groups", None, [rng.randint(1, 2)], {"by": "episode", **replace}),
    ]
    if model.has_room(count):
        given = rng.random() < 0.7
        row = {key: each[0] for key, each in columns.items()}
        calls += 2 * [("extend", None, [columns], {"priorities": priorities if given else None})]
        calls += [("add", None, [row], {"priority": priorities[0] if given else None})]
    return ("clear", None, [], {}) if rng.random() < 0.02 else rng.choice(calls)


class Way:
    """One way to call a table of its own, with results in the model's terms."""

    def __init__(self, table, call):
        self.table, self.call = table, call
        self.first_id = table.buffer._core.next_id

    async def outcome(self, name, ids, args, options, form):
        if ids is not None:
            args = [form([row + self.first_id for row in ids]), *args]
        if name.startswith("sample"):
            options = options | {"beta": BETA}
        try:
            result = await self.call(name, *args, **options, timeout=0)
        except (ValueError, KeyError, TimeoutError) as error:
            return type(error)
        if not isinstance(result, rbcore.Batch | list):
            return None
        return [
            (
                (batch.ids - self.first_id).tolist(),
                {key: batch[key].tolist() for key in batch},
                batch.weights.tolist(),
            )
            for batch in (result if isinstance(result, list) else [result])
        ]

    def counts(self):
        table = self.table
        return len(table), table.rows_inserted, table.rows_sampled, table.buffer.stale_updates


def expected(model, name, ids, args, options, seen):
    try:
        if name.startswith("sample"):
            return model.draw(name, seen, *args, **options)
        return getattr(model, name)(*([] if ids is None else [ids]), *args, **options)
    except (ValueError, KeyError, TimeoutError) as error:
        return type(error)


@contextlib.asynccontextmanager
async def three_ways(sampler, max_uses, limiter):
    options = {"sampler": sampler, "max_uses": max_uses, "schema": SCHEMA, "seed": 0}
    tables = {
        name: Table(rbcore.ReplayBuffer(CAPACITY, **options), limiter=limiter)
        for name in ("local", "async", "blocking")
    }

    async def locally(name, *args, **options):
        return await getattr(tables["local"], name)(*args, **options)

    async def by_client(name, *args, **options):
        result = await getattr(client, name)("async", *args, **options)
        await client.flush()
        return result

    def by_blocking_client(name, *args, **options):
        result = getattr(blocking, name)("blocking", *args, **options)
        blocking.flush()
        return result

    async with (
        ReplayServer(LOOPBACK, tables) as server,
        ReplayClient(server.address, prefetch=0) as client,
    ):
        blocking = BlockingReplayClient(server.address, prefetch=0)
        await asyncio.to_thread(blocking.__enter__)
        calls = locally, by_client, functools.partial(asyncio.to_thread, by_blocking_client)
        try:
            yield list(map(Way, tables.values(), calls))
        finally:
            await asyncio.to_thread(blocking.__exit__, None, None, None)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("setup", SETUPS)
async def test_a_model_a_table_and_both_clients_agree(setup, seed):
    rng, model, answered = random.Random(seed), Model(*SETUPS[setup]), set()
    async with three_ways(*SETUPS[setup]) as ways:
        for _ in range(300):
            call = random_call(rng, model)
            form = rng.choice([list, tuple, np.array, *[set] * (call[0] == "delete")])
            local, *remote = [await way.outcome(*call, form) for way in ways]
            assert remote == [local, local], call
            assert local == expected(model, *call, local), call
            counts = len(model.rows), model.inserted, model.sampled, model.stale
            assert [way.counts() for way in ways] == [counts] * 3, call
            if isinstance(local, list):
                answered.add(call[0])
    assert answered >= {"sample", "sample_windows", "sample_groups"}
