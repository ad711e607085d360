"""`python -m tests.training.preempted_runs FOLDER` makes a broken and an unbroken run of each kind.

Each life is a fork of this process, as in `killed_runs`. It signals itself at a seeded step.
"""

import asyncio
import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer would import it, in every fork.
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.training import line

FORK = multiprocessing.get_context("fork")
EPOCHS, ACCUMULATE, BREAKS = 8, 3, 20
SIZES = [4, 6, 3, 5, 7] * 6 + [4]  # Eleven groups, of which the last is short.


class Rows(Dataset):
    """With `noise`, each row draws from the generator of the worker that reads it."""

    def __init__(self, count, noise=0.0):
        (self.rows,), self.noise = line.batches([count]), noise

    def __len__(self):
        return len(self.rows["y"])

    def __getitem__(self, index):
        noise = self.noise and self.noise * torch.randn(3)
        return {"x": self.rows["x"][index] + noise, "y": self.rows["y"][index]}


class Shuffled:
    def __init__(self, batches):
        self.batches = batches

    async def __aiter__(self):
        for index in torch.randperm(len(self.batches)).tolist():
            await asyncio.sleep(0)
            yield self.batches[index]


LOADERS = {
    "list": lambda: line.batches(SIZES),
    "workers": lambda: DataLoader(Rows(123, noise=0.1), 4, shuffle=True, num_workers=2),
    "stateful": lambda: StatefulDataLoader(Rows(123), 4, shuffle=True),
    "async": lambda: Shuffled(line.batches(SIZES)),
}


def live(folder, kind, seed, doom):
    """`doom` is a signal, the step after which it is sent, and the delay in seconds."""
    os.setpgrp()
    torch.set_num_threads(1)
    random.seed(seed)

    def watch(event):
        if doom and event.step == doom[1]:
            threading.Timer(doom[2], os.kill, (os.getpid(), doom[0])).start()

    def slowed(model, batch):
        if doom:  # so that the signal comes within a step or two, however busy the machine is
            threading.Event().wait(0.001)
        return line.step(model, batch)

    trainer = line.make_trainer(
        slowed,
        seed=seed,
        schedule=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        scheduler_every="step",
        clip_grad_norm=2.0,
        accumulate=ACCUMULATE,
        precision="fp16",
    )
    runner = line.make_runner(
        trainer,
        {"train": LOADERS[kind](), "valid": line.batches([7, 2], seed=1)},
        epochs=EPOCHS,
        run_dir=folder,
        resume=True,
        best=("valid", "Loss"),
        checkpoint_every_steps=2,
        after_step=watch,
        progress=False,
    )

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runner.suspend)
        return await runner.run()

    assert asyncio.run(main()).suspended == bool(doom)


def run(folder, kind, doom=None):
    # Another seed, so that whatever a resume fails to restore shows.
    process = FORK.Process(target=live, args=(folder, kind, int(steps_in(folder) > 0), doom))
    process.start()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    os.killpg(process.pid, signal.SIGKILL)  # A killed run leaves its loader's workers.
    process.join()
    assert process.exitcode == (-signal.SIGKILL if doom and doom[0] == signal.SIGKILL else 0)


def steps_in(folder):
    last = folder / "checkpoint_last.pth"
    return line.load(last)["progress"]["steps"] if last.exists() else 0


def main(root):
    rng = random.Random(0)
    for kind in LOADERS:
        run(root / kind / "unbroken", kind)
        folder, formats = root / kind / "broken", []
        for _ in range(BREAKS):
            step = steps_in(folder) + rng.randint(1, 3)
            run(
                folder,
                kind,
                (rng.choice([signal.SIGTERM, signal.SIGKILL]), step, rng.random() / 200),
            )
            formats.append(str(line.load(folder / "checkpoint_last.pth")["format"]))
        run(folder, kind)
        (root / kind / "formats").write_text(" ".join(formats))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
