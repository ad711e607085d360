"""Convolutional double dueling DQN with prioritized replay, for the games of ale-py.

`aionet new atari mine.py` copies this file, and `aionet train mine.py` runs the copy.
"""

import asyncio
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit
from torch import Tensor, nn

import rbcore
import training
from rbcore.service import ReplayServer, SamplesPerInsert, Table
from training import recipes
from training.recipes import setting

Weights = Mapping[str, Any]  # a model's state dict, of tensors or of NumPy arrays

STACK = (4, 84, 84)


@dataclass(frozen=True)
class Settings(recipes.Settings):
    env: str = setting("ALE/Pong-v5", "The Gymnasium id of a game of ale-py.", fixed=True)
    goal: float | Literal["auto"] = setting(
        "auto", 'The mean score that ends the run; "auto" sets none.'
    )
    max_env_steps: int = setting(
        10_000_000, "The step budget, over all actors, of a run that misses the goal.", at_least=1
    )
    max_episode_steps: int | Literal["auto"] = setting(
        "auto", "Truncates episodes sooner than the emulator's 27,000 steps.", at_least=1
    )
    epsilon_steps: int = setting(
        125_000, "An actor's chance of a random action falls from 1 over so many steps.", at_least=1
    )
    epsilon_final: float = setting(0.01, "Where that chance ends.", at_least=0, at_most=1)

    capacity: int = setting(
        300_000, "Steps that the replay buffer holds.", at_least=1, at_most=10**9
    )
    n_step: int = setting(3, "Rewards summed before bootstrapping.", at_least=1, at_most=10**6)
    gamma: float = setting(0.99, "The discount for each step.", above=0, at_most=1)
    alpha: float = setting(
        0.5, "A row is drawn in proportion to its error to this power.", at_least=0, fixed=True
    )
    beta: float = setting(
        0.4, "The importance weights' first exponent; it rises to 1.", at_least=0, at_most=1
    )
    snapshot_interval: float = setting(
        900.0, "Seconds between saves of the buffer, for --resume; 0 for no timer.", at_least=0
    )

    learning_rate: float = setting(1e-4, "Adam's step size.", above=0)
    batch_size: int = setting(32, "Rows in each update.", at_least=1, at_most=10**6)
    warmup_steps: int = setting(5000, "Steps gathered before the first update.", at_least=1)
    steps_per_update: int = setting(4, "Environment steps for each update.", at_least=1)
    target_every: int = setting(2000, "Updates between copies to the target network.", at_least=1)
    publish_every: int = setting(100, "Updates between new weights for the actors.", at_least=1)
    threads: int = setting(1, "The learner's torch threads.", at_least=1, at_most=1024)

    updates_per_epoch: int = setting(
        10_000, "Updates between evaluations, checkpoints and rows of lc.csv.", at_least=1
    )
    eval_episodes: int = setting(5, "Fresh episodes that must average the goal.", at_least=1)


def environment(settings: Settings) -> recipes.Environment:
    """It observes the last four frames, and pays the game's own score."""

    def make() -> gymnasium.Env[Any, Any]:
        # The wrapper skips frames itself, because it needs the last two of each four.
        env = gymnasium.make(
            settings.env, frameskip=1, obs_type="grayscale", disable_env_checker=True
        )
        can_idle = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
        env = AtariPreprocessing(env, noop_max=30 if can_idle else 0, screen_size=STACK[1])
        if settings.max_episode_steps != "auto":
            env = TimeLimit(env, settings.max_episode_steps)
        return FrameStackObservation(env, STACK[0])

    goal = None if settings.goal == "auto" else settings.goal
    return recipes.Environment(settings.env, like="atari", goal=goal, make=make)


# The network.


