"""An actor process: plays with the newest weights, and streams each step to the server."""

import asyncio
import contextlib
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

import aionet
from rbcore.service import ReplayClient
from training._recipes.children import receive_job
from training._recipes.dqn.environment import Task
from training._recipes.dqn.greedy import GreedyPolicy
from training._recipes.dqn.settings import TABLE, WEIGHTS, DQNSettings
from training._recipes.race import race
from training._recipes.settings import apply


class Actor:
    def __init__(self, settings: DQNSettings, task: Task, seed: int) -> None:
        self._settings = settings
        self._task = task
        self._rng = np.random.default_rng(seed)
        self._policy: GreedyPolicy | None = None
        self._steps = 0

    async def run(self, address: str, name: str) -> None:
        """Act until cancelled, which drops the rows that the server has not confirmed.

        Raises:
            aionet.PeerLost: the server has gone.
        """
        pending = self._settings.max_pending_rows
        async with ReplayClient(address, name=name, max_pending_rows=pending) as client:
            await race(self._play(client), self._follow_weights(client))

    async def _follow_weights(self, client: ReplayClient) -> NoReturn:
        version = 0
        while True:
            version, weights = await client.latest(WEIGHTS, newer_than=version)
            self._policy = GreedyPolicy(weights)

    async def _play(self, client: ReplayClient) -> None:
        with self._task.make_env() as env:
            obs = _own(env.reset(seed=int(self._rng.integers(2**31)))[0])
            while True:
                action = self._choose(obs)
                seen, reward, terminated, truncated, _ = env.step(action)
                next_obs = _own(seen)
                row = {
                    "obs": obs,
                    "action": action,
                    "reward": float(reward),
                    "next_obs": next_obs,
                    "terminated": bool(terminated),
                    "truncated": bool(truncated),
                }
                await client.add(TABLE, row)
                obs = _own(env.reset()[0]) if terminated or truncated else next_obs

    def _choose(self, obs: NDArray[np.float32]) -> int:
        """Be epsilon-greedy, and wholly random until the first weights arrive."""
        self._steps += 1
        fallen = min(1.0, self._steps / self._settings.epsilon_steps)
        epsilon = 1 - fallen * (1 - self._settings.epsilon_final)
        if self._policy is None or self._rng.random() < epsilon:
            return self._task.first_action + int(self._rng.integers(self._task.actions))
        return self._policy(obs)


def _own(obs: Any) -> NDArray[np.float32]:
    # Some environments write every observation into the same array.
    return np.array(obs, dtype=np.float32)


def main() -> None:
    name, job = receive_job()
    actor = Actor(apply(DQNSettings(), job["settings"], name), Task(**job["task"]), job["seed"])
    with contextlib.suppress(aionet.PeerLost):  # the learner reports how its run ended
        asyncio.run(actor.run(job["address"], name))


if __name__ == "__main__":
    main()
