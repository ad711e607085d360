"""The paths that only a GPU takes."""

import warnings

import pytest
import torch

import training
from tests.training import line, plain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

LAST_GPU = torch.cuda.device_count() - 1


def trainer_of(step=line.step, **options):
    model = plain.network()
    return training.Trainer(model, plain.optimizer_of(model), step, device="cuda", **options)


async def test_accumulation_gives_the_weights_of_the_cpu():
    batches, trainer = line.batches([3, 8, 2, 5, 7]), trainer_of(accumulate=4)
    await line.make_runner(trainer, {"train": line.Blocking(batches)}, epochs=1).run()
    plain.assert_near(trainer.model.cpu().state_dict(), plain.train(plain.groups(batches, 4)), 1e-5)


async def test_each_thread_uses_the_models_gpu():
    devices = set()

    class Loader:
        def __iter__(self):
            devices.add(torch.cuda.current_device())
            return iter(line.batches([4]))

    def step(model, batch):
        devices.update([torch.cuda.current_device(), batch["x"].device.index])
        return line.step(model, batch)

    trainer = line.make_trainer(step, device=f"cuda:{LAST_GPU}")
    await line.make_runner(trainer, {"train": Loader()}).run()
    assert devices == {LAST_GPU}


async def test_the_host_waits_once_a_step():
    async def waits(steps):
        runner = line.make_runner(trainer_of(), {"train": line.Blocking(line.batches([4] * steps))})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                await runner.run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    await waits(1)
    assert await waits(15) - await waits(5) == 2 * 10  # two epochs


async def test_a_bad_loss_is_skipped_though_it_is_read_late():
    good, trainer = line.batches([4, 6]), trainer_of()
    loaders = {"train": [good[0], line.poisoned(), good[1]]}
    assert (await line.make_runner(trainer, loaders, epochs=1, max_failures=1).run()).failures == 1
    plain.assert_near(trainer.model.cpu().state_dict(), plain.train(plain.groups(good, 1)), 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
async def test_a_suspended_run_ends_like_an_unbroken_one(tmp_path, precision):
    def build(name, **options):
        trainer = line.make_trainer(device="cuda", precision=precision, accumulate=2)
        loaders = {"train": line.batches([4] * 16)}
        return line.make_runner(trainer, loaders, run_dir=tmp_path / name, resume=True, **options)

    await build("unbroken").run()
    runner = build("run", after_step=line.at_step(3, lambda: runner.suspend()))
    assert (await runner.run()).suspended
    await build("run").run()
    assert line.read_curve(tmp_path / "run") == line.read_curve(tmp_path / "unbroken")
