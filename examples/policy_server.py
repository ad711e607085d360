"""One process holds a policy, and plain blocking actors in other processes ask it what to do.

    python examples/policy_server.py [--actors 4] [--episodes 2]

`aionet.Batched` gathers the actors' observations, so that one forward pass answers them all.
The actors play CartPole, and never load torch.
"""

import argparse
import asyncio
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium
import numpy as np

import aionet


def play(address: str, seeds: range) -> list[float]:
    """An actor: play one episode for each seed, and return their returns."""
    returns = []
    with aionet.BlockingClient(address) as client, gymnasium.make("CartPole-v1") as env:
        for seed in seeds:
            obs, total, done = env.reset(seed=seed)[0], 0.0, False
            while not done:
                action = client.call("act", obs, timeout=60)
                obs, reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                done = terminated or truncated
            returns.append(total)
    return returns


def make_policy() -> Callable[[list[Any]], list[int]]:
    """Return a function from a list of observations to a list of actions."""
    import torch  # here, because each actor imports this file

    # Load your trained model here. These weights push the cart under the falling pole.
    model = torch.nn.Linear(4, 2, bias=False).requires_grad_(False)
    model.weight.copy_(torch.tensor([[0, 0, 0, 0], [0.1, 0.5, 10, 2]]))

    def policy(observations: list[Any]) -> list[int]:
        actions: list[int] = model(torch.from_numpy(np.stack(observations))).argmax(1).tolist()
        return actions

    return policy


async def main(actors: int, episodes: int) -> None:
    policy, sizes = make_policy(), []

    # This runs on the event loop. For a slow model, use `async def` and `asyncio.to_thread`.
    def act(observations: list[Any]) -> list[int]:
        sizes.append(len(observations))
        return policy(observations)

    # Each actor has one call open at a time, so no batch can be larger than their number.
    handlers = {"act": aionet.Batched(act, max_size=actors, max_wait=0.002)}
    loop = asyncio.get_running_loop()
    # The server closes first, so that after a failure no actor goes on waiting for it.
    with ProcessPoolExecutor(actors, multiprocessing.get_context("spawn")) as pool:
        async with aionet.Server("tcp://127.0.0.1:0", handlers) as server:
            shares = [range(index, actors * episodes, actors) for index in range(actors)]
            results = await asyncio.gather(
                *(loop.run_in_executor(pool, play, server.address, seeds) for seeds in shares)
            )
    returns = [total for result in results for total in result]
    print(f"Mean return of {len(returns)} episodes: {statistics.mean(returns):.1f}")
    print(f"{sum(sizes)} calls took {len(sizes)} forward passes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a policy to actors in other processes.")
    parser.add_argument("--actors", type=int, default=4, help="how many processes play")
    parser.add_argument("--episodes", type=int, default=2, help="how many each of them plays")
    options = parser.parse_args()
    asyncio.run(main(options.actors, options.episodes))
