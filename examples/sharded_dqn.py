"""Solve CartPole with a prioritized DQN, from a sharded table, with shards and actors on Ray.

    ray start --head
    python examples/sharded_dqn.py [--seed 0] [--shards 2] [--actors 2]

It joins the running cluster, or the one that RAY_ADDRESS names, and needs the 'ray' extra on every
node. The result is one line of JSON, and the exit status is 0 if 100 fresh episodes average 475.
"""

import argparse
import asyncio
import copy
import itertools
import json
import secrets
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import ray
import torch  # Ray sends `act` with only the names that it uses, so actors never load this.
from torch import Tensor, nn

import rbcore.ray
import training
from rbcore.service import ReplayClient, SamplesPerInsert, Table

ENV, GOAL = "CartPole-v1", 475
BATCH, STEPS_PER_UPDATE, UPDATES_PER_EPOCH = 128, 8, 64
GAMMA, REWARD_SCALE = 0.99, 0.1
OBS_SCALE = np.array([1, 2, 10, 2], np.float32)  # gives the features a like spread


def make_tables() -> dict[str, Table]:
    buffer = rbcore.TransitionBuffer(
        100_000,
        n_step=5,
        gamma=GAMMA,
        sampler=rbcore.Prioritized(),
        schema={"obs": ("float32", (4,)), "action": "int64"},
    )
    # Each shard keeps its own actors in step with what the learner draws from it.
    limiter = SamplesPerInsert(BATCH / STEPS_PER_UPDATE, min_size=256, tolerance=8 * BATCH)
    return {"replay": Table(buffer, limiter=limiter)}


def best_action(weights: Mapping[str, Any], obs: Any) -> int:
    features = obs * OBS_SCALE
    for layer in "02":
        features = (weights[f"{layer}.weight"] @ features + weights[f"{layer}.bias"]).clip(min=0)
    return int((weights["4.weight"] @ features + weights["4.bias"])[1:].argmax())


async def act(index: int, addresses: list[str], token: str, seed: int) -> None:
    rng, env = np.random.default_rng([seed, index]), gymnasium.make(ENV)
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    # Few pending rows, so that those which arrive were played with recent weights.
    async with ReplayClient(addresses, token=token, max_pending_rows=128) as client:
        _, weights = await client.latest("policy")
        for step in itertools.count():
            if news := await client.poll_latest("policy"):
                _, weights = news
            explores = rng.random() < max(0.05, 1 - step / 2000)
            action = rng.integers(2) if explores else best_action(weights, obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            row = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            await client.add("replay", {**row, "terminated": terminated, "truncated": truncated})
            obs = env.reset()[0] if terminated or truncated else next_obs


def evaluate(model: nn.Module, seeds: range) -> float:
    """Return the mean return of the best actions, over one episode for each seed."""
    weights = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    env, total = gymnasium.make(ENV), 0.0
    for seed in seeds:
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(best_action(weights, obs))
            total, done = total + float(reward), terminated or truncated
    return total / len(seeds)


def values_of(model: nn.Module, obs: Tensor) -> Tensor:
    """The model gives the state's value, and then each action's advantage."""
    outputs: Tensor = model(obs * torch.from_numpy(OBS_SCALE))
    return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(dim=1, keepdim=True)


async def shard_sizes(client: ReplayClient) -> list[int | None]:
    """A shard that is away has None."""
    shards = (await client.status())["shards"]
    return [each and each["tables"]["replay"]["size"] for each in shards]


async def learn(client: ReplayClient, seed: int, epochs: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    target = copy.deepcopy(model)

    def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
        with torch.no_grad():
            best = values_of(model, batch["next_obs"]).argmax(dim=1, keepdim=True)
            future = values_of(target, batch["next_obs"]).gather(1, best)[:, 0]
            future = future.clamp(0, REWARD_SCALE / (1 - GAMMA))  # No state is worth more.
            wanted = REWARD_SCALE * batch["reward"] + batch["discount"] * future
        errors = values_of(model, batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - wanted
        return {"loss": (batch.weights * errors.square()).mean(), "priorities": errors.abs() + 0.01}

    def after_step(event: training.StepEvent) -> Any:
        if event.step % 16 == 0:
            target.load_state_dict(model.state_dict())
        return client.publish("policy", model.state_dict()) if event.step % 8 == 0 else None

    def score(model: nn.Module) -> float:
        """Only a policy that is perfect in a few episodes is worth playing more."""
        few = evaluate(model, range(3))
        return few if few < 500 else evaluate(model, range(3, 43))

    def stop_when_perfect(event: training.EpochEvent) -> None:
        if event.row["scores_Return"] == 500:
            event.stop()

    await client.publish("policy", model.state_dict())
    while not all(await shard_sizes(client)):  # noqa: ASYNC110
        await asyncio.sleep(0.05)  # One early actor could otherwise solve it alone.
    await training.EpochRunner(
        training.Trainer(model, torch.optim.Adam(model.parameters(), 2e-3, fused=True), step),
        {"replay": training.ReplayLoader(client, BATCH, batches=UPDATES_PER_EPOCH, table="replay")},
        training.ErrorRecorder([training.Mean("Loss", "loss")]),
        epochs=epochs,
        scores={"Return": score},
        after_step=after_step,
        after_epoch=stop_when_perfect,
    ).run()
    return {
        # On other episodes than those that decided when to stop.
        "eval_return": await asyncio.to_thread(evaluate, model, range(1000, 1100)),
        "shard_sizes": await shard_sizes(client),
    }


async def main(args: argparse.Namespace) -> bool:
    token = secrets.token_hex(16)
    async with (
        rbcore.ray.Shards(
            make_tables, args.shards, host="0.0.0.0", token=token, accept_weights=True
        ) as shards,
        ReplayClient(shards.addresses, token=token) as client,
        training.Actors(
            act, args.actors, args=(shards.addresses, token, args.seed), engine="ray"
        ) as actors,
    ):
        result = await actors.supervise(learn(client, args.seed, args.epochs))
    print(json.dumps(result))
    return bool(result["eval_return"] >= GOAL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Solve CartPole from shards, on Ray.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shards", type=int, default=2, help="how many servers hold the table")
    parser.add_argument("--actors", type=int, default=2, help="how many processes play")
    parser.add_argument("--epochs", type=int, default=300, help="the most, if it is not solved")
    arguments = parser.parse_args()
    if arguments.actors < arguments.shards:
        parser.error("each actor writes to one shard, so --actors must be at least --shards.")
    ray.init(address="auto")
    sys.exit(0 if asyncio.run(main(arguments)) else 1)
