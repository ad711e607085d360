"""`python -m bench.sb3.learning`: whether SB3's own SAC and DQN learn on our buffer."""

import argparse
from time import monotonic
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rbcore.sb3 import ReplayBuffer

# The settings are those of the RL Baselines3 Zoo.
CARTPOLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
# The algorithm, its settings, the most steps, and the goal.
TASKS: dict[str, tuple[Any, dict[str, Any], int, float]] = {
    "Pendulum-v1": (SAC, {"learning_rate": 1e-3}, 20_000, -200),
    "CartPole-v1": (DQN, CARTPOLE, 50_000, 475),
}
CHECK_EVERY = 1024


def learn(task: str, seed: int) -> bool:
    """Train until 10 episodes reach the goal, and then 50 fresh ones do."""
    algorithm, settings, most, goal = TASKS[task]
    model = algorithm(
        "MlpPolicy", task, replay_buffer_class=ReplayBuffer, seed=seed, device="cpu", **settings
    )
    start, score = monotonic(), -np.inf

    def play(episodes: int) -> float:
        envs = make_vec_env(task, 10, seed=model.num_timesteps + episodes)
        return float(np.mean(evaluate_policy(model, envs, episodes)[0]))

    def goes_on(*_: Any) -> bool:
        nonlocal score
        if model.num_timesteps % CHECK_EVERY == 0 and (score := play(10)) >= goal:
            score = play(50)
        return score < goal

    model.learn(most, callback=goes_on)
    seconds = monotonic() - start
    print(f"{task}, seed {seed}: {score:.0f} after {model.num_timesteps} steps, {seconds:.0f} s")
    return score >= goal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, help="run only this one")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    reached = [learn(task, options.seed) for task in ([options.task] if options.task else TASKS)]
    return int(not all(reached))


if __name__ == "__main__":
    raise SystemExit(main())
