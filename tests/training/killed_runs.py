"""`python -m tests.training.killed_runs FOLDER KILLS` makes FOLDER/unbroken and FOLDER/killed.

Each run is a fork of this process, which imports torch but computes nothing: a fork after a
parallel operation would hang. It prints how many rows each kill left in lc.csv.
"""

import asyncio
import copy
import multiprocessing
import random
import signal
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # The first optimizer would import it, in every fork.
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import rbcore
from tests.training.line import batches, load, make_runner, make_trainer, step

EPOCHS_A_LIFE = 4
FORK = multiprocessing.get_context("fork")


def build(folder, seed, epochs, watch):
    """Dropout, shuffling, all global generators, a scheduler, a target network and a buffer."""
    random.seed(seed)
    np.random.seed(seed)
    torch.set_num_threads(1)
    buffer = rbcore.ReplayBuffer(50, sampler=rbcore.Prioritized(), seed=seed)

    def replaying(model, batch):
        x, y = batch
        if model.training:
            buffer.extend({"x": x.numpy(), "y": y.numpy()})
            old = buffer.sample(4)
            buffer.update_priorities(old.ids, np.random.random(4) + 0.1)
            x, y = torch.cat([x, torch.tensor(old["x"])]), torch.cat([y, torch.tensor(old["y"])])
            y = y + 0.1 * target(x).detach().squeeze(1) + random.gauss(0, 0.1)
        return step(model, {"x": x, "y": y})

    def follow(event):
        if event.step % 7 == 0:
            target.load_state_dict(trainer.model.state_dict())

    trainer = make_trainer(
        replaying, seed=seed, schedule=lambda o: ReduceLROnPlateau(o, factor=0.8, patience=1)
    )
    target = copy.deepcopy(trainer.model).eval()
    train, valid = (TensorDataset(*batch.values()) for batch in batches([30, 20]))
    return make_runner(
        trainer,
        {"train": DataLoader(train, 8, shuffle=True), "valid": DataLoader(valid, 16)},
        epochs=epochs,
        run_dir=folder,
        resume=True,
        best=("valid", "Loss"),
        checkpoint_every=3,
        state={"target": target, "buffer": buffer},
        after_step=[follow, watch],
    )


def live(folder, epochs, pipe, doomed):
    """Report the start and each epoch's first step. A doomed run waits rather than finish."""
    begun = set()

    def watch(event):
        if event.epoch not in begun:
            begun.add(event.epoch)
            pipe.send(time.monotonic())
        if doomed and len(begun) > EPOCHS_A_LIFE:
            multiprocessing.parent_process().join()
            sys.exit(1)

    # Another seed, so that whatever a resume fails to restore shows.
    last = folder / "checkpoint_last.pth"
    seed = int(last.exists() and load(last)["epoch"] > 0)
    runner = build(folder, seed, epochs, watch)
    pipe.send(time.monotonic())
    asyncio.run(runner.run())


def start(folder, epochs, *, doomed):
    ours, theirs = FORK.Pipe(duplex=False)
    with theirs:
        process = FORK.Process(target=live, args=(folder, epochs, theirs, doomed), daemon=True)
        process.start()
    return process, ours


def finish(folder, epochs):
    """Run to the end, and return an epoch's usual duration."""
    process, pipe = start(folder, epochs, doomed=False)
    times = []
    try:
        while True:
            times.append(pipe.recv())
    except EOFError:
        process.join()
    assert process.exitcode == 0
    return statistics.median(np.diff(times))


def main(root, kills):
    epochs = EPOCHS_A_LIFE * kills + 2
    epoch_seconds = finish(root / "unbroken", epochs)
    rng = random.Random(0)
    for kill in range(kills):
        process, pipe = start(root / "killed", epochs, doomed=True)
        # Count from the run's start, or from its second, third or first epoch.
        for _ in range((1, 3, 4, 2)[kill % 4]):
            pipe.recv()
        time.sleep(rng.uniform(0, 1.5 * epoch_seconds))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        curve = root / "killed" / "lc.csv"
        print(curve.read_text().count("\n") - 1 if curve.exists() else 0, flush=True)
    finish(root / "killed", epochs)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
