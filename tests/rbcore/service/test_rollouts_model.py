"""Seeded random calls against a plain model of the queue, through crashes and snapshots."""

import asyncio
import random
from dataclasses import dataclass, field

import pytest

from rbcore.service import ReplayClient, RolloutQueue
from tests.rbcore.service.rig import Site
from tests.waiting import until

SCHEMA = {"n": "int64", "key": "int8", "version": "int64", "tokens": ("int8", (None,))}
SCHEMA |= {"a": "int64", "b": "int64"}
LATE = ("a", "b")


@dataclass(eq=False)
class Group:
    key: int
    rows: list = field(default_factory=list)
    holder: object = None


class Model:
    """Rows are dicts. One that a judge has leased has that judge under ("lease", field)."""

    def __init__(self, size, group_size, max_lag):
        self.most, self.group_size, self.max_lag = size // group_size, group_size, max_lag
        self.groups, self.waiting, self.order = [], [], []
        self.version = self.acked = self.stale = self.deleted = 0

    def settle(self):
        """Rows go in in their order, except that a group's own pass the others."""
        while self.waiting:
            homes = {g.key: g for g in self.groups if len(g.rows) < self.group_size}
            has_room = len(self.groups) < self.most
            row = next((r for r in self.waiting if has_room or r["key"] in homes), None)
            if row is None:
                return
            if row["key"] not in homes:
                self.groups.append(homes.setdefault(row["key"], Group(row["key"])))
            homes[row["key"]].rows.append(row)
            self.waiting.remove(row)
            self.order.append(row["n"])

    def rows(self):
        held = [row for group in self.groups for row in group.rows]
        return sorted(held, key=lambda row: self.order.index(row["n"]))

    def ready(self):
        def is_ready(g):
            is_whole = len(g.rows) == self.group_size and g.holder is None
            return is_whole and all(name in row for row in g.rows for name in LATE)

        return sorted(
            filter(is_ready, self.groups), key=lambda g: min(r["version"] for r in g.rows)
        )

    def take(self, count, max_tokens):
        for group in self.ready():
            if self.version - min(row["version"] for row in group.rows) > self.max_lag:
                self.groups.remove(group)
                self.stale += self.group_size
        self.settle()
        ready, wanted = self.ready(), count // self.group_size
        for number in range(1, min(len(ready), wanted) + 1):
            tokens = sum(len(row["tokens"]) for group in ready[:number] for row in group.rows)
            if max_tokens and tokens > max_tokens and number > 1:
                return ready[: number - 1]
            if number == wanted or (max_tokens and tokens >= max_tokens):
                return ready[:number]
        return None


