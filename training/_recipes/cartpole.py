"""Double dueling DQN on n-step returns, for vector observations and discrete actions.

`aionet new cartpole mine.py` copies this file, and `aionet train mine.py` runs the copy. Every
actor imports it too, so torch is imported only inside the learner's functions.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import training
from training import recipes
from training.recipes import setting

if TYPE_CHECKING:
    from rbcore.service import ReplayServer, Table

Weights = Mapping[str, Any]  # a model's state dict, of tensors or of NumPy arrays


@dataclass(frozen=True)
class Settings(recipes.Settings):
    env: str = setting(
        "CartPole-v1", 'A Gymnasium id, or "module:id" to import its module first.', fixed=True
    )
    goal: float | Literal["auto"] = setting(
        "auto", 'The mean return that ends the run; "auto" is the env\'s reward_threshold.'
    )
    max_env_steps: int = setting(
        200_000, "The step budget, over all actors, of a run that misses the goal.", at_least=1
    )
    max_episode_steps: int | Literal["auto"] = setting(
        "auto", 'Episodes are truncated here; "auto" is the env\'s limit, or 1000.', at_least=1
    )
    epsilon_steps: int = setting(
        2000, "An actor's chance of a random action falls from 1 over this many steps.", at_least=1
    )
    epsilon_final: float = setting(0.05, "Where that chance ends.", at_least=0, at_most=1)

    capacity: int = setting(
        200_000, "Steps that the replay buffer holds.", at_least=1, at_most=10**9
    )
    n_step: int = setting(5, "Rewards summed before bootstrapping.", at_least=1, at_most=10**6)
    gamma: float = setting(0.997, "The discount for each step.", above=0, at_most=1)

    hidden: tuple[int, ...] = setting(
        (64, 64), "Widths of the hidden layers.", at_least=1, at_most=16_384, fixed=True
    )
    reward_scale: float = setting(
        0.1, "Rewards are multiplied by this for learning.", above=0, fixed=True
    )
    learning_rate: float = setting(2e-3, "Adam's step size.", above=0)
    batch_size: int = setting(128, "Rows in each update.", at_least=1, at_most=10**6)
    warmup_steps: int = setting(512, "Steps gathered before the first update.", at_least=1)
    steps_per_update: int = setting(8, "Environment steps for each update.", at_least=1)
    target_every: int = setting(16, "Updates between copies to the target network.", at_least=1)
    publish_every: int = setting(8, "Updates between new weights for the actors.", at_least=1)

    updates_per_epoch: int = setting(
        64, "Updates between evaluations, checkpoints and rows of lc.csv.", at_least=1
    )
    eval_episodes: int = setting(100, "Fresh episodes that must average the goal.", at_least=1)


def environment(settings: Settings) -> recipes.Environment:
    return recipes.Environment(
        settings.env, like="cartpole", goal=settings.goal, max_steps=settings.max_episode_steps
    )


# The network. `make_model` holds its weights, and `network` is its forward pass.


def make_model(observation_size: int, actions: Any, hidden: tuple[int, ...]) -> Any:
    import torch
    from torch import nn

    widths = (observation_size, *hidden, 1 + int(actions.n))
    online = nn.Module()
    online.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
    online.register_buffer("obs_count", torch.tensor(0))
    online.register_buffer("obs_mean", torch.zeros(observation_size))
    online.register_buffer("obs_variance", torch.zeros(observation_size))
    online.register_buffer("obs_deviation", torch.ones(observation_size))
    online.register_buffer("first_action", torch.tensor(int(actions.start)))
    model = nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})
    model.register_buffer("lowest_value", torch.tensor(0.0))
    model.register_buffer("highest_value", torch.tensor(0.0))
    return model


def network(weights: Weights, name: str) -> Callable[[Any], Any]:
    """Return the function from observations to each action's value, "online" or "target".

    It uses only what NumPy and torch have in common, so actors and the learner run the same code.
    """
    mean, deviation = weights[f"{name}.obs_mean"], weights[f"{name}.obs_deviation"]
    layers = [value for key, value in weights.items() if key.startswith(f"{name}.layers.")]
    *hidden, (head, head_bias) = zip(layers[::2], layers[1::2], strict=True)

    def values(obs: Any) -> Any:
        # A feature that had hardly varied yet would otherwise swamp the network when it does.
        features = ((obs - mean) / deviation).clip(-10, 10)
        for weight, bias in hidden:
            features = (features @ weight.T + bias).clip(min=0)
        outputs = features @ head.T + head_bias
        advantages = outputs[..., 1:]
        return outputs[..., :1] + advantages - advantages.mean(-1, keepdims=True)

    return values


def policy(weights: Weights) -> Callable[[Any], Any]:
    """Return the greedy policy, for one observation or a batch. `load_policy` gives this."""
    import numpy as np

    arrays = {key: np.asarray(value) for key, value in weights.items()}
    values, shape = network(arrays, "online"), arrays["online.obs_mean"].shape
    first_action = int(arrays["online.first_action"])

    def best_action(observation: Any) -> Any:
        obs = np.asarray(observation, np.float32)
        if obs.shape[-1:] != shape:
            raise ValueError(
                f"the observation has shape {obs.shape}, but this policy takes {shape}."
            )
        return (values(obs).argmax(-1) + first_action).tolist()

    return best_action


def evaluate(settings: Settings, weights: Weights, episodes: int, seed: int | None) -> Any:
    """`aionet eval` prints this."""
    with environment(settings) as env:
        return env.evaluate(policy(weights), episodes, seed)


# The actors.


async def act(actor: recipes.Actor) -> None:
    """Be epsilon-greedy with the newest weights, and wholly random until the first arrive."""
    settings, greedy = actor.settings, None

    def choose(obs: Any) -> Any:
        fallen = min(1.0, actor.steps / settings.epsilon_steps)
        if greedy is None or actor.rng.random() < 1 - fallen * (1 - settings.epsilon_final):
            return int(env.action_space.start + actor.rng.integers(env.action_space.n))
        return greedy(obs)

    with environment(settings) as env:
        for row in env.steps(choose, actor.rng):
            await actor.add("replay", row)
            if news := await actor.client.poll_latest("policy"):
                greedy = policy(news[1])


# The learner.


def make_losses(model: Any, reward_scale: float) -> Callable[[Any], dict[str, Any]]:
    """Return the function from a batch to its loss, and its values in the environment's units."""
    import torch

    weights = model.state_dict(keep_vars=True)  # the tensors themselves, which change in place
    online, target = network(weights, "online"), network(weights, "target")

    def losses(batch: Any) -> dict[str, Any]:
        reward, discount = reward_scale * batch["reward"], batch["discount"]
        with torch.no_grad():
            best = online(batch["next_obs"]).argmax(dim=1, keepdim=True)
            future = target(batch["next_obs"]).gather(1, best).squeeze(1)
            # No state is worth more than the best row seen, repeated for ever, or less than the
            # worst. Unchecked, bootstrapping runs far past those bounds when rewards say little.
            lowest, highest = torch.aminmax(reward / (1 - discount).clamp(min=1e-9))
            bounds = model.lowest_value.clamp_(max=lowest), model.highest_value.clamp_(min=highest)
            wanted = reward + discount * future.clamp(*bounds)
        taken = (batch["action"] - weights["online.first_action"]).unsqueeze(1)
        values = online(batch["obs"]).gather(1, taken).squeeze(1)
        loss = torch.nn.functional.mse_loss(values, wanted)
        return {"loss": loss, "value": values.detach() / reward_scale}

    return losses


