"""Learn a task that needs memory with a recurrent DQN, from windows with stored state and burn-in.

    python examples/recurrent_dqn.py [--seed N] [--no-memory]

The agent sees a cue at the start of a corridor, and at its end must take the door that the cue
named. Each step is stored with the state that the network had before it, as in R2D2. A window
starts from that stale state, and a few steps of burn-in freshen it before the loss begins. The exit
status is 0 if the agent takes the right door in at least 95% of 200 fresh episodes. Without memory
it can only guess.
"""

import argparse
import asyncio
import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rbcore
import training

SHORTEST, LONGEST = 4, 12  # the steps of an episode
DOORS = 2
STATE = 32
BURN_IN, LENGTH = 2, 8  # Long episodes do not fit in a window, so the stored state matters.
GOAL = 0.95


class Agent(nn.Module):
    def __init__(self, *, memory: bool) -> None:
        super().__init__()
        self.memory = memory
        self.cell = nn.GRUCell(DOORS + 1, STATE)
        self.head = nn.Linear(STATE, DOORS)

    def forward(self, obs: Tensor, state: Tensor) -> Tensor:
        """Return the state after seeing `obs`. `head` makes the actions' values of it."""
        after: Tensor = self.cell(obs, state if self.memory else torch.zeros_like(state))
        return after

    def unroll(self, batch: Any) -> Tensor:
        """Return the state after each step of each window, apart from those of the burn-in."""
        obs, state, states = batch["obs"], batch["state"][:, 0], []
        with torch.no_grad():
            for t in range(BURN_IN):
                # Before an episode's start there is padding, and the state stays at zero.
                state = torch.where(batch.mask[:, t, None], self(obs[:, t], state), state)
        for t in range(BURN_IN, BURN_IN + LENGTH):
            state = self(obs[:, t], state)
            states.append(state)
        return torch.stack(states, dim=1)


def corridor(agent: Agent, rng: np.random.Generator, epsilon: float) -> Iterator[dict[str, Any]]:
    """Play one episode. An observation has a light for each door, and one for the last step."""
    door, steps = rng.integers(DOORS), rng.integers(SHORTEST, LONGEST + 1)
    sights = np.zeros((steps + 1, DOORS + 1), np.float32)
    sights[0, door] = sights[steps - 1, DOORS] = 1
    state = torch.zeros(STATE)
    for t in range(steps):
        with torch.no_grad():
            after = agent(torch.from_numpy(sights[t]), state)
            best = int(agent.head(after).argmax())
        action = rng.integers(DOORS) if rng.random() < epsilon else best
        is_last = t == steps - 1  # Only there does the action count.
        yield {
            "obs": sights[t],
            "action": action,
            "reward": (1.0 if action == door else -1.0) if is_last else 0.0,
            "next_obs": sights[t + 1],
            "terminated": is_last,
            "truncated": False,
            "state": state.numpy(),
        }
        state = after


def success_rate(agent: Agent, episodes: int, seed: int) -> float:
    rng = np.random.default_rng(seed)
    returns = (sum(step["reward"] for step in corridor(agent, rng, 0)) for _ in range(episodes))
    return sum(1 for total in returns if total > 0) / episodes


def errors_of(agent: Agent, target: Agent, batch: Any) -> Tensor:
    """Return the error of each step after the burn-in. It is zero in the padding."""
    action, reward, discount, next_obs = (
        batch[name][:, BURN_IN:] for name in ("action", "reward", "discount", "next_obs")
    )
    values = agent.head(agent.unroll(batch)).gather(2, action.unsqueeze(2)).squeeze(2)
    with torch.no_grad():
        after = target(next_obs.flatten(0, 1), target.unroll(batch).flatten(0, 1))
        future = target.head(after).amax(dim=1).view_as(values)
    errors: Tensor = (values - (reward + discount * future)) * batch.mask[:, BURN_IN:]
    return errors


async def train(seed: int, *, memory: bool) -> Agent:
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The steps are too small to share.
    agent, rng = Agent(memory=memory), np.random.default_rng(seed)
    target = copy.deepcopy(agent)
    schema = {
        "obs": ("float32", (DOORS + 1,)),
        "action": ("int64", ()),
        "state": ("float32", (STATE,)),
    }
    buffer = rbcore.TransitionBuffer(
        1000, gamma=0.9, sampler=rbcore.Prioritized(), schema=schema, seed=seed
    )
    experience = (step for _ in itertools.count() for step in corridor(agent, rng, 0.3))

    def collect(count: int) -> None:
        for row in itertools.islice(experience, count):
            buffer.add(row)

    def step(agent: Agent, batch: Any) -> dict[str, Tensor]:
        errors = errors_of(agent, target, batch)
        loss = (batch.weights * errors.square().sum(dim=1)).mean()
        return {"loss": loss, "priorities": errors.abs().amax(dim=1) + 0.01}  # one a window

    def after_step(event: training.StepEvent) -> None:
        collect(8)
        if event.step % 20 == 0:
            target.load_state_dict(agent.state_dict())

    def stop_when_perfect(event: training.EpochEvent) -> None:
        if event.row["scores_Success"] == 1:
            event.stop()

    collect(200)
    loader = training.ReplayLoader(
        buffer, 32, batches=50, length=LENGTH, burn_in=BURN_IN, stride=2, pad=True
    )
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.01, fused=True)
    await training.EpochRunner(
        training.Trainer(agent, optimizer, step, clip_grad_norm=1.0),
        {"replay": loader},
        training.ErrorRecorder([training.Mean("Loss", "loss")]),
        epochs=8,
        scores={"Success": lambda agent: success_rate(agent, 60, seed=1_000_000)},
        after_step=after_step,
        after_epoch=stop_when_perfect,
    ).run()
    return agent


def main(seed: int, *, memory: bool) -> float:
    rate = success_rate(asyncio.run(train(seed, memory=memory)), 200, seed=2_000_000)
    print(f"The right door, in 200 fresh episodes: {rate:.1%}")
    return rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn a task that needs memory.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-memory", action="store_true", help="forget the state at each step")
    arguments = parser.parse_args()
    sys.exit(0 if main(arguments.seed, memory=not arguments.no_memory) >= GOAL else 1)
