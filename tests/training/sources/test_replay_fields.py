"""Fields that are not arrays of one shape, on their way from a buffer to a step."""

import numpy as np
import pytest
import torch

import rbcore
import training
from tests.training.sources.queues import KINDS
from tests.training.sources.test_mixed import loaders_over, runner_for

SCHEMA = {
    "prompt": {"tokens": ("int32", (None,)), "text": str},
    "png": bytes,
    "state": ("bfloat16", (2,)),
    "n": ("int64", ()),
    "episode": ("int64", ()),
}


def varied(start):
    buffer = rbcore.ReplayBuffer(20, schema=SCHEMA, seed=start)
    for n in range(start, start + 20):
        prompt = {"tokens": np.full(n % 4, n, np.int32), "text": f"é{n}"}
        state = torch.full((2,), n, dtype=torch.bfloat16)
        buffer.add({"prompt": prompt, "png": bytes(n), "state": state, "n": n, "episode": n // 5})
    return buffer


def assert_whole(batch):
    numbers, tokens = batch["n"].flatten().tolist(), batch["prompt"]["tokens"]
    assert (tokens.values.dtype, tokens.offsets.dtype) == (torch.int32, torch.int64)
    assert [row.tolist() for row in tokens] == [[n] * (n % 4) for n in numbers]
    assert batch["prompt"]["text"] == [f"é{n}" for n in numbers]
    assert batch["png"] == [bytes(n) for n in numbers]
    assert batch["state"].dtype == torch.bfloat16
    assert batch["state"].reshape(-1, 2).tolist() == [[n, n] for n in numbers]


@pytest.mark.parametrize("windows", [{}, {"length": 3, "by": "episode"}], ids=["rows", "windows"])
@pytest.mark.parametrize("kind", ["buffer", *KINDS])
async def test_every_kind_of_field_reaches_the_step_alone_and_mixed(kind, windows):
    sizes = []

    def step(model, batch):
        assert_whole(batch)
        sizes.append(len(batch["n"]))
        return {}

    async with loaders_over(varied(0), kind) as loader:
        await runner_for(loader(batches=2, **windows), step).run()
        other = training.ReplayLoader(varied(100), 3, batches=2, **windows)
        await runner_for(training.MixedLoader([loader(batches=2, **windows), other]), step).run()
    assert sizes == [4, 4, 7, 7]


async def test_a_ragged_field_moves_to_the_device_and_its_rows_are_counted():
    buffer = rbcore.ReplayBuffer(4, schema={"tokens": ("int32", (None,)), "text": str})
    buffer.add({"tokens": np.arange(5, dtype=np.int32), "text": "a"})

    def step(model, batch):
        assert batch["tokens"].values.is_meta
        assert batch["tokens"].offsets.is_meta
        assert batch["text"] == ["a"] * 3
        return {}

    class Rows(training.Metric):
        def measure(self, outputs, rows):
            return [rows]

        def value(self, merged):
            return merged[0]

    result = await training.EpochRunner(
        training.Trainer(torch.nn.Identity(), None, step, device="meta"),
        {"replay": training.ReplayLoader(buffer, 3, batches=2)},
        training.ErrorRecorder([Rows("Rows")]),
        epochs=1,
    ).run()
    assert result.history[0]["replay_Rows"] == 6


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (bytes, b"a", "bytes"),
        (("int32", (None,)), np.ones(2, np.int32), r"int32 of shape \(None,\)"),
    ],
)
def test_text_is_not_mixed_with_another_kind(kind, value, words):
    buffers = [rbcore.ReplayBuffer(4, schema={"x": each}) for each in (str, kind)]
    buffers[0].add({"x": "a"})
    buffers[1].add({"x": value})
    mixed = training.MixedLoader([training.ReplayLoader(each, 2, batches=1) for each in buffers])
    with pytest.raises(training.SetupError, match=f"'x' is str in loader 0.* {words} in loader 1"):
        next(iter(mixed))
