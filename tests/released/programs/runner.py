"""`RUN_DIR:EPOCHS ...` trains or resumes each run up to that epoch, and prints how each ended."""

import asyncio
import sys

import numpy as np
import torch
from talk import say

import rbcore
import training


def train(run_dir, epochs):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    x = torch.randn(64, 4)
    buffer = rbcore.ReplayBuffer(100, sampler=rbcore.Prioritized(), seed=0)
    buffer.extend({"x": x.numpy(), "y": x.sum(1).numpy()})
    noise = np.random.default_rng(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7)
    steps = []

    def step(model, batch):
        pred, target = model(batch["x"]).squeeze(1), batch["y"]
        outputs = {"loss": (pred - target).square().mean(), "pred": pred, "target": target}
        if model.training:
            steps.append(draw := noise.random())
            if draw < 0.02:  # in the first epoch, and in the third
                raise RuntimeError("a planted failure")
            outputs["loss"] = outputs["loss"] * (1 + draw)
            outputs["priorities"] = (pred - target).abs() + 0.01
        return outputs

    runner = training.EpochRunner(
        training.Trainer(model, optimizer, step, scheduler=scheduler),
        {"train": training.ReplayLoader(buffer, 16, batches=5), "valid": [{"x": x, "y": x.sum(1)}]},
        training.ErrorRecorder([training.RMSE("Sum", "pred", "target", unit="m")]),
        epochs=int(epochs),
        run_dir=run_dir,
        resume=True,
        best=("valid", "Sum_RMSE"),
        checkpoint_every=2,
        config={"width": 8, "name": "sums"},
        state={"replay": buffer, "noise": noise},
        max_failures=5,
        prefetch=0,
        progress=False,
    )
    result = asyncio.run(runner.run())
    names = ("epoch", "steps", "failures", "best_epoch", "best_value")
    return {name: getattr(result, name) for name in names} | {
        "history": [dict(row) for row in result.history],
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "steps taken here": len(steps),
    }


say([train(*run.split(":")) for run in sys.argv[1:]])