def observe(online: Any, obs: Any) -> None:
    """Fold new observations into the mean and deviation of all so far."""
    online.obs_count += len(obs)
    share = len(obs) / int(online.obs_count)
    variance, shift = obs.double().var(0, correction=0), obs.double().mean(0) - online.obs_mean
    online.obs_mean += share * shift
    online.obs_variance += share * (variance + (1 - share) * shift**2 - online.obs_variance)
    deviation = online.obs_variance.sqrt()
    # A feature that has not varied beyond rounding has no scale to learn.
    online.obs_deviation.copy_(deviation.where(deviation > 1e-6 * online.obs_mean.abs(), 1.0))


def make_runner(
    settings: Settings,
    env: recipes.Environment,
    table: Table,
    server: ReplayServer,
    board: recipes.Scoreboard,
) -> training.EpochRunner:
    import torch

    torch.set_num_threads(1)  # networks this small only lose by more, and actors need cores
    torch.manual_seed(settings.seed)
    model = make_model(env.observation_space.shape[0], env.action_space, settings.hidden)
    losses = make_losses(model, settings.reward_scale)
    optimizer = torch.optim.Adam(model.online.parameters(), settings.learning_rate, fused=True)
    # A checkpoint brings its own rate back, but the setting may have been changed since.
    optimizer.register_load_state_dict_post_hook(
        lambda loaded: loaded.param_groups[0].update(lr=settings.learning_rate)
    )

    def step(model: Any, batch: Any) -> dict[str, Any]:
        if not board.updates:
            observe(model.online, batch["obs"])
            model.target.load_state_dict(model.online.state_dict())
        outputs = losses(batch)
        # Within the step, because the runner then gives every rank the buffers of rank 0.
        if (board.updates + 1) % settings.target_every == 0:
            observe(model.online, batch["obs"])
        return outputs

    def after_step(event: training.StepEvent) -> Any:
        if event.step % settings.target_every == 0:
            model.target.load_state_dict(model.online.state_dict())
        if event.step % settings.publish_every == 0:
            state = model.online.state_dict(prefix="online.")
            return server.publish("policy", {key: value.numpy() for key, value in state.items()})
        return None

    loader = training.ReplayLoader(table, settings.batch_size, batches=settings.updates_per_epoch)
    return training.EpochRunner(
        training.Trainer(model, optimizer, step),
        {"replay": loader},
        training.ErrorRecorder([training.Mean("Loss", "loss"), training.Mean("Value", "value")]),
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
            n_step=settings.n_step,
            gamma=settings.gamma,
            schema={"obs": ("float32", env.observation_space.shape), "action": "int64"},
            seed=settings.seed + run.rank,
        )
        # Actors and the learner wait for each other, to within eight updates.
        limiter = SamplesPerInsert(
            settings.batch_size / settings.steps_per_update,
            min_size=settings.warmup_steps,
            tolerance=8 * settings.batch_size,
        )
        table = Table(buffer, limiter=limiter)
        async with run.serve({"replay": table}) as server:
            board = recipes.Scoreboard(
                run,
                table,
                env,
                policy,
                budget=settings.max_env_steps,
                episodes=settings.eval_episodes,
            )
            # Loading torch takes seconds, in which the loop takes the actors' first rows.
            runner = await asyncio.to_thread(make_runner, settings, env, table, server, board)
            return await board.train(runner)
