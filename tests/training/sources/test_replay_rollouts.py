"""`ReplayLoader` on a `RolloutQueue`."""

import asyncio
import contextlib
import itertools

import pytest

import rbcore
import training
from tests.training.sources import queues, rollouts
from tests.training.sources.queues import KINDS, Seen, reached, rest_of, taken
from tests.waiting import until


@contextlib.asynccontextmanager
async def served(kind, groups, journal=None, **options):
    table = rollouts.queue(**options)
    async with reached(table, kind, journal) as (server, loader):
        await server.publish("policy", 0)
        await rollouts.fill(table, [1] * groups)
        yield table, server, loader


class OwnLoop(training.ReplayLoader):
    async def __aiter__(self):
        async for batch in super().__aiter__():
            yield batch


FORMS = {
    "step": lambda loader, _: loader(batches=3),
    "checkpoint": lambda loader, _: loader(batches=3, ack="checkpoint"),
    "mixed": lambda loader, _: training.MixedLoader([loader(batches=3)]),
    "subclass": lambda _, table: OwnLoop(table, 4, batches=3),
}


@pytest.mark.parametrize(
    ("kind", "form"), [*itertools.product(KINDS, list(FORMS)[:3]), ("table", "subclass")]
)
async def test_the_lag_is_bounded_at_the_step_whatever_prefetch_says(tmp_path, kind, form):
    async with served(kind, 10, tmp_path / "journal", max_lag=1) as (table, server, loader):
        lags, version = [], 1

        async def publish(event):
            nonlocal version
            lags.append(version - int(event.batch["version"].min()))
            version = await server.publish("policy", 0)
            await rollouts.fill(table, [version] * 4, first=100 * version)

        source = FORMS[form](loader, table)
        options = {"prefetch": 4, "epochs": 2, "run_dir": tmp_path / "run"}
        await Seen().runner(source, after_step=publish, **options).run()
        assert lags == [0, 1, 1, 1, 1, 1]
        assert server.status()["tables"]["jobs"]["rows_acked"] == 24
        assert table.rows_stale > 0
        assert taken(server) == 0


@pytest.mark.parametrize("ack", ["step", "checkpoint"])
async def test_generators_that_reserve_keep_a_run_going_and_lose_nothing(tmp_path, ack):
    options = {"max_lag": 1, "rows_per_version": 4}
    async with served("client", 0, tmp_path / "journal", **options) as (table, server, loader):

        async def generate():
            for first in itertools.count(0, 2):
                await table.reserve(2)
                await rollouts.fill(table, [server.status()["weights"]["policy"]], first)

        generator, seen = asyncio.create_task(generate()), Seen()
        await seen.runner(
            loader(batches=8, ack=ack),
            epochs=2,
            run_dir=tmp_path / "run",
            after_step=lambda _: server.publish("policy", 0),
        ).run()
        generator.cancel()
        await asyncio.wait([generator])
        assert seen.numbers == list(range(64))


async def test_without_max_lag_it_prefetches_and_a_failure_gives_the_groups_back():
    async with served("client", 10) as (table, server, loader):
        seen = Seen()
        runner = seen.runner(
            loader(batches=5), fail_at=4, after_step=lambda _: until(lambda: taken(server) >= 8)
        )
        with pytest.raises(ArithmeticError):
            await runner.run()
        assert seen.numbers + await rest_of(table) == list(range(20))


@pytest.mark.parametrize("kind", KINDS)
async def test_max_tokens_ends_a_batch_in_a_runner_and_outside(kind):
    async with served(kind, 8) as (table, server, loader):
        seen, short = Seen(), loader(batches=2, max_tokens=11)
        await seen.runner(short).run()
        assert seen.numbers == [0, 1, 2, 3]
        assert [batch["n"].tolist() async for batch in short] == [[4, 5], [6, 7]]
        if kind == "blocking":
            batches = await asyncio.to_thread(list, loader(batches=1, max_tokens=11))
            assert batches[0]["tokens"].lengths.tolist() == [3, 3]
        assert (len(table), taken(server)) == (6 if kind == "blocking" else 8, 0)


async def test_a_queue_must_hold_one_update_and_no_more():
    async with served("client", 2, size=4) as (table, _, loader):
        seen = Seen()
        await seen.runner(loader(batches=1), prefetch=4).run()
        assert (seen.numbers, len(table)) == ([0, 1, 2, 3], 0)
    async with served("client", 1, size=2) as (_, _, loader):
        with pytest.raises(training.SetupError, match="holds 2 rows, and one update takes 4"):
            await Seen().runner(loader(batches=1)).run()


async def test_mistakes_name_their_cause(tmp_path):
    table = rollouts.queue()
    with pytest.raises(training.SetupError, match="multiple of its group_size=2"):
        await Seen().runner(training.ReplayLoader(table, 3, batches=1)).run()
    loader = training.ReplayLoader(table, 4, batches=1, ack="checkpoint")
    with pytest.raises(training.SetupError, match="needs a journal"):
        await Seen().runner(loader, run_dir=tmp_path).run()
    with pytest.raises(training.SetupError, match="no windows"):
        training.ReplayLoader(table, 4, batches=1, length=2, by="prompt")
    with pytest.raises(training.SetupError, match="max_tokens"):
        training.ReplayLoader(table, 4, batches=1, max_tokens=0)
    with pytest.raises(training.SetupError, match="loader 0 has max_tokens"):
        training.MixedLoader([training.ReplayLoader(table, 4, batches=1, max_tokens=9)])
    with pytest.raises(training.SetupError, match="RolloutQueue"):
        training.ReplayLoader(rbcore.ReplayBuffer(8), 4, batches=1, max_tokens=9)
    async with reached(await queues.filled(8), "client") as (_, loader):
        with pytest.raises(training.SetupError, match="max_tokens= is for a RolloutQueue"):
            await Seen().runner(loader(batches=1, max_tokens=9)).run()
