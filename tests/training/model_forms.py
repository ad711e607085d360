"""What `test_model_forms.py` runs under torchrun: models that are wrapped or sharded."""

import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import training
from tests.training import line, plain, torchrun
from tests.training.torchrun import RANK
from training._ranks.many import ManyRanks

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compiled(model):
    return torch.compile(model, backend="aot_eager")


FORMS = {
    "plain": lambda model: model,
    "compiled": compiled,
    "ddp": DistributedDataParallel,
    "compiled_ddp": lambda model: compiled(DistributedDataParallel(model)),
    "ddp_of_compiled": lambda model: DistributedDataParallel(compiled(model)),
    "sharded": sharded,
    "compiled_sharded": lambda model: compiled(sharded(model)),
}
SHARDS = [line.batches([3, 8, 2, 5, 7, 4, 6]), line.batches([9, 1, 4], seed=1)]
GROUPS = [SHARDS[0][:4] + SHARDS[1], SHARDS[0][4:]]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def runner_of(form, folder, shard, *, optimizer_of=plain.optimizer_of, step=line.step, **options):
    model = FORMS[form](plain.network())
    own = {k: options.pop(k) for k in ("clip_grad_norm", "precision") if k in options}
    accumulate = options.pop("accumulate", 4)
    trainer = training.Trainer(model, optimizer_of(model), step, accumulate=accumulate, **own)
    loaders = {"train": shard, "valid": shard[:2]}
    return line.make_runner(
        trainer, loaders, run_dir=folder, resume=True, progress=False, **options
    )


def assert_saved(folder, expected, tolerance):
    dist.barrier()
    saved = line.load(folder / "checkpoint_last.pth")["model_state_dict"]
    torch.testing.assert_close([*saved.values()], [*expected.values()], rtol=0, atol=tolerance)


async def trains_like_one_big_batch(form, folder):
    await runner_of(form, folder, SHARDS[RANK], clip_grad_norm=2.0).run()
    assert_saved(folder, plain.train(GROUPS * 2, clip=2.0), 1e-6)


async def ranks_weigh_equally_without_accumulation(form, folder):
    shards = [line.batches([4] * 4), line.batches([4] * 3, seed=1)]
    await runner_of(form, folder, shards[RANK], accumulate=1).run()
    groups = [[*shards[0][n : n + 1], *shards[1][n : n + 1]] for n in range(4)]
    assert_saved(folder, plain.train(groups * 2), 1e-5)


for form in FORMS:
    for check in (trains_like_one_big_batch, ranks_weigh_equally_without_accumulation):
        SCENARIOS[f"{form}_{check.__name__}"] = functools.partial(check, form)


@scenario
async def each_form_resumes_the_one_before(folder):
    for epochs, form in enumerate([*FORMS, "plain"], start=1):
        await runner_of(form, folder, SHARDS[RANK], optimizer_of=adam, epochs=epochs).run()
    assert_saved(folder, plain.train(GROUPS * epochs, optimizer_of=adam), 1e-5)


@scenario
async def sharded_resumes_what_one_plain_rank_saved(folder):
    """The test has run the first epoch, and will run the third."""
    await runner_of("sharded", folder.with_name("relay"), SHARDS[RANK], optimizer_of=adam).run()


@scenario
async def gradients_cross_once_for_each_update(folder):
    calls, add_up = [], ManyRanks._add_up
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ManyRanks, "_add_up", lambda *given: calls.append(add_up(*given)))
        patch.setattr("training._ranks.many._SWAPPED_BYTES", 0)  # as for a large model
        result = await runner_of("ddp", folder, SHARDS[RANK]).run()
    assert_saved(folder, plain.train(GROUPS * 2), 1e-6)
    assert len(calls) == result.steps == 4


async def suspended_again_and_again(form, folder):
    def build(name, **options):
        settings = {"optimizer_of": adam, "accumulate": 2, "precision": "fp16", "epochs": 3}
        return runner_of(form, folder / name, SHARDS[RANK], **settings, **options)

    def suspend(event):
        if event.step % 2 == RANK:
            runner.suspend()

    await build("unbroken").run()
    lives = 0
    while (await (runner := build("run", after_step=suspend)).run()).suspended:
        lives += 1
    assert lives >= 4
    dist.barrier()
    line.assert_same_run(folder / "run", folder / "unbroken")


async def a_failed_batch_is_left_out(form, folder):
    shard = [SHARDS[0], [SHARDS[1][0], line.poisoned(), *SHARDS[1][1:]]][RANK]
    result = await runner_of(form, folder, shard, epochs=1, max_failures=2).run()
    assert result.failures == 2  # It is evaluated too.
    # A sharded model needs every rank's backward pass, so there it spoils its whole group.
    assert_saved(folder, plain.train(GROUPS[1:] if form == "sharded" else GROUPS), 1e-6)


async def a_rank_without_batches_follows(form, folder):
    await runner_of(form, folder, [SHARDS[0], []][RANK], epochs=1).run()
    assert_saved(folder, plain.train(plain.groups(SHARDS[0], 4)), 1e-6)


async def scores_run_on_every_rank_and_the_first_counts(form, folder):
    def score(model):
        return RANK + 1 + 0 * model(torch.zeros(1, 3)).sum()

    runner = runner_of(form, folder, SHARDS[RANK], scores={"Rank": score})
    assert (await runner.run()).history[-1]["scores_Rank"] == 1
    assert (await runner.evaluate())["scores"] == {"Rank": 1}


for form in ("plain", "sharded"):
    for check in (
        suspended_again_and_again,
        a_failed_batch_is_left_out,
        a_rank_without_batches_follows,
        scores_run_on_every_rank_and_the_first_counts,
    ):
        SCENARIOS[f"{form}_{check.__name__}"] = functools.partial(check, form)


@scenario
async def an_exception_in_a_sharded_step_ends_the_run(folder):
    def step(model, batch):
        outputs = line.step(model, batch)
        return 1 / 0 if RANK else outputs

    runner = runner_of("sharded", folder, SHARDS[RANK], step=step, max_failures=5)
    with pytest.raises(ZeroDivisionError if RANK else training.RankError):
        await runner.run()


@scenario
async def other_sharding_is_refused_by_name(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Its import warns.

    def refused(name, model, optimizer=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0)
        with pytest.raises(training.SetupError, match=name):
            training.Trainer(model, optimizer, line.step)

    flat = FullyShardedDataParallel(nn.Linear(3, 1), device_id=torch.device("cpu"))
    refused("FullyShardedDataParallel", flat)
    refused("FullyShardedDataParallel", nn.Sequential(flat))
    mesh = init_device_mesh("cpu", (2,))
    refused("DTensor", parallelize_module(nn.Linear(3, 2), mesh, ColwiseParallel()))
    plain = nn.Linear(3, 1)
    zero = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam)
    refused("ZeroRedundancyOptimizer", plain, zero)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torchrun.play(SCENARIOS, Path(sys.argv[1]))
    dist.destroy_process_group()
