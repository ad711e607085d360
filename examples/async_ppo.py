"""Asynchronous PPO on CartPole: the actors play on while the learner updates.

    python examples/async_ppo.py [--seed 0] [--actors 2] [--max-lag 1]

A row is a fragment of 64 steps, and a group of its own. The queue paces the actors, and gives the
learner no row that is more than --max-lag versions old. The result is one line of JSON.
"""

import argparse
import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

import training
from rbcore.service import BlockingReplayClient, ReplayServer, RolloutQueue, ServerFinished

ENV, STEPS, ROWS_PER_UPDATE = "CartPole-v1", 64, 16
GAMMA, LAMBDA, CLIP, EPOCHS, MINIBATCHES = 0.98, 0.9, 0.2, 10, 4
SCHEMA = {
    "version": "int64",
    "obs": ("float32", (STEPS, 4)),
    "action": ("int64", (STEPS,)),
    "logprob": ("float32", (STEPS,)),
    "reward": ("float32", (STEPS,)),
    "next_obs": ("float32", (STEPS, 4)),
    "terminated": ("bool", (STEPS,)),
    "truncated": ("bool", (STEPS,)),
}


def logits_of(weights: Mapping[str, Any], obs: Any) -> Any:
    """The policy in NumPy, so that the actors never load torch."""
    for layer in "02":
        obs = np.tanh(weights[f"{layer}.weight"] @ obs + weights[f"{layer}.bias"])
    return weights["4.weight"] @ obs + weights["4.bias"]


def act(index: int, address: str, seed: int) -> None:
    rng, env = np.random.default_rng([seed, index]), gymnasium.make(ENV)
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    with contextlib.suppress(ServerFinished), BlockingReplayClient(address) as client:
        while True:
            client.reserve("rollouts", 1)
            version, weights = client.latest("policy")  # After the wait, so that they are fresh.
            steps = []
            for noise in rng.gumbel(size=(STEPS, 2)):
                logits = logits_of(weights, obs)
                action = int(np.argmax(logits + noise))
                logprob = logits[action] - np.logaddexp(*logits)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                steps.append((obs, action, logprob, reward, next_obs, terminated, truncated))
                obs = env.reset()[0] if terminated or truncated else next_obs
            columns = map(np.array, zip(*steps, strict=True))
            client.add("rollouts", dict(zip(SCHEMA, [version, *columns], strict=True)))


def evaluate(weights: Mapping[str, Any], seeds: range) -> float:
    """Return the mean return of the likeliest actions, over one episode for each seed."""
    env, total = gymnasium.make(ENV), 0.0
    for seed in seeds:
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(logits_of(weights, obs).argmax())
            total, done = total + float(reward), terminated or truncated
    return total / len(seeds)


async def learn(server: ReplayServer, queue: RolloutQueue, seed: int, limit: int) -> dict[str, Any]:
    import torch  # Here, because each actor imports this file.
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy, critic = (
        nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n))
        for n in (2, 1)
    )
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], 1e-3, fused=True)
    weights = {key: tensor.numpy() for key, tensor in policy.state_dict().items()}  # Views.

    def update(batch: Mapping[str, Any]) -> None:
        rows = {key: torch.tensor(batch[key]) for key in SCHEMA}
        with torch.no_grad():
            values, next_values = critic(rows["obs"])[..., 0], critic(rows["next_obs"])[..., 0]
        advantages = rows["reward"] + GAMMA * next_values * ~rows["terminated"] - values
        goes_on = ~(rows["terminated"] | rows["truncated"])
        for step in reversed(range(STEPS - 1)):
            advantages[:, step] += GAMMA * LAMBDA * goes_on[:, step] * advantages[:, step + 1]
        returns = advantages + values
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        columns = [rows["obs"], rows["action"], rows["logprob"], advantages, returns]
        for _ in range(EPOCHS):
            for chosen in torch.randperm(returns.numel()).chunk(MINIBATCHES):
                obs, action, old, advantage, target = (c.flatten(0, 1)[chosen] for c in columns)
                # The ratio is against the actor's own log-probability, whatever its version.
                logprob = -nn.functional.cross_entropy(policy(obs), action, reduction="none")
                ratio = (logprob - old).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                loss = nn.functional.mse_loss(critic(obs)[:, 0], target) - gain.mean()
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()

    version, updates, max_lag = await server.publish("policy", weights), 0, 0
    while updates < limit:
        batch = await queue.take(ROWS_PER_UPDATE, timeout=120)
        max_lag = max(max_lag, version - int(batch["version"].min()))
        await asyncio.to_thread(update, batch)  # The server shares this loop.
        version, updates = await server.publish("policy", weights), updates + 1
        await queue.ack(batch.ids)
        if updates % 5 == 0 and await asyncio.to_thread(evaluate, weights, range(20)) == 500:
            break
    return {
        # On other episodes than those that decided when to stop.
        "eval_return": await asyncio.to_thread(evaluate, weights, range(1000, 1100)),
        "steps": updates * ROWS_PER_UPDATE * STEPS,
        "max_lag": max_lag,
        "rows_trained": updates * ROWS_PER_UPDATE,
        "rows_stale": server.status()["tables"]["rollouts"]["rows_stale"],
    }


async def main(args: argparse.Namespace) -> None:
    queue = RolloutQueue(
        1024,
        schema=SCHEMA,
        weights="policy",
        max_lag=args.max_lag,
        rows_per_version=ROWS_PER_UPDATE,
    )
    async with (
        ReplayServer("tcp://127.0.0.1:0", {"rollouts": queue}) as server,
        training.Actors(act, args.actors, args=(server.address, args.seed)) as actors,
    ):
        print(json.dumps(await actors.supervise(learn(server, queue, args.seed, args.updates))))
        await server.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Solve CartPole with asynchronous PPO.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--actors", type=int, default=2, help="how many processes play")
    parser.add_argument("--max-lag", type=int, default=1, help="0 makes it synchronous")
    parser.add_argument("--updates", type=int, default=200, help="the most, if it is not solved")
    asyncio.run(main(parser.parse_args()))
