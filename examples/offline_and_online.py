"""Learn from a Minari data set and from new experience at once, through `MixedLoader`.

    pip install "minari[hdf5]" pillow
    python examples/offline_and_online.py [--seed N]

The task is Gymnasium's cliff walk. The program records a data set of a timid, clumsy walker into a
temporary folder, and downloads nothing. The goal is the shortest way, along the cliff's edge, which
that walker avoids. One agent learns from both sources, and another from new experience alone.
The exit status is 0 if the first reaches the goal in fewer new steps.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import minari  # type: ignore[import-untyped]
import numpy as np
import torch
from minari.data_collector import EpisodeBuffer  # type: ignore[import-untyped]
from torch import Tensor, nn

import rbcore
import training

DATASET = "cliffwalking/timid-v0"
ROWS, COLUMNS = 4, 12
UP, RIGHT, DOWN, LEFT = ACTIONS = range(4)
GOAL = -13.0  # Each step costs 1, and a fall costs 100.
RECORDED_EPISODES = 100
BATCH_SIZE = 128
MOST_STEPS = 5000

Env = gymnasium.Env[Any, Any]
Policy = Callable[[int], int]


def make_env() -> Env:
    return gymnasium.make("CliffWalking-v1", max_episode_steps=100)


def episode(env: Env, policy: Policy) -> Iterator[dict[str, Any]]:
    obs, over = env.reset()[0], False
    while not over:
        action = policy(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        yield {**step, "terminated": terminated, "truncated": truncated}
        obs, over = next_obs, terminated or truncated


def clumsy(policy: Policy, chance: float, rng: np.random.Generator) -> Policy:
    return lambda obs: int(rng.integers(len(ACTIONS))) if rng.random() < chance else policy(obs)


def timid(obs: int) -> int:
    """Go round by the far wall, which takes 17 steps."""
    row, column = divmod(obs, COLUMNS)
    return DOWN if column == COLUMNS - 1 else UP if row else RIGHT


def record(seed: int) -> None:
    """Write the data set to Minari's folder."""
    env, walker = make_env(), clumsy(timid, 0.5, np.random.default_rng(seed))
    episodes = []
    for _ in range(RECORDED_EPISODES):
        steps = list(episode(env, walker))
        episodes.append(
            EpisodeBuffer(
                observations=[steps[0]["obs"], *(step["next_obs"] for step in steps)],
                actions=[step["action"] for step in steps],
                rewards=[step["reward"] for step in steps],
                terminations=[step["terminated"] for step in steps],
                truncations=[step["truncated"] for step in steps],
            )
        )
    with warnings.catch_warnings():
        # Minari asks for an author, an address and a link, as if this were to be published.
        warnings.filterwarnings("ignore", r"`\w+` is set to None")
        minari.create_dataset_from_buffers(DATASET, episodes, env=env)


def make_buffer(capacity: int, seed: int) -> rbcore.TransitionBuffer:
    """Loaders can be mixed only if their buffers have one schema."""
    schema = {"obs": ("int64", ()), "action": ("int64", ())}
    sampler = rbcore.Prioritized(alpha=1.0)
    return rbcore.TransitionBuffer(capacity, gamma=0.99, schema=schema, sampler=sampler, seed=seed)


def load(seed: int) -> rbcore.TransitionBuffer:
    """Copy a Minari data set into a buffer."""
    dataset = minari.load_dataset(DATASET)
    buffer = make_buffer(dataset.total_steps, seed)
    for recorded in dataset.iterate_episodes():
        buffer.extend(
            {
                "obs": recorded.observations[:-1],
                "action": recorded.actions,
                "reward": recorded.rewards,
                "next_obs": recorded.observations[1:],
                "terminated": recorded.terminations,
                "truncated": recorded.truncations,
            }
        )
    return buffer


class QTable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.zeros(ROWS * COLUMNS, len(ACTIONS)))

    def act(self, obs: int) -> int:
        return int(self.values[obs].argmax())

    def step(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        future = self.values.detach()[batch["next_obs"]].amax(dim=1)
        errors = self.values[batch["obs"], batch["action"]] - (
            batch["reward"] + batch["discount"] * future
        )
        # An entry that was drawn many times moves no further than one that was drawn once.
        entries = batch["obs"] * len(ACTIONS) + batch["action"]
        loss = (errors.square() / entries.bincount()[entries]).sum() / 2
        return {"loss": loss, "priorities": errors.abs() + 0.01}


def play_for_ever(policy: Policy) -> Iterator[dict[str, Any]]:
    env = make_env()
    while True:
        yield from episode(env, policy)


async def steps_to_goal(offline: rbcore.TransitionBuffer | None, seed: int) -> int | None:
    """Take one new step for each update, and return how many the goal took, if it was reached."""
    model, online, referee = QTable(), make_buffer(MOST_STEPS, seed), make_env()
    steps = play_for_ever(clumsy(model.act, 0.1, np.random.default_rng(seed)))
    online.add(next(steps))

    def explore(event: training.StepEvent) -> None:
        online.add(next(steps))

    def greedy_return(model: QTable) -> float:
        return float(sum(step["reward"] for step in episode(referee, model.act)))

    def stop_at_goal(event: training.EpochEvent) -> None:
        if event.row["scores_Return"] == GOAL:
            event.stop()

    # Both agents make updates of one size. With the data set, half of each comes from it.
    sources = [online] if offline is None else [offline, online]
    size = BATCH_SIZE // len(sources)
    loader = training.MixedLoader([training.ReplayLoader(s, size, batches=20) for s in sources])
    result = await training.EpochRunner(
        training.Trainer(model, torch.optim.SGD(model.parameters(), lr=1.0), QTable.step),
        {"replay": loader},
        training.ErrorRecorder([training.Mean("Loss", "loss")]),
        epochs=MOST_STEPS // len(loader),
        scores={"Return": greedy_return},
        after_step=explore,
        after_epoch=stop_at_goal,
        progress=False,
    ).run()
    return result.steps + 1 if result.stopped else None


def main(seed: int) -> bool:
    torch.set_num_threads(1)  # The steps are too small to share.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        record(seed)
        offline = load(seed)
    print(f"Recorded {len(offline):,} steps.")
    both, alone = (asyncio.run(steps_to_goal(data, seed)) for data in (offline, None))
    print(f"New steps to the goal, with the data set: {both or 'not reached'}")
    print(f"New steps to the goal, without it: {alone or 'not reached'}")
    return both is not None and (alone is None or both < alone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn from old and new experience at once.")
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(0 if main(parser.parse_args().seed) else 1)
