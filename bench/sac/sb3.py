"""Stable-Baselines3's SAC on HalfCheetah, for the peers' Python. Each score is a line of JSON."""

import argparse
import json
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENV = "HalfCheetah-v5"
# The Zoo's `hyperparams/sac.yml` changes only this from the defaults, for the MuJoCo tasks.
LEARNING_STARTS = 10_000
SCORE_EVERY = 1000
EPISODES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--goal", type=float, default=3000)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = SAC("MlpPolicy", ENV, learning_starts=LEARNING_STARTS, seed=options.seed, device="cpu")
    envs = make_vec_env(ENV, EPISODES, seed=1_000_000)
    seconds = 0.0  # without the scoring
    while model.num_timesteps < options.steps:
        began = time.monotonic()
        model.learn(SCORE_EVERY, reset_num_timesteps=False)
        seconds += time.monotonic() - began
        if model.num_timesteps >= LEARNING_STARTS:
            returns, _ = evaluate_policy(model, envs, EPISODES, return_episode_rewards=True)
            assert isinstance(returns, list)
            score = float(sum(returns) / EPISODES)
            line = {"steps": model.num_timesteps, "return": score, "seconds": seconds}
            print(json.dumps(line), flush=True)
            if score >= options.goal:
                return


if __name__ == "__main__":
    main()
