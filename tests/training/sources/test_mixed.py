import asyncio
import contextlib

import numpy as np
import pytest
import torch

import rbcore
import training
from rbcore.service import Table
from tests.training.sources.queues import KINDS, Seen, filled, queue, reached, rest_of, taken
from tests.waiting import PATIENCE


def numbered(start, count=20):
    buffer = rbcore.ReplayBuffer(100, sampler=rbcore.Prioritized(alpha=1.0), seed=start)
    buffer.extend({"n": np.arange(start, start + count)})
    return buffer


def loader_of(columns, **options):
    buffer = rbcore.ReplayBuffer(10, seed=0)
    buffer.extend(columns)
    return training.ReplayLoader(buffer, 2, **{"batches": 1, **options})


@contextlib.asynccontextmanager
async def loaders_over(buffer, kind):
    """Give a function that makes loaders of 4 rows a batch."""
    if kind == "buffer":
        yield lambda **options: training.ReplayLoader(buffer, 4, **options)
    else:
        async with reached(Table(buffer), kind) as (_, loader):
            yield loader


def runner_for(loader, step, *, epochs=1, **options):
    trainer = training.Trainer(torch.nn.Identity(), None, step)
    recorder = training.ErrorRecorder([])
    return training.EpochRunner(
        trainer, {"mixed": loader}, recorder, epochs=epochs, progress=False, **options
    )


def priorities_in(buffer):
    """With alpha and beta of 1, a row's weight is the smallest priority over its own."""
    batch = buffer.sample(20_000, beta=1.0)
    return dict(zip(batch["n"].tolist(), 1 / batch.weights, strict=True))


def test_a_batch_is_one_from_each_loader_in_order():
    def loaders():
        first, second = numbered(0), numbered(100)
        second.update_priorities(np.arange(20), np.arange(1, 21))
        return [
            training.ReplayLoader(first, 3, batches=4),
            training.ReplayLoader(second, 5, batches=4, beta=1.0),
        ]

    mixed = training.MixedLoader(loaders())
    assert len(mixed) == 4
    for batch, a, b in zip(mixed, *loaders(), strict=True):
        assert batch["n"].tolist() == a["n"].tolist() + b["n"].tolist()
        assert batch.ids.tolist() == a.ids.tolist() + b.ids.tolist()
        assert batch.weights.tolist() == [1, 1, 1, *b.weights.tolist()]
        assert batch.mask is None


