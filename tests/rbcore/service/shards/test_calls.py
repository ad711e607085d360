import asyncio
import contextlib
import inspect

import gymnasium
import numpy as np
import pytest
import torch

import rbcore
import training
from rbcore.service import BlockingReplayClient, ReplayClient, RolloutQueue, Table
from rbcore.service._client.shards.client import ShardedClient
from tests.rbcore.service.rig import all_rows, numbers, queue_of, table_of
from tests.rbcore.service.shards.rig import servers_of, sharded


def prioritized(count=3, rows=4):
    tables = [table_of(sampler=rbcore.Prioritized(alpha=1.0)) for _ in range(count)]
    for n, table in enumerate(tables):
        table.buffer.extend(numbers(rows * n, rows * n + rows))
    return tables


def test_every_call_that_it_replaces_keeps_its_signature():
    for name, call in vars(ShardedClient).items():
        if not name.startswith("_"):
            assert inspect.signature(call) == inspect.signature(getattr(ReplayClient, name))


async def test_calls_on_rows_reach_their_shards_in_any_order():
    async with sharded(prioritized()) as client:
        ids = await client.ids("t")
        assert ids.dtype == np.int64
        assert [b["n"].tolist() async for b in client.scan("t", 3)][:3] == [
            [0, 1, 2],
            [3],
            [4, 5, 6],
        ]
        order = np.random.default_rng(0).permutation(12)
        assert (await client.get("t", ids[order]))["n"].tolist() == order.tolist()
        await client.update_priorities("t", ids[order], order + 1.0)
        np.testing.assert_allclose(await client.priorities("t", ids), np.arange(12) + 1.0)
        await client.update("t", ids[order], {"n": -order})
        assert (await client.get("t", ids))["n"].tolist() == list(range(0, -12, -1))
        assert len((await client.get("t", ids[:0]))["n"]) == 0
        await client.delete("t", ids[::2])
        assert (await client.ids("t")).tolist() == ids[1::2].tolist()
        assert await client.size("t") == 6
        await client.clear("t")
        assert await client.size("t") == 0


async def test_a_bad_value_changes_no_shard():
    async with sharded(prioritized()) as client:
        ids = await client.ids("t")
        with pytest.raises(ValueError, match="priorit"):
            await client.update_priorities("t", ids, [5.0] * 11 + [np.nan])
        with pytest.raises(rbcore.SchemaError):
            await client.update("t", ids, {"n": [0.0] * 11 + [0.5]})
        assert (await client.priorities("t", ids) == 1).all()
        assert (await client.get("t", ids))["n"].tolist() == list(range(12))


async def test_ids_mean_the_same_to_every_client_and_foreign_ones_are_stale():
    async with (
        servers_of(prioritized()) as addresses,
        ReplayClient(addresses) as one,
        ReplayClient(addresses[:2]) as shorter,
        ReplayClient(addresses[0]) as plain,
    ):
        ids = await one.ids("t")
        assert (await shorter.ids("t")).tolist() == ids[:8].tolist()
        foreign = [*ids[8:], *await plain.ids("t"), 0, 3, -5, 2**63 - 1, ids[0] + (200 << 55)]
        for stale in foreign:
            with pytest.raises(KeyError):
                await shorter.get("t", [stale])
        await shorter.update_priorities("t", foreign, np.full(len(foreign), 9.0))
        await shorter.delete("t", foreign)
        assert (await one.priorities("t", ids) == 1).all()


async def test_status_adds_the_shards_up():
    async with sharded(prioritized()) as client:
        await client.sample("t", 10)
        status = await client.status()
    assert [shard["tables"]["t"]["size"] for shard in status["shards"]] == [4, 4, 4]
    total = status["tables"]["t"]
    assert (total["size"], total["capacity"], total["rows_sampled"]) == (12, 3000, 10)


async def test_writers_that_start_together_spread_evenly_and_stay():
    tables = [table_of() for _ in range(3)]

    async def write(addresses, index):
        async with ReplayClient(addresses) as client:
            await client.add("t", {"n": index})
            await client.flush()
            await client.extend("t", {"n": np.full(4, index)})

    async with servers_of(tables) as addresses:
        await asyncio.gather(*(write(addresses, index) for index in range(11)))
    counts = [np.unique(all_rows(table)["n"], return_counts=True)[1] for table in tables]
    assert sorted(map(len, counts)) == [3, 4, 4]
    assert set(np.concatenate(counts)) == {5}


