"""Swing a pendulum upright with TD3, from the experience of two actor processes.

    python examples/pendulum.py [--seed N] [--run-dir DIR]

The actors are ordinary loops, with no asyncio. TD3 has two optimizers, so the step does its own
optimising. The exit status is 0 if the policy averages -200 or better over 100 fresh episodes.
"""

import argparse
import asyncio
import contextlib
import copy
import itertools
import multiprocessing
import sys
from collections.abc import Awaitable, Iterator, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import rbcore
import training
from rbcore.service import (
    BlockingReplayClient,
    ReplayServer,
    SamplesPerInsert,
    ServerFinished,
    Table,
)

ENV = "Pendulum-v1"
MAX_TORQUE = 2.0
GOAL = -200.0
GOOD_ENOUGH = -162.0  # Training stops here: fresh episodes may well score a little less.
ACTORS = 2
RANDOM_STEPS = 500  # for each actor, before it follows the policy
BATCH_SIZE = 128
STEPS_PER_UPDATE = 4


def perceptron(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = perceptron(3)

    def forward(self, obs: Tensor) -> Tensor:
        return MAX_TORQUE * torch.tanh(self.layers(obs))

    def act(self, obs: NDArray[np.float32]) -> NDArray[np.float32]:
        with torch.no_grad():
            return self.forward(torch.from_numpy(obs)).numpy()


class Critic(nn.Module):
    """Two estimates of an action's value, side by side."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = perceptron(4), perceptron(4)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        pair = torch.cat([obs, action], dim=1)
        return torch.cat([self.first(pair), self.second(pair)], dim=1)


class TD3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy, self.critic = Policy(), Critic()
        self.slow_policy = copy.deepcopy(self.policy).requires_grad_(False)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.policy_optimizer = torch.optim.Adam(self.policy.parameters(), lr=1e-3, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=3e-3, fused=True)
        self.updates = 0

    def step(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = self.critic(batch["obs"], batch["action"])
        loss = (values - self.targets(batch).unsqueeze(1)).square().mean()
        descend(self.critic_optimizer, loss)
        self.updates += 1
        if self.updates % 2 == 0:
            gain = self.critic(batch["obs"], self.policy(batch["obs"]))[:, 0].mean()
            # Far out on the tanh there is no gradient, and the policy would stay stuck there.
            saturation = self.policy.layers(batch["obs"]).square().mean()
            descend(self.policy_optimizer, 0.01 * saturation - gain)
            trail(self.slow_policy, self.policy)
            trail(self.slow_critic, self.critic)
        return {"loss": loss.detach()}

    def targets(self, batch: Mapping[str, Tensor]) -> Tensor:
        noise = (0.2 * torch.randn_like(batch["action"])).clamp(-0.5, 0.5)
        action = (self.slow_policy(batch["next_obs"]) + noise).clamp(-MAX_TORQUE, MAX_TORQUE)
        future: Tensor = self.slow_critic(batch["next_obs"], action).amin(dim=1)
        # The buffer has summed the rewards of n steps, and `discount` goes with that sum.
        return 0.1 * batch["reward"] + batch["discount"] * future


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    torch.autograd.backward(loss, inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def trail(slow: nn.Module, fast: nn.Module) -> None:
    for old, new in zip(slow.parameters(), fast.parameters(), strict=True):
        old.lerp_(new.detach(), 0.05)


def explore(client: BlockingReplayClient, seed: int) -> None:
    """Play for ever. `add` blocks whenever this actor is too far ahead of the learner."""
    env, policy, rng = gymnasium.make(ENV), Policy(), np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    for step in itertools.count():
        if news := client.poll_latest("policy", tensors=True):  # This never waits.
            _version, weights = news
            policy.load_state_dict(weights)
        if step < RANDOM_STEPS:
            action = rng.uniform(-MAX_TORQUE, MAX_TORQUE, 1)
        else:
            action = rng.normal(policy.act(obs), 0.3).clip(-MAX_TORQUE, MAX_TORQUE)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        row = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        client.add("replay", {**row, "terminated": terminated, "truncated": truncated})
        obs = env.reset()[0] if terminated or truncated else next_obs


def actor(address: str, seed: int) -> None:
    torch.set_num_threads(1)
    with (
        contextlib.suppress(ServerFinished, KeyboardInterrupt),
        BlockingReplayClient(address, max_pending_rows=128) as client,
    ):
        explore(client, seed)


@contextlib.contextmanager
def actor_processes(address: str, seed: int) -> Iterator[list[BaseProcess]]:
    spawn = multiprocessing.get_context("spawn")  # A fork of a process that uses torch can hang.
    processes: list[BaseProcess] = []
    try:
        for index in range(ACTORS):
            process = spawn.Process(target=actor, args=(address, ACTORS * seed + index))
            process.start()
            processes.append(process)
        yield processes
    finally:
        for started in processes:
            started.kill()  # Any are left only if the learner has failed.
            started.join()


async def stop_without_actors(runner: training.EpochRunner, actors: list[BaseProcess]) -> None:
    """Without this, the learner would wait for rows for ever."""
    while True:
        await asyncio.sleep(0.1)
        if not any(process.is_alive() for process in actors):
            print("Every actor has died, so training stops.", file=sys.stderr)
            runner.stop()
            return


def mean_return(policy: Policy, episodes: int, seed: int) -> float:
    """Play episodes side by side, from the seeds `seed`, `seed + 1`... All last 200 steps."""
    with contextlib.closing(gymnasium.make_vec(ENV, episodes)) as envs:
        obs: Any = envs.reset(seed=seed)[0]
        returns, over = np.zeros(episodes), False
        while not over:
            obs, rewards, _, truncated, _ = envs.step(policy.act(obs))
            returns += rewards
            over = bool(truncated.all())
    return float(returns.mean())


def make_runner(
    model: TD3, table: Table, server: ReplayServer, run_dir: str | None
) -> training.EpochRunner:
    def publish(event: training.StepEvent) -> Awaitable[int] | None:
        if event.step % 20 == 0:
            return server.publish("policy", model.policy.state_dict())
        return None

    def validate(event: training.EpochEvent) -> None:
        score = mean_return(model.policy, episodes=100, seed=1_000_000)
        print(f"Return after {event.step:,} updates: {score:.0f}", file=sys.stderr)
        if score >= GOOD_ENOUGH:
            event.stop()

    return training.EpochRunner(
        training.Trainer(model, None, TD3.step),
        {"replay": training.ReplayLoader(table, BATCH_SIZE, batches=500)},
        training.ErrorRecorder([training.Mean("CriticLoss", "loss")]),
        epochs=40,
        run_dir=run_dir,
        state={"policy_adam": model.policy_optimizer, "critic_adam": model.critic_optimizer},
        after_step=publish,
        after_epoch=validate,
    )


async def train(seed: int, run_dir: str | None) -> Policy:
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # The steps are too small to share.
    model = TD3()
    schema = {"obs": ("float32", (3,)), "action": ("float32", (1,))}
    buffer = rbcore.TransitionBuffer(100_000, n_step=3, gamma=0.98, schema=schema, seed=seed)
    limiter = SamplesPerInsert(
        BATCH_SIZE / STEPS_PER_UPDATE, min_size=ACTORS * RANDOM_STEPS, tolerance=8 * BATCH_SIZE
    )
    table = Table(buffer, limiter=limiter)
    async with ReplayServer("tcp://127.0.0.1:0", {"replay": table}) as server:
        await server.publish("policy", model.policy.state_dict())
        runner = make_runner(model, table, server, run_dir)
        with actor_processes(server.address, seed) as actors:
            watcher = asyncio.create_task(stop_without_actors(runner, actors))
            try:
                await runner.run()
            finally:
                watcher.cancel()
            await server.finish()  # Each actor gets ServerFinished, even while `add` blocks it.
            for process in actors:
                await asyncio.to_thread(process.join)
    return model.policy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Swing a pendulum upright with TD3.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run-dir", help="a folder for the curve and the checkpoints")
    arguments = parser.parse_args()
    trained = asyncio.run(train(arguments.seed, arguments.run_dir))
    final = mean_return(trained, episodes=100, seed=2_000_000)
    print(f"Mean return over 100 fresh episodes: {final:.1f}")
    sys.exit(0 if final >= GOAL else 1)
