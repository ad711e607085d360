import asyncio
import contextlib

import numpy as np
import pytest
import torch

import rbcore
import training
from rbcore.service import ReplayClient, ReplayServer, SamplesPerInsert, Table
from tests.waiting import PATIENCE

SOURCES = ["buffer", "table", "client"]


def numbered(count, start=0):
    number = np.arange(start, start + count)
    return {"number": number, "nested": {"twice": 2.0 * number}}


def filled(count):
    buffer = rbcore.ReplayBuffer(1000, sampler=rbcore.Prioritized(alpha=1.0), seed=0)
    buffer.extend(numbered(count))
    return buffer


@contextlib.asynccontextmanager
async def loader_over(table, kind, batch_size, **options):
    if kind != "client":
        source = table.buffer if kind == "buffer" else table
        yield training.ReplayLoader(source, batch_size, **options)
        return
    async with (
        ReplayServer("tcp://127.0.0.1:0", {"replay": table}) as server,
        ReplayClient(server.address) as client,
    ):
        yield training.ReplayLoader(client, batch_size, table="replay", **options)


def runner_for(loader, step=lambda model, batch: {}, *, epochs=1, **options):
    trainer = training.Trainer(torch.nn.Identity(), None, step)
    recorder = training.ErrorRecorder([])
    return training.EpochRunner(trainer, {"replay": loader}, recorder, epochs=epochs, **options)


@pytest.mark.parametrize("kind", SOURCES)
async def test_batches_are_tensors_with_their_ids_and_weights(kind):
    async with loader_over(Table(filled(50)), kind, 8, batches=3) as loader:
        drawn = [batch async for batch in loader]
    assert len(drawn) == len(loader) == 3
    # A server offsets the ids that it gives to clients.
    first_id = drawn[0].ids[0] - int(drawn[0]["number"][0]) if kind == "client" else 0
    for batch in drawn:
        assert torch.equal(batch["number"], torch.from_numpy(batch.ids - first_id))
        assert torch.equal(batch["nested"]["twice"], 2.0 * batch["number"].double())
        assert torch.equal(batch.weights, torch.ones(8))


@pytest.mark.parametrize("stop_at", [None, 7])
@pytest.mark.parametrize("prefetch", [0, 4])
@pytest.mark.parametrize("kind", SOURCES)
async def test_priorities_go_back_to_the_rows_that_they_belong_to(kind, prefetch, stop_at):
    buffer, seen = filled(200), set()
    reused = torch.zeros(4, 1)

    def step(model, batch):
        seen.update(batch["number"].tolist())
        return {"priorities": reused.copy_(1 + (batch["number"][:, None] + 1) / 200)}

    def after_step(event):
        if event.step == stop_at:
            event.stop()

    async with loader_over(Table(buffer), kind, 4, batches=10) as loader:
        await runner_for(loader, step, epochs=2, prefetch=prefetch, after_step=after_step).run()

    # With alpha and beta of 1, a row's weight is the smallest priority over its own.
    batch = buffer.sample(20_000, beta=1.0)
    assert len(set(batch.ids)) == 200
    expected = [1 + (n + 1) / 200 if n in seen else 1 for n in batch["number"]]
    np.testing.assert_allclose(1 / batch.weights, expected, rtol=1e-5)


@pytest.mark.parametrize("prefetch", [0, 2, 16])
@pytest.mark.parametrize("kind", ["table", "client"])
async def test_prefetch_does_not_deadlock_with_a_limiter(kind, prefetch):
    """The writer waits for the learner's steps, and the learner for the writer's rows."""
    table = Table(rbcore.ReplayBuffer(1000), limiter=SamplesPerInsert(2, min_size=4))
    stepped = asyncio.Semaphore(1)

    async def write():
        while True:
            await stepped.acquire()
            await table.extend(numbered(4, table.rows_inserted))

    async def after_step(event):
        stepped.release()

    writer = asyncio.create_task(write())
    async with loader_over(table, kind, 8, batches=5) as loader, asyncio.timeout(PATIENCE):
        result = await runner_for(loader, epochs=6, prefetch=prefetch, after_step=after_step).run()
    writer.cancel()
    await asyncio.gather(writer, return_exceptions=True)
    assert result.steps == 30
    assert abs(2 * table.rows_inserted - table.rows_sampled) <= 8


@pytest.mark.parametrize("kind", ["table", "client"])
async def test_a_starved_learner_can_be_timed_out(kind):
    async with loader_over(Table(rbcore.ReplayBuffer(10)), kind, 8, batches=5) as loader:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runner_for(loader).run(), 0.05)


async def test_the_schedule_of_beta_goes_on_after_a_resume(tmp_path):
    asked = []

    def beta(step):
        asked.append(step)
        return 0.5

    for epochs in (1, 3):
        loader = training.ReplayLoader(filled(10), 4, batches=2, beta=beta)
        await runner_for(loader, epochs=epochs, run_dir=tmp_path, resume=True).run()
    assert asked == [0, 1, 2, 3, 4, 5]


async def test_a_seeded_buffer_gives_the_same_batches_whatever_the_prefetch():
    async def draws(prefetch):
        ids = []

        def step(model, batch):
            ids.append(batch.ids.tolist())
            return {"priorities": batch["number"] + len(ids)}

        loader = training.ReplayLoader(filled(20), 4, batches=30)
        await runner_for(loader, step, prefetch=prefetch).run()
        return ids

    assert await draws(0) == await draws(8)


@pytest.mark.parametrize("batches", [1, 20])
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(
    ("priorities", "message"), [(np.ones(3), "the batch has 4 rows"), (-np.ones(4), "(?i)priorit")]
)
async def test_bad_priorities_end_the_run(kind, batches, priorities, message):
    async with loader_over(Table(filled(10)), kind, 4, batches=batches) as loader:
        with pytest.raises(ValueError, match=message):
            await runner_for(loader, lambda *_: {"priorities": priorities}).run()


async def test_arguments_that_do_not_fit_the_source_are_refused():
    with pytest.raises(training.SetupError, match="not a list"):
        training.ReplayLoader([], 4, batches=1)
    with pytest.raises(training.SetupError, match="table= is for a client"):
        training.ReplayLoader(filled(1), 4, batches=1, table="replay")
    with pytest.raises(training.SetupError, match="name one with table="):
        training.ReplayLoader(ReplayClient("tcp://127.0.0.1:1"), 4, batches=1)
    with pytest.raises(training.SetupError, match="batches must be"):
        training.ReplayLoader(filled(1), 4, batches=0)
    with pytest.raises(TypeError, match="async for"):
        iter(training.ReplayLoader(Table(filled(1)), 4, batches=1))