class Trial:
    def __init__(self, dice, model, site, writer, clients):
        self.dice, self.model, self.site = dice, model, site
        self.writer, self.clients = writer, clients
        self.count, self.trained = 0, []

    async def ids(self):
        scan = self.site.table.scan()
        return {n: i async for b in scan for n, i in zip(b["n"].tolist(), b.ids, strict=True)}

    async def add(self, _):
        for _ in range(self.dice.randint(1, 5) if len(self.model.waiting) < 8 else 0):
            version = max(0, self.model.version - self.dice.choice([*[0] * 9, 1, 1, 3]))
            row = {"n": self.count, "key": self.dice.randint(0, 3), "version": version}
            row["tokens"] = [1] * self.dice.randint(0, 4)
            self.count += 1
            self.model.waiting.append(row)
            self.model.settle()
            await self.writer.add("t", row)

    async def judge(self, client):
        name, count = self.dice.choice(LATE), self.dice.randint(1, 9)
        free = [r for r in self.model.rows() if name not in r and ("lease", name) not in r][:count]
        if not free:
            with pytest.raises(TimeoutError):
                await client.take("t", count, missing=name, timeout=0)
            return
        batch = await client.take("t", count, missing=name, timeout=10)
        assert batch["n"].tolist() == [row["n"] for row in free]
        for row in free:
            row["lease", name] = client

    async def update(self, client):
        name, ids = self.dice.choice(LATE), await self.ids()
        rows = [row for row in self.model.rows() * 2 if self.dice.random() < 0.7]
        values = [self.dice.randint(1, 999) for _ in rows]
        if rows:
            await client.update("t", [ids[row["n"]] for row in rows], {name: values})
        for row, value in zip(rows, values, strict=True):
            row.setdefault(name, value)

    async def take(self, client):
        count = self.model.group_size * self.dice.randint(1, min(3, self.model.most))
        max_tokens = self.dice.choice([None, 3, 9])
        if (groups := self.model.take(count, max_tokens)) is None:
            with pytest.raises(TimeoutError):
                await client.take("t", count, max_tokens=max_tokens, timeout=0)
            return
        batch = await client.take("t", count, max_tokens=max_tokens, timeout=10)
        for name in "n", "key", *LATE:
            assert batch[name].tolist() == [row[name] for group in groups for row in group.rows]
        assert self.model.version - batch["version"].min() <= self.model.max_lag
        for group in groups:
            assert group.holder is None
            group.holder = client

    async def ack(self, client):
        ids = await self.ids()
        for group in [group for group in self.model.groups if group.holder is client]:
            await client.ack("t", [ids[self.dice.choice(group.rows)["n"]]])
            self.model.groups.remove(group)
            self.model.settle()
            self.model.acked += len(group.rows)
            self.trained += [row["n"] for row in group.rows]

    async def release(self, client):
        missing, ids = self.dice.choice([None, *LATE]), await self.ids()
        rows = [row for row in self.model.rows() if self.dice.random() < 0.5]
        await client.release("t", [ids[row["n"]] for row in rows], missing=missing)
        for group in self.model.groups:
            for row in (row for row in group.rows if row in rows):
                if missing is None and group.holder is client:
                    group.holder = None
                elif row.get(("lease", missing)) is client:
                    del row["lease", missing]

    async def delete(self, client):
        if self.model.groups:
            group = self.dice.choice(self.model.groups)
            await client.delete("t", [(await self.ids())[group.rows[-1]["n"]]])
            self.model.groups.remove(group)
            self.model.deleted += len(group.rows)

    async def publish(self, _):
        self.model.version = await self.site.server.publish("policy", 0)

    async def restart(self, _):
        if self.dice.random() < 0.5:
            await self.site.server.snapshot()
        await self.site.table.flush()
        await self.site.restart(self.dice.choice(["crash", "stop"]))
        for client in self.clients:
            await client.size("t")

    async def check(self):
        model = self.model
        model.settle()
        await self.writer.size("t")  # behind its rows
        await until(lambda: self.site.table.rows_inserted >= len(model.order))
        assert list(await self.ids()) == [row["n"] for row in model.rows()]
        status = self.site.server.status()["tables"]["t"]
        assert (status["rows_acked"], status["rows_stale"]) == (model.acked, model.stale)
        counted = model.acked + model.stale + model.deleted + status["size"]
        assert status["rows_inserted"] == counted == self.count - len(model.waiting)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 12))]
)
async def test_the_queue_follows_its_model(tmp_path, seed):
    dice = random.Random(seed)
    size, group_size, max_lag = dice.choice([4, 7, 12]), 1 + seed % 3, dice.randint(0, 2)
    options = {"group_by": "key", "group_size": group_size, "max_lag": max_lag, "expire": 600}
    steps = {"add": 5, "judge": 2, "update": 7, "take": 5, "ack": 3, "release": 2}
    steps |= {"delete": 1, "publish": 0.5, "restart": 0.4}

    def make():
        return {"t": RolloutQueue(size, schema=SCHEMA, late=LATE, **options)}

    async with (
        Site(tmp_path, make) as site,
        ReplayClient(site.address) as writer,
        ReplayClient(site.address) as first,
        ReplayClient(site.address) as second,
    ):
        trial = Trial(dice, Model(size, group_size, max_lag), site, writer, [first, second])
        for name in dice.choices(list(steps), list(steps.values()), k=400):
            await getattr(trial, name)(dice.choice(trial.clients))
            await trial.check()
        assert len(set(trial.trained)) == len(trial.trained) > 0
        flushing = asyncio.create_task(writer.flush())
        while not flushing.done():
            await first.clear("t")