@pytest.mark.parametrize("kind", KINDS)
async def test_served_sources_are_mixed_outside_a_runner(kind):
    async with loaders_over(numbered(100), kind) as loader:
        bare = training.ReplayLoader(numbered(0), 2, batches=3)
        mixed = training.MixedLoader([bare, loader(batches=3)])
        sources = [(batch["n"] // 100).tolist() async for batch in mixed]
        assert sources == [[0, 0, 1, 1, 1, 1]] * 3
        if kind != "blocking":
            with pytest.raises(TypeError, match="async for"):
                iter(mixed)


@pytest.mark.parametrize(
    "kinds", [("buffer", "buffer"), ("buffer", "table"), ("client", "blocking")], ids="+".join
)
async def test_each_source_gets_the_priorities_of_its_own_rows(kinds):
    buffers, seen = [numbered(0, 50), numbered(100, 50)], set()

    def step(model, batch):
        seen.update(batch["n"].tolist())
        return {"priorities": 1 + (batch["n"] + 1) / 200}

    async with loaders_over(buffers[0], kinds[0]) as a, loaders_over(buffers[1], kinds[1]) as b:
        mixed = training.MixedLoader([a(batches=3), b(batches=3)])
        assert (await runner_for(mixed, step, epochs=2).run()).steps == 6
    found = priorities_in(buffers[0]) | priorities_in(buffers[1])
    assert len(found) == 100
    assert found == pytest.approx({n: 1 + (n + 1) / 200 if n in seen else 1 for n in found})


async def test_priorities_for_only_one_part_are_refused():
    mixed = training.MixedLoader([loader_of({"n": [1]}), loader_of({"n": [2]})])
    with pytest.raises(training.SetupError, match="the batch has 4 rows"):
        await runner_for(mixed, lambda *_: {"priorities": np.ones(2)}).run()


@pytest.mark.parametrize("kind", ["buffer", "table"])
async def test_a_resume_within_an_epoch_goes_on_like_an_unbroken_run(kind, tmp_path):
    async def run(folder, suspend_at=None):
        buffers, log = {"a": numbered(0), "b": numbered(100)}, []
        for buffer in buffers.values():
            buffer.update_priorities(np.arange(20), np.arange(1, 21))

        def step(model, batch):
            log.append((batch["n"].tolist(), batch.weights.tolist()))
            # A checkpoint does not wait for priorities that are on their way to a table.
            return {"priorities": 1 + batch["n"] % 7} if kind == "buffer" else {}

        async with loaders_over(buffers["b"], kind) as loader:
            first = training.ReplayLoader(buffers["a"], 2, batches=4, beta=lambda n: n / 8)
            mixed = training.MixedLoader([first, loader(batches=4, beta=lambda n: 1 - n / 8)])
            runner = runner_for(
                mixed,
                step,
                epochs=2,
                run_dir=tmp_path / folder,
                resume=True,
                state=buffers,
                prefetch=0,
                after_step=lambda event: runner.suspend() if event.step == suspend_at else None,
            )
            await runner.run()
        return log

    before = await run("broken", suspend_at=6)
    assert len(before) == 6
    assert before + await run("broken") == await run("whole")


@pytest.mark.parametrize("kind", KINDS)
async def test_queues_lose_only_the_rows_that_were_stepped_on(kind):
    first, second, seen = await filled(40), queue(), Seen()
    await second.extend({"n": np.arange(100, 140)})
    async with reached(first, kind) as (one, a), reached(second, kind) as (other, b):
        bare = training.ReplayLoader(numbered(500, 1), 1, batches=10)
        mixed = training.MixedLoader([a(batches=10), bare, b(batches=10)])
        with pytest.raises(ArithmeticError):
            await seen.runner(mixed, fail_at=8, prefetch=3).run()
        assert taken(one) == taken(other) == 0
        assert await rest_of(first) == list(range(8, 40))
        assert await rest_of(second) == list(range(108, 140))
    assert seen.numbers == [0, 1, 2, 3, 500, 100, 101, 102, 103, 4, 5, 6, 7, 500, *range(104, 108)]


@pytest.mark.parametrize("kind", KINDS)
async def test_rows_that_wait_for_a_starved_source_go_back(kind):
    table = await filled(8)
    async with reached(table, kind) as (server, loader), asyncio.timeout(PATIENCE):
        starved = training.ReplayLoader(queue(), 4, batches=2)
        runner = Seen().runner(training.MixedLoader([loader(batches=2), starved]))
        running = asyncio.create_task(runner.run())
        while not taken(server):
            await asyncio.sleep(0.005)
        runner.stop()
        assert (await running).steps == 0
        assert await rest_of(table) == list(range(8))


async def test_two_loaders_of_one_small_queue_do_not_lock_each_other_out():
    table, seen = queue(16), Seen()  # Room for the leases of either loader, but not of both.

    async def write():
        for n in range(48):
            await table.add({"n": n})

    mixed = training.MixedLoader([training.ReplayLoader(table, 4, batches=6) for _ in range(2)])
    async with asyncio.timeout(PATIENCE):
        await asyncio.gather(write(), seen.runner(mixed, prefetch=2).run())
    assert seen.numbers == list(range(48))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": {"y": [1]}}, r"'x.y' is float64 of shape \(\) in loader 0.* int64 .* loader 1"),
        ({"x": {"y": [[1.0, 2.0]]}}, r"'x.y' is .* float64 of shape \(2,\) in loader 1"),
        ({"x": {"y": [1.0]}, "z": [1]}, "'z' is missing in loader 0"),
        ({"x": [1.0]}, "'x' is nested in loader 0"),
    ],
)
def test_sources_of_different_schemas_are_refused_by_field(other, message):
    def arrays(value):
        is_nested = isinstance(value, dict)
        return {k: arrays(v) for k, v in value.items()} if is_nested else np.array(value)

    mixed = training.MixedLoader([loader_of(arrays({"x": {"y": [1.0]}})), loader_of(arrays(other))])
    with pytest.raises(training.SetupError, match=message):
        next(iter(mixed))


def test_loaders_that_do_not_fit_together_are_refused():
    class Doubled(training.ReplayLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() for _ in range(2))

    one = loader_of({"n": [1]})
    for loaders, message in [
        (one, "must be a list of ReplayLoaders"),
        ([], "is empty"),
        ([one, [1]], "loader 1 is a list"),
        ([one, one], "twice"),
        ([one, Doubled(numbered(0), 2, batches=1)], "a Doubled, iterates in its own way"),
        ([one, loader_of({"n": [1]}, batches=2)], "batches=1, and loader 1 has batches=2"),
        ([one, loader_of({"n": [1]}, length=2, by="n")], "length=None, and loader 1 has length=2"),
        ([one, training.ReplayLoader(queue(), 4, batches=1, ack="checkpoint")], 'ack="checkpoint"'),
    ]:
        with pytest.raises(training.SetupError, match=message):
            training.MixedLoader(loaders)