async def test_weights_have_one_number_on_every_shard():
    async with (
        servers_of(prioritized(), accept_weights=True) as addresses,
        contextlib.AsyncExitStack() as stack,
    ):
        learner, actor = [await stack.enter_async_context(ReplayClient(addresses)) for _ in "ab"]
        plains = [await stack.enter_async_context(ReplayClient(each)) for each in addresses]
        await plains[1].publish("policy", {"w": np.zeros(2)}, version=4)
        assert await learner.publish("policy", {"w": np.ones(2)}) == 5
        for client in (*plains, actor):
            version, weights = await client.latest("policy")
            assert (version, weights["w"].tolist()) == (5, [1, 1])
        with pytest.raises(ValueError, match="does not rise"):
            await learner.publish("policy", {"w": np.ones(2)}, version=5)
        with pytest.raises(TimeoutError):
            await actor.latest("policy", newer_than=5, timeout=0.05)
        await learner.publish("policy", {"w": np.full(2, 2.0)})
        into = {"w": np.zeros(2)}
        while await actor.poll_latest("policy", into=into) is None:
            await asyncio.sleep(0.01)
        assert into["w"].tolist() == [2, 2]


async def test_the_blocking_client_and_a_recorder_take_a_list():
    def work(addresses):
        with BlockingReplayClient(addresses) as client:
            envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
            recorder = rbcore.VectorRecorder(client, envs, table="t")
            recorder.reset(seed=0)
            for _ in range(5):
                recorder.step(np.zeros(2, np.int64))
            client.flush()
            client.publish("policy", {"w": np.ones(2)})
            scanned = sum(len(batch.ids) for batch in client.scan("t"))
            return (
                client.size("t"),
                scanned,
                len(client.sample("t", 7).ids),
                client.latest("policy")[0],
            )

    tables = [Table(rbcore.TransitionBuffer(50)) for _ in range(2)]
    async with servers_of(tables, accept_weights=True) as addresses:
        assert await asyncio.to_thread(work, addresses) == (10, 10, 7, 1)
        with pytest.raises(RuntimeError, match="runs the server"):
            BlockingReplayClient(addresses).__enter__()


async def run_on(loader, step):
    model = torch.nn.Linear(1, 1)

    def whole_step(model, batch):
        return {"loss": model(batch["n"].float()[:, None]).mean(), **step(batch)}

    trainer = training.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.01), whole_step)
    await training.EpochRunner(
        trainer, {"train": loader}, training.ErrorRecorder([]), epochs=2
    ).run()


async def test_a_loader_returns_priorities_to_each_shard():
    async with sharded(prioritized()) as client:
        loader = training.ReplayLoader(client, 256, batches=2, table="t")
        await run_on(loader, lambda batch: {"priorities": batch["n"] + 1.0})
        priorities = await client.priorities("t", await client.ids("t"))
    np.testing.assert_allclose(priorities, np.arange(12) + 1.0)


async def test_a_loader_leases_from_queues_and_gives_back_what_it_does_not_use():
    tables, seen = [queue_of() for _ in range(2)], []
    for n, table in enumerate(tables):
        await table.extend(numbers(50 * n, 50 * n + 50))
    async with sharded(tables) as client:
        loader = training.ReplayLoader(client, 5, batches=3, table="t")
        await run_on(loader, lambda batch: seen.extend(batch["n"].tolist()) or {})
        rest = await client.sample("t", 70)
        assert sorted(seen + rest["n"].tolist()) == list(range(100))
        with pytest.raises(training.SetupError, match="not sharded"):
            training.ReplayLoader(client, 5, batches=3, table="t", ack="checkpoint")


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: table_of(sampler=rbcore.Prioritized()), "sampler"),
        (lambda: Table(rbcore.TransitionBuffer(10)), "kind"),
        (lambda: table_of(schema={"n": "float32"}), "schema.*float32"),
    ],
)
async def test_shards_whose_tables_differ_are_refused_with_the_difference(other, difference):
    async with servers_of([table_of(schema={"n": "int64"}), other()]) as addresses:
        with pytest.raises(ValueError, match=f"differ: the {difference}"):
            await ReplayClient(addresses).__aenter__()


async def test_one_server_under_two_spellings_is_refused():
    async with servers_of([table_of()]) as (address,):
        for twin in address, address.replace("127.0.0.1", "localhost"):
            with pytest.raises(ValueError, match="are one server"):
                await ReplayClient([address, twin]).__aenter__()


async def test_a_queue_of_rollouts_is_not_sharded():
    async with servers_of([RolloutQueue(64, schema={"n": "int64"})]) as addresses:
        with pytest.raises(ValueError, match="not sharded"):
            await ReplayClient(addresses).__aenter__()


@pytest.mark.parametrize("count", [0, 257])
def test_the_number_of_addresses_has_limits(count):
    with pytest.raises(ValueError, match="from 1 to 256"):
        ReplayClient([f"tcp://127.0.0.1:{1000 + n}" for n in range(count)])
