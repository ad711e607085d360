"""Groups of batches that make one update, against one big batch in a plain loop."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import training
from tests.training import line, plain


def trainer_of(model, step=line.step, **options):
    return training.Trainer(model, plain.optimizer_of(model), step, **options)


async def trained(batches, step=line.step, *, accumulate=4, **options):
    model = plain.network()
    trainer = trainer_of(model, step, accumulate=accumulate)
    return model, await line.make_runner(trainer, {"train": batches}, epochs=1, **options).run()


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=11), st.sampled_from([None, 0.5]))
async def test_uneven_batches_give_the_weights_of_one_big_batch(sizes, clip):
    batches, model = line.batches(sizes), plain.network()
    trainer = trainer_of(model, accumulate=4, clip_grad_norm=clip)
    result = await line.make_runner(trainer, {"train": batches}, progress=False).run()
    groups = plain.groups(batches, 4) * 2
    plain.assert_near(model.state_dict(), plain.train(groups, clip=clip), 1e-6)
    assert result.steps == len(groups)


async def test_the_rows_output_weighs_a_batch():
    def labelled_only(model, batch):
        kept = {key: value[batch["y"] > 0] for key, value in batch.items()}
        return {**line.step(model, kept), "rows": (batch["y"] > 0).sum()}

    batches = line.batches([9, 12, 6, 10])
    model, _ = await trained(batches, labelled_only)
    kept = [{key: value[batch["y"] > 0] for key, value in batch.items()} for batch in batches]
    plain.assert_near(model.state_dict(), plain.train([kept]), 1e-6)


async def test_metrics_see_every_batch_and_events_each_update():
    batches, events = line.batches([2, 3, 4, 5, 6]), []
    _, result = await trained(
        batches,
        lambda model, batch: {**line.step(model, batch), "size": len(batch["y"])},
        metrics=[training.Mean("Size", "size")],
        after_step=events.append,
    )
    assert result.history[0]["train_Size"] == 90 / 20
    assert [(e.step, e.outputs["size"], e.lr) for e in events] == [(1, 5, 0.1), (2, 6, 0.1)]
    assert events[0].batch is batches[3]
    model = plain.network()
    line.step(model, plain.joined(batches[:4]))["loss"].backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert events[0].grad_norm == pytest.approx(norm.item(), rel=1e-5)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("bad", [line.poisoned(), {}])
async def test_a_failed_batch_is_left_out_of_its_group(place, bad):
    good = line.batches([2, 7, 4])
    model, result = await trained([*good[:place], bad, *good[place:]], max_failures=1)
    plain.assert_near(model.state_dict(), plain.train([good]), 1e-6)
    assert (result.steps, result.failures) == (1, 1)


async def test_a_failed_batch_leaves_the_statistics_of_the_others():
    good, states = line.batches([4, 7]), []
    for batches in (good, [good[0], line.poisoned(), good[1]]):
        trainer = line.make_trainer(accumulate=3)
        await line.make_runner(trainer, {"train": batches}, epochs=1, max_failures=1).run()
        states.append(trainer.model[1].running_mean)
    line.assert_same(*states)


async def test_spoilt_gradients_skip_the_whole_update_and_count_once():
    def spoiling(model, batch):
        outputs = line.step(model, batch)
        if len(batch["y"]) == 3:
            outputs["loss"] = outputs["loss"] + (0 * outputs["pred"].sum()).sqrt()
        return outputs

    batches = line.batches([2, 3, 3, 5, 6, 7])
    model, result = await trained(batches, spoiling, max_failures=1)
    plain.assert_near(model.state_dict(), plain.train([batches[4:]]), 1e-6)
    assert (result.steps, result.failures) == (1, 1)


async def test_a_step_that_clears_the_gradients_is_refused():
    with pytest.raises(training.SetupError, match="zero_grad"):
        await trained(line.batches([2, 3]), lambda m, batch: m.zero_grad() or line.step(m, batch))


async def test_a_stop_ends_after_a_whole_update():
    batches = line.batches([2, 3, 4, 5, 6])
    model, result = await trained(batches, accumulate=2, after_step=lambda event: event.stop())
    plain.assert_near(model.state_dict(), plain.train([batches[:2]]), 1e-6)
    assert result.stopped


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"accumulate": 0}, "accumulate"),
        ({"accumulate": 2}, "accumulate needs an optimizer"),
        ({"precision": "fp16"}, "needs an optimizer"),
        ({"precision": "half"}, "'bf16'"),
    ],
)
def test_what_cannot_work_is_refused(options, text):
    with pytest.raises(training.SetupError, match=text):
        training.Trainer(plain.network(), None, line.step, **options)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
async def test_every_step_is_autocast(precision, dtype):
    seen = []

    def step(model, batch):
        outputs = line.step(model, batch)
        seen.append(outputs["pred"].dtype)
        return outputs

    await line.make_runner(line.make_trainer(step, precision=precision), epochs=1).run()
    assert seen == [dtype] * 5


async def test_fp16_is_torchs_own_recipe_with_its_overflows():
    batches, model, expected = line.batches([8] * 12), plain.network(), plain.network()
    optimizer, scaler, applied = plain.optimizer_of(expected), torch.amp.GradScaler("cpu"), 0
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = line.step(expected, batch)["loss"]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        applied += bool(nn.utils.clip_grad_norm_(expected.parameters(), 1.0).isfinite())
        scaler.step(optimizer)
        scaler.update()
    assert 0 < applied < 12

    optimizer = plain.optimizer_of(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
    trainer = training.Trainer(
        model,
        optimizer,
        line.step,
        scheduler=scheduler,
        scheduler_every="step",
        clip_grad_norm=1.0,
        precision="fp16",
    )
    result = await line.make_runner(trainer, {"train": batches}, epochs=1).run()
    plain.assert_near(model.state_dict(), expected.state_dict(), 1e-6)
    assert (result.steps, scheduler.last_epoch, result.failures) == (applied, applied, 0)


async def test_fp16_fails_on_a_bad_loss_and_when_the_scale_runs_out():
    runner = line.make_runner(line.make_trainer(precision="fp16"), {"train": [line.poisoned()]})
    with pytest.raises(training.NonFiniteError, match="the loss is nan"):
        await runner.run()
    calls = []

    def spoiling(model, batch):
        calls.append(batch)
        return {"loss": (0 * model(batch["x"]).sum()).sqrt()}

    trainer = line.make_trainer(spoiling, precision="fp16")
    with pytest.raises(training.NonFiniteError, match="gradients"):
        await line.make_runner(trainer, {"train": line.batches([4] * 30)}).run()
    assert len(calls) == 17