class Network(nn.Module):
    """Three convolutions and a dueling head, over stacks of uint8 frames."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(STACK[0], 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 512),
            nn.ReLU(),
        )
        self.value = nn.Linear(512, 1)
        self.advantages = nn.Linear(512, actions)

    def forward(self, stacks: Tensor) -> Tensor:
        features = self.features(stacks / 255)
        advantages = self.advantages(features)
        values: Tensor = self.value(features) + advantages - advantages.mean(dim=1, keepdim=True)
        return values


def make_model(actions: int) -> Any:
    online = Network(actions)
    return nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})


def policy(weights: Weights) -> Callable[[Any], Any]:
    """Return the greedy policy, for one stack or a batch. `load_policy` gives this."""
    with torch.device("meta"):  # no time or random numbers go on weights that are replaced
        model = nn.ModuleDict({"online": Network(len(weights["online.advantages.bias"]))})
    state = {key: torch.as_tensor(weights[key]) for key in model.state_dict()}
    model.load_state_dict(state, assign=True)

    @torch.inference_mode()
    def best_action(observation: Any) -> Any:
        stacks = np.array(observation)
        if stacks.shape[-3:] != STACK or stacks.dtype != np.uint8:
            raise ValueError(
                f"the observation is {stacks.dtype} of shape {stacks.shape}, but this policy takes "
                f"uint8 of shape {STACK}. Wrap the game in AtariPreprocessing, and then in "
                f"FrameStackObservation(env, {STACK[0]})."
            )
        values = model["online"](torch.from_numpy(stacks).reshape(-1, *STACK))
        return values.argmax(dim=1).reshape(stacks.shape[:-3]).tolist()

    return best_action


def evaluate(settings: Settings, weights: Weights, episodes: int, seed: int | None) -> Any:
    """`aionet eval` prints this."""
    with environment(settings) as env:
        return env.evaluate(policy(weights), episodes, seed)


# The actors.


def as_stored(steps: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in steps:
        # A row holds single frames, which the buffer stacks again.
        frames = {key: row[key][-1] for key in ("obs", "next_obs")}
        # Only the sign is learnt from, so that one learning rate suits every game.
        yield row | frames | {"reward": float(np.sign(row["reward"]))}


async def act(actor: recipes.Actor) -> None:
    """Be epsilon-greedy with the newest weights, and wholly random until the first arrive."""
    settings, greedy = actor.settings, None

    def choose(obs: Any) -> Any:
        fallen = min(1.0, actor.steps / settings.epsilon_steps)
        if greedy is None or actor.rng.random() < 1 - fallen * (1 - settings.epsilon_final):
            return int(actor.rng.integers(env.action_space.n))
        return greedy(obs)

    torch.set_num_threads(1)
    with environment(settings) as env:
        for row in as_stored(env.steps(choose, actor.rng)):
            await actor.add("replay", row)
            if news := await actor.client.poll_latest("policy"):
                greedy = policy(news[1])


# The learner.


def make_buffer(settings: Settings, seed: int) -> rbcore.TransitionBuffer:
    return rbcore.TransitionBuffer(
        settings.capacity,
        n_step=settings.n_step,
        gamma=settings.gamma,
        frame_stack=STACK[0],
        sampler=rbcore.Prioritized(alpha=settings.alpha),
        schema={"obs": ("uint8", STACK[1:]), "action": "int64"},
        compress=["obs"],
        seed=seed,
    )


def beta_at(settings: Settings, updates: int) -> float:
    spent = min(1.0, updates * settings.steps_per_update / settings.max_env_steps)
    return settings.beta + spent * (1 - settings.beta)


def step(model: Any, batch: Any) -> dict[str, Tensor]:
    """Return the double-DQN loss, with each row's error as its new priority."""
    with torch.no_grad():
        best = model.online(batch["next_obs"]).argmax(dim=1, keepdim=True)
        future = model.target(batch["next_obs"]).gather(1, best).squeeze(1)
        wanted = batch["reward"] + batch["discount"] * future
    values = model.online(batch["obs"]).gather(1, batch["action"].unsqueeze(1)).squeeze(1)
    losses = nn.functional.huber_loss(values, wanted, reduction="none")
    return {
        "loss": (batch.weights * losses).mean(),
        "value": values.detach(),
        # A row whose priority is zero would never be drawn again.
        "priorities": (values.detach() - wanted).abs() + 1e-6,
    }


def make_runner(
    settings: Settings, actions: int, table: Table, server: ReplayServer, board: recipes.Scoreboard
) -> training.EpochRunner:
    torch.set_num_threads(settings.threads)
    torch.manual_seed(settings.seed)
    model = make_model(actions)
    optimizer = torch.optim.Adam(
        model.online.parameters(), settings.learning_rate, eps=1.5e-4, fused=True
    )
    # A checkpoint brings its own rate back, but the setting may have been changed since.
    optimizer.register_load_state_dict_post_hook(
        lambda loaded: loaded.param_groups[0].update(lr=settings.learning_rate)
    )

    def after_step(event: training.StepEvent) -> Any:
        if event.step % settings.target_every == 0:
            model.target.load_state_dict(model.online.state_dict())
        if event.step % settings.publish_every == 0:
            return server.publish("policy", model.online.state_dict(prefix="online."))
        return None

    loader = training.ReplayLoader(
        table,
        settings.batch_size,
        batches=settings.updates_per_epoch,
        beta=lambda updates: beta_at(settings, updates),
    )
    return training.EpochRunner(
        training.Trainer(model, optimizer, step),
        {"replay": loader},
        training.ErrorRecorder([training.Mean("Loss", "loss"), training.Mean("Value", "value")]),
        prefetch=4,
        **board.runner_options(after_step),
    )


async def train(run: recipes.Run) -> dict[str, object]:
    """Train until the goal is reached or the budget is spent, and return the result's keys."""
    settings: Settings = run.settings
    for key in "capacity", "max_env_steps":
        if getattr(settings, key) < settings.warmup_steps:
            raise recipes.InputError(f"{key} is less than warmup_steps. Raise it, or lower that.")
    # Actors and the learner wait for each other, to within eight updates.
    limiter = SamplesPerInsert(
        settings.batch_size / settings.steps_per_update,
        min_size=settings.warmup_steps,
        tolerance=8 * settings.batch_size,
    )
    with environment(settings) as env:
        table = Table(make_buffer(settings, settings.seed + run.rank), limiter=limiter)
        async with run.serve({"replay": table}) as server:
            budget, episodes = settings.max_env_steps, settings.eval_episodes
            # One game says little, so an evaluation plays them all.
            board = recipes.Scoreboard(
                run, table, env, policy, budget=budget, episodes=episodes, screen=False
            )
            actions = int(env.action_space.n)
            runner = await asyncio.to_thread(make_runner, settings, actions, table, server, board)
            return await board.train(runner)
