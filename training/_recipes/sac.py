"""Soft actor-critic with a learned temperature, for vector observations and continuous actions.

`aionet new sac mine.py` copies this file, and `aionet train mine.py` runs the copy. Every actor
imports it too, so torch is imported only inside the learner's functions.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import training
from training import recipes
from training.recipes import setting

if TYPE_CHECKING:
    from rbcore.service import ReplayServer, Table

Weights = Mapping[str, Any]  # a model's state dict, of tensors or of NumPy arrays

GOALS = {"Pendulum-v1": -200.0}  # where Gymnasium names none
LOG_DEVIATIONS = (-5.0, 2.0)  # the range of the policy's noise, before the tanh


@dataclass(frozen=True)
class Settings(recipes.Settings):
    env: str = setting(
        "Pendulum-v1", 'A Gymnasium id, or "module:id" to import its module first.', fixed=True
    )
    goal: float | Literal["auto"] = setting(
        "auto", 'The mean return that ends the run; "auto" is reward_threshold, -200 on Pendulum.'
    )
    max_env_steps: int = setting(
        200_000, "The step budget, over all actors, of a run that misses the goal.", at_least=1
    )
    max_episode_steps: int | Literal["auto"] = setting(
        "auto", 'Episodes are truncated here; "auto" is the env\'s limit, or 1000.', at_least=1
    )

    capacity: int = setting(
        1_000_000, "Steps that the replay buffer holds.", at_least=1, at_most=10**9
    )
    gamma: float = setting(0.99, "The discount for each step.", above=0, at_most=1)

    hidden: tuple[int, ...] = setting(
        (256, 256),
        "Widths of each network's hidden layers.",
        at_least=1,
        at_most=16_384,
        fixed=True,
    )
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    batch_size: int = setting(256, "Rows in each update.", at_least=1, at_most=10**6)
    warmup_steps: int = setting(5000, "Random steps before the first update.", at_least=1)
    steps_per_update: int = setting(1, "Environment steps for each update.", at_least=1)
    policy_every: int = setting(2, "The policy learns in one update out of so many.", at_least=1)
    tau: float = setting(
        0.005, "How far each update moves the target towards the critics.", above=0, at_most=1
    )
    target_entropy: float | Literal["auto"] = setting(
        "auto", 'The entropy that the temperature aims for; "auto" is -1 for each action value.'
    )
    publish_every: int = setting(16, "Updates between new weights for the actors.", at_least=1)

    updates_per_epoch: int = setting(
        1000, "Updates between evaluations, checkpoints and rows of lc.csv.", at_least=1
    )
    eval_episodes: int = setting(100, "Fresh episodes that must average the goal.", at_least=1)


def environment(settings: Settings) -> recipes.Environment:
    goal = GOALS.get(settings.env, settings.goal) if settings.goal == "auto" else settings.goal
    env = recipes.Environment(
        settings.env, like="sac", goal=goal, max_steps=settings.max_episode_steps
    )
    if env.action_space.dtype.kind != "f" or not env.action_space.is_bounded():
        raise recipes.InputError(
            f"environment {settings.env!r} has the actions {env.action_space}, but this recipe "
            "needs floats between finite bounds. Wrap it, and give its action_space such bounds."
        )
    return env


# The networks. `make_model` holds their weights. Inside them, an action is a vector in [-1, 1].


def make_model(observation_size: int, actions: Any, hidden: tuple[int, ...]) -> Any:
    import torch
    from torch import nn

    model = nn.Module()
    widths = (observation_size, *hidden, 2 * actions.low.size)
    model.policy = nn.Module()
    model.policy.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
    model.policy.register_buffer("low", torch.tensor(actions.low))
    model.policy.register_buffer("high", torch.tensor(actions.high))
    # Each weight and bias holds both critics, so that one product serves the two.
    model.critics = nn.ParameterList(
        torch.empty(2, rows, outputs).uniform_(-(inputs**-0.5), inputs**-0.5)
        for inputs, outputs in itertools.pairwise((observation_size + actions.low.size, *hidden, 1))
        for rows in (inputs, 1)
    )
    model.target = copy.deepcopy(model.critics).requires_grad_(False)
    model.log_temperature = nn.Parameter(torch.tensor(0.0))
    return model


def network(weights: Weights, linear: Callable[..., Any], relu: Callable[..., Any]) -> Any:
    """Return the function from observations to the policy's mean and log deviation.

    Actors give it NumPy's operations and the learner torch's, so both run the same network.
    """
    layers = [value for key, value in weights.items() if key.startswith("policy.layers.")]
    *hidden, head = zip(layers[::2], layers[1::2], strict=True)
    size = len(head[1]) // 2

    def gaussian(features: Any) -> tuple[Any, Any]:
        for layer in hidden:
            features = relu(linear(features, *layer))
        outputs = linear(features, *head)
        return outputs[..., :size], outputs[..., size:].clip(*LOG_DEVIATIONS)

    return gaussian


def values(critics: Sequence[Any], obs: Any, action: Any) -> Any:
    """Return what each of the two critics expects of each row, with the shape (2, rows)."""
    import torch

    features = torch.cat([obs, action], dim=1).expand(2, -1, -1)
    *hidden, (head, head_bias) = zip(critics[::2], critics[1::2], strict=True)
    for weight, bias in hidden:
        features = torch.baddbmm(bias, features, weight).relu_()
    return torch.baddbmm(head_bias, features, head).squeeze(2)


def policy(weights: Weights, rng: Any = None) -> Callable[[Any], Any]:
    """Return the policy, for one observation or a batch. `load_policy` gives this.

    With a generator it explores, and without one it has no noise.
    """
    import numpy as np

    arrays = {key: np.asarray(value) for key, value in weights.items()}
    gaussian = network(arrays, lambda x, weight, bias: x @ weight.T + bias, lambda x: x.clip(min=0))
    shape = arrays["policy.layers.0.weight"].shape[1:]
    low, high = arrays["policy.low"], arrays["policy.high"]
    centre, reach = high / 2 + low / 2, high / 2 - low / 2

    def choose(observation: Any) -> Any:
        obs = np.asarray(observation, np.float32)
        if obs.shape[-1:] != shape:
            raise ValueError(
                f"the observation has shape {obs.shape}, but this policy takes {shape}."
            )
        raw, log_deviation = gaussian(obs)
        if rng is not None:
            raw = raw + np.exp(log_deviation) * rng.standard_normal(raw.shape, np.float32)
        action = centre + reach * np.tanh(raw).reshape(obs.shape[:-1] + low.shape)
        return np.asarray(action.clip(low, high), low.dtype)

    return choose


def evaluate(settings: Settings, weights: Weights, episodes: int, seed: int | None) -> Any:
    """`aionet eval` prints this."""
    with environment(settings) as env:
        return env.evaluate(policy(weights), episodes, seed)


# The actors.


async def act(actor: recipes.Actor) -> None:
    """Draw actions from the newest policy, and uniformly until the first arrives."""
    newest = None

    def choose(obs: Any) -> Any:
        return env.action_space.sample() if newest is None else newest(obs)

    with environment(actor.settings) as env:
        env.action_space.seed(int(actor.rng.integers(2**31)))
        for row in env.steps(choose, actor.rng):
            await actor.add("replay", row)
            if news := await actor.client.poll_latest("policy"):
                newest = policy(news[1], actor.rng)


# The learner.


def make_losses(model: Any, settings: Settings) -> Callable[[Any, bool], dict[str, Any]]:
    """Return the function from a batch, and whether the policy learns, to a step's outputs.

    The loss is a sum whose terms each reach only their own weights. So one optimizer serves, and
    the runner can average the gradients of several ranks.
    """
    import torch
    from torch.nn import functional

    weights = model.state_dict(keep_vars=True)  # the tensors themselves, which change in place
    gaussian = network(weights, functional.linear, torch.relu_)
    critics, target = list(model.critics), list(model.target)
    low, high = model.policy.low.flatten().double(), model.policy.high.flatten().double()
    centre, reach = high / 2 + low / 2, (high / 2 - low / 2).where(high > low, 1.0)
    aim = -len(low) if settings.target_entropy == "auto" else settings.target_entropy

    def draw(obs: Any) -> tuple[Any, Any]:
        """Return an action for each row, and minus its log density, whose mean is the entropy."""
        mean, log_deviation = gaussian(obs)
        noise = torch.randn_like(mean)
        raw = mean + log_deviation.exp() * noise
        # The slope of tanh, in a form that stays finite where tanh has rounded to 1.
        log_slope = math.log(4) - 2 * raw - 2 * functional.softplus(-2 * raw)
        surprise = (noise.square() + math.log(2 * math.pi)) / 2 + log_deviation + log_slope
        return raw.tanh(), surprise.sum(1)

    def losses(batch: Any, trains_policy: bool) -> dict[str, Any]:
        obs, next_obs = batch["obs"], batch["next_obs"]
        with torch.no_grad():
            temperature = model.log_temperature.exp()
            next_action, entropy = draw(next_obs)
            future = values(target, next_obs, next_action).amin(0) + temperature * entropy
            wanted = batch["reward"] + batch["discount"] * future
            taken = ((batch["action"].reshape(len(obs), -1) - centre) / reach).float()
        expected = values(critics, obs, taken)
        error = (expected - wanted).square().mean()
        loss = error + model.log_temperature * (entropy.mean() - aim)
        if trains_policy:
            action, surprise = draw(obs)
            worth = values([weight.detach() for weight in critics], obs, action).amin(0)
            loss = loss - (worth + temperature * surprise).mean()
        return {
            "loss": loss,
            "error": error.detach(),
            "value": expected.detach().mean(0),
            "entropy": entropy,
            "temperature": temperature,
        }

    return losses


def make_runner(
    settings: Settings,
    rank: int,
    env: recipes.Environment,
    table: Table,
    server: ReplayServer,
    board: recipes.Scoreboard,
) -> training.EpochRunner:
    import torch

    torch.set_num_threads(1)  # networks this small gain little by more, and actors need cores
    torch.manual_seed(settings.seed + rank)  # all ranks start from the weights of rank 0
    model = make_model(env.observation_space.shape[0], env.action_space, settings.hidden)
    losses = make_losses(model, settings)
    learned = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(learned, settings.learning_rate, fused=True)
    # A checkpoint brings its own rate back, but the setting may have been changed since.
    optimizer.register_load_state_dict_post_hook(
        lambda loaded: loaded.param_groups[0].update(lr=settings.learning_rate)
    )

    def step(_model: Any, batch: Any) -> dict[str, Any]:
        return losses(batch, board.updates % settings.policy_every == 0)

    def after_step(event: training.StepEvent) -> Any:
        for slow, fast in zip(model.target, model.critics, strict=True):
            slow.lerp_(fast.detach(), settings.tau)
        if event.step % settings.publish_every == 0:
            state = model.policy.state_dict(prefix="policy.")
            return server.publish("policy", {key: value.numpy() for key, value in state.items()})
        return None

    loader = training.ReplayLoader(table, settings.batch_size, batches=settings.updates_per_epoch)
    columns = {
        "Loss": "error",
        "Value": "value",
        "Entropy": "entropy",
        "Temperature": "temperature",
    }
    return training.EpochRunner(
        training.Trainer(model, optimizer, step),
        {"replay": loader},
        training.ErrorRecorder([training.Mean(*column) for column in columns.items()]),
        prefetch=4,
        **board.runner_options(after_step),
    )


async def train(run: recipes.Run) -> dict[str, object]:
    """Train until the goal is reached or the budget is spent, and return the result's keys."""
    from rbcore import TransitionBuffer
    from rbcore.service import SamplesPerInsert, Table

    settings: Settings = run.settings
    for key in "capacity", "max_env_steps":
        if getattr(settings, key) < settings.warmup_steps:
            raise recipes.InputError(f"{key} is less than warmup_steps. Raise it, or lower that.")
    with environment(settings) as env:
        buffer = TransitionBuffer(
            settings.capacity,
            gamma=settings.gamma,
            schema={"obs": ("float32", env.observation_space.shape), "action": env.action_space},
            seed=settings.seed + run.rank,
        )
        # Actors may be ahead by the warm-up, so each step after it waits for its update.
        ratio = settings.batch_size / settings.steps_per_update
        lead = max(ratio * settings.warmup_steps, 8 * settings.batch_size)
        limiter = SamplesPerInsert(ratio, min_size=settings.warmup_steps, tolerance=lead)
        table = Table(buffer, limiter=limiter)
        async with run.serve({"replay": table}) as server:
            budget, episodes = settings.max_env_steps, settings.eval_episodes
            board = recipes.Scoreboard(run, table, env, policy, budget=budget, episodes=episodes)
            # Loading torch takes seconds, in which the loop takes the actors' first rows.
            runner = await asyncio.to_thread(
                make_runner, settings, run.rank, env, table, server, board
            )
            return await board.train(runner)
