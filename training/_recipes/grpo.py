"""GRPO from scratch: a small transformer learns to reverse digits, from rewards alone.

Generators answer prompts, a judge gives each answer its reward, and the learner trains on whole
groups of answers to one prompt. They are separate processes, which meet in one `RolloutQueue`.

`aionet new grpo mine.py` copies this file, and `aionet train mine.py` runs the copy. The judge
imports it too, so torch is imported only inside the functions that need it.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import training
from training import recipes
from training.recipes import setting

if TYPE_CHECKING:
    from rbcore.service import ReplayServer, RolloutQueue

Weights = Mapping[str, Any]  # a model's state dict


@dataclass(frozen=True)
class Settings(recipes.Settings):
    goal: float = setting(0.95, "The share of exact answers that ends the run.", at_least=0)
    max_updates: int = setting(1000, "The budget of a run that misses the goal.", at_least=1)
    shuffle_rewards: bool = setting(
        False, "A control: the judge gives rewards to the wrong answers.", fixed=True
    )

    prompts: int = setting(16, "Prompts in each update.", at_least=1, at_most=1024)
    group_size: int = setting(8, "Answers to each prompt.", at_least=2, at_most=256)
    max_lag: int = setting(
        2, "Updates that an answer's weights may be behind the learner's.", at_least=0, at_most=64
    )
    expire: float = setting(60.0, "Seconds that a group may wait for its rewards.", above=0)

    layers: int = setting(2, "The transformer's layers.", at_least=1, at_most=64, fixed=True)
    width: int = setting(64, "Their width, a multiple of 4.", at_least=4, at_most=4096, fixed=True)
    learning_rate: float = setting(1e-3, "Adam's step size.", above=0)
    clip: float = setting(0.2, "How far from 1 a token's probability ratio counts.", above=0)
    entropy: float = setting(0.02, "The weight of the bonus for entropy.", at_least=0)
    updates_per_epoch: int = setting(
        20, "Updates between evaluations, checkpoints and rows of lc.csv.", at_least=1
    )

    actors: int = setting(
        3, "The judge and the generators here; `aionet act` adds more.", at_least=1, at_most=256
    )


# The task. The prompt "__42=" has the answer "24.", and each character is a token.

ALPHABET = "0123456789_=."
STOP = ALPHABET.index(".")
SHORTEST, LONGEST = 2, 4  # digits
PROMPT_TOKENS = ANSWER_TOKENS = LONGEST + 1


def encode(digits: str) -> list[int]:
    return [ALPHABET.index(each) for each in digits.rjust(LONGEST, "_") + "="]


def decode(tokens: Sequence[int]) -> str:
    return "".join(ALPHABET[each] for each in tokens)


def reward(digits: str, answer: str) -> float:
    """The share of right positions. A reward for exact answers alone is too rare to learn from."""
    right = digits[::-1] + "."
    return sum(ours == theirs for ours, theirs in zip(right, answer, strict=False)) / len(right)


def is_held_out(digits: str) -> bool:
    return zlib.crc32(digits.encode()) % 10 == 0


def held_out() -> list[str]:
    every = (f"{n:0{size}}" for size in range(SHORTEST, LONGEST + 1) for n in range(10**size))
    return list(filter(is_held_out, every))


def draw_prompt(rng: Any) -> str:
    while True:
        digits = decode(rng.integers(10, size=rng.integers(SHORTEST, LONGEST + 1)))
        if not is_held_out(digits):
            return digits


# The model.

HEADS = 4


def make_model(layers: int, width: int) -> Any:
    from torch import nn

    model = nn.Module()
    model.tokens = nn.Embedding(len(ALPHABET), width)
    model.places = nn.Embedding(PROMPT_TOKENS + ANSWER_TOKENS, width)
    model.layers = nn.ModuleList(
        nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(layers)
    )
    model.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(ALPHABET)))
    return model


def predict(model: Any, tokens: Any) -> Any:
    """Return the log-probabilities of the next token, from the prompt's last token on."""
    from torch import nn

    length = tokens.shape[1]
    mask = nn.Transformer.generate_square_subsequent_mask(length)
    features = model.tokens(tokens) + model.places.weight[:length]
    for layer in model.layers:
        features = layer(features, mask, is_causal=True)
    return model.head(features[:, PROMPT_TOKENS - 1 :]).log_softmax(-1)


def generate(model: Any, prompts: Sequence[str], *, greedy: bool = False) -> dict[str, Any]:
    """Answer each prompt. An inference engine would take this function's place."""
    import torch

    tokens = torch.tensor([encode(digits) for digits in prompts])
    chosen = torch.zeros(len(prompts), ANSWER_TOKENS)
    with torch.no_grad():
        for place in range(ANSWER_TOKENS):
            options = predict(model, tokens)[:, -1]
            token = options.argmax(1, keepdim=True) if greedy else options.exp().multinomial(1)
            chosen[:, place] = options.gather(1, token).squeeze(1)
            tokens = torch.cat([tokens, token], 1)
    texts = ["".join(decode(row).partition(".")[:2]) for row in tokens[:, PROMPT_TOKENS:].tolist()]
    rows = list(zip(texts, tokens.numpy(), chosen.numpy(), strict=True))
    return {
        "answer": texts,
        "tokens": [row[: PROMPT_TOKENS + len(text)] for text, row, _ in rows],
        "log_probs": [row[: len(text)] for text, _, row in rows],
    }


def exact_share(model: Any, prompts: Sequence[str]) -> float:
    answers = generate(model, prompts, greedy=True)["answer"]
    return fmean(reward(*pair) == 1 for pair in zip(prompts, answers, strict=True))


def load_model(weights: Weights) -> Any:
    layers = {key.split(".")[1] for key in weights if key.startswith("layers.")}
    model = make_model(len(layers), weights["tokens.weight"].shape[1])
    model.load_state_dict(weights)
    return model


def policy(weights: Weights) -> Callable[[str], str]:
    """Return the function from digits to their greedy answer. `load_policy` gives this."""
    model = load_model(weights)

    def answer(digits: str) -> str:
        is_digits = isinstance(digits, str) and digits.isascii() and digits.isdigit()
        if not (is_digits and SHORTEST <= len(digits) <= LONGEST):
            raise ValueError(f"give {SHORTEST} to {LONGEST} digits as a str, not {digits!r}.")
        return str(generate(model, [digits], greedy=True)["answer"][0]).removesuffix(".")

    return answer


def evaluate(settings: Settings, weights: Weights, episodes: int, seed: int | None) -> Any:
    """`aionet eval` prints this. An episode is a held-out prompt, and none is asked twice."""
    import numpy as np

    prompts = np.random.default_rng(seed).permutation(held_out())[:episodes].tolist()
    return verdict(settings, exact_share(load_model(weights), prompts)) | {"episodes": len(prompts)}


def verdict(settings: Settings, exact: float) -> dict[str, object]:
    return {"exact": exact, "goal": settings.goal, "goal_reached": exact >= settings.goal}


# The actors.


async def act(actor: recipes.Actor) -> None:
    await (judge(actor) if actor.index == 0 else generator(actor))


async def generator(actor: recipes.Actor) -> None:
    import numpy as np
    import torch

    settings, client = actor.settings, actor.client
    torch.set_num_threads(1)
    model = make_model(settings.layers, settings.width)
    # With the version in its seed, one that is restarted or resumed does not repeat itself.
    version, _ = await client.latest("policy")
    rng = np.random.default_rng([int(actor.rng.integers(2**63)), version])
    torch.manual_seed(rng.integers(2**63))
    groups = math.gcd(settings.prompts, 8)  # so that no rows are left over from an update
    while True:
        # In this order: the reservation is for rows of the weights that are newest after it.
        await client.reserve("rollouts", groups * settings.group_size)
        version, _ = await client.latest("policy", into=model.state_dict())
        prompts = np.repeat([draw_prompt(rng) for _ in range(groups)], settings.group_size).tolist()
        rows = {
            "prompt": [int(f"1{digits}") for digits in prompts],  # "007" is not "07"
            "digits": prompts,
            "version": [version] * len(prompts),
        }
        await client.extend("rollouts", rows | generate(model, prompts))
        actor.steps += len(prompts)


async def judge(actor: recipes.Actor) -> None:
    settings, client = actor.settings, actor.client
    while True:
        rows = await client.take(
            "rollouts", settings.prompts * settings.group_size, missing="reward"
        )
        rewards = list(itertools.starmap(reward, zip(rows["digits"], rows["answer"], strict=True)))
        if settings.shuffle_rewards:
            actor.rng.shuffle(rewards)
        await client.update("rollouts", rows.ids, {"reward": rewards})


# The learner.


def losses(model: Any, batch: Any, settings: Settings) -> dict[str, Any]:
    """Move each answer's tokens towards it by how much it beat the others of its group."""
    import torch

    rewards = batch["reward"].view(-1, settings.group_size)  # a group's rows come together
    spread = rewards.std(1, keepdim=True) + 1e-4
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / spread).view(-1, 1)
    tokens, old = batch["tokens"].padded(STOP).long(), batch["log_probs"]
    mask = torch.arange(tokens.shape[1] - PROMPT_TOKENS) < old.lengths[:, None]
    options = predict(model, tokens[:, :-1])
    chosen = options.gather(2, tokens[:, PROMPT_TOKENS:, None]).squeeze(2)
    # Against the generator's own log-probabilities, since its weights may be older.
    ratio = (chosen - old.padded()).exp()
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    gain = torch.minimum(ratio * advantages, clipped * advantages)[mask].mean()
    entropy = -(options.exp() * options).sum(2)[mask].mean()
    loss = -gain - settings.entropy * entropy
    return {"loss": loss, "reward": rewards.mean(), "entropy": entropy.detach()}


@dataclass
class Tally:
    """The result so far, which checkpoints keep."""

    exact: float = -1.0  # the best epoch's
    exact_untrained: float = 0.0
    updates: int = 0
    max_lag: int = 0
    rows_trained: int = 0
    rows_stale: int = 0
    rows_expired: int = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


def restore(run: recipes.Run) -> tuple[Any, Tally]:
    """The generators need the model before the runner has begun, and so before it resumes."""
    import torch

    torch.set_num_threads(1)  # a model this small only loses by more, and the actors need cores
    torch.manual_seed(run.settings.seed)
    if checkpoint := run.last_checkpoint():
        return load_model(checkpoint["model_state_dict"]), Tally(**checkpoint["state"]["tally"])
    model = make_model(run.settings.layers, run.settings.width)
    return model, Tally(exact_untrained=exact_share(model, held_out()))


async def learn(
    run: recipes.Run, server: ReplayServer, queue: RolloutQueue, model: Any, tally: Tally
) -> None:
    import torch

    settings: Settings = run.settings
    before, prompts = Tally(**asdict(tally)), held_out()
    version = await server.publish("policy", model.state_dict(), version=tally.updates + 1)

    def step(model: Any, batch: Any) -> dict[str, Any]:
        return losses(model, batch, settings) | {"lag": (version - batch["version"]).float()}

    async def after_step(event: training.StepEvent) -> None:
        nonlocal version
        tally.updates = event.step
        tally.max_lag = max(tally.max_lag, int(event.outputs["lag"].max()))
        tally.rows_trained += len(event.batch.ids)
        tally.rows_stale = before.rows_stale + queue.rows_stale
        tally.rows_expired = before.rows_expired + queue.rows_expired
        version = await server.publish("policy", model.state_dict())
        if event.step >= settings.max_updates:
            event.stop()

    def after_epoch(event: training.EpochEvent) -> None:
        exact = event.row["scores_Exact"]
        tally.exact = max(tally.exact, exact)
        figures = {"exact": exact, "reward": event.row["rollouts_Reward"]}
        run.progress(event.step, settings.max_updates, figures)
        if exact >= settings.goal:
            event.stop()

    def make_runner() -> training.EpochRunner:
        optimizer = torch.optim.Adam(model.parameters(), settings.learning_rate, fused=True)
        # A checkpoint brings its own rate back, but the setting may have been changed since.
        optimizer.register_load_state_dict_post_hook(
            lambda loaded: loaded.param_groups[0].update(lr=settings.learning_rate)
        )
        rows = settings.prompts * settings.group_size
        shown = ("Loss", "Reward", "Entropy", "Lag")
        return training.EpochRunner(
            training.Trainer(model, optimizer, step, clip_grad_norm=1.0),
            {"rollouts": training.ReplayLoader(queue, rows, batches=settings.updates_per_epoch)},
            training.ErrorRecorder([training.Mean(name, name.lower()) for name in shown]),
            epochs=sys.maxsize,  # the goal or the budget stops it
            scores={"Exact": lambda model: exact_share(model, prompts)},
            best=("scores", "Exact"),
            maximize=True,
            state={"tally": tally},
            after_step=after_step,
            after_epoch=after_epoch,
            **run.runner_options,
        )

    await run.train(await asyncio.to_thread(make_runner))


async def train(run: recipes.Run) -> dict[str, object]:
    """Train until the goal is reached or the budget is spent, and return the result's keys."""
    from rbcore.service import RolloutQueue

    settings: Settings = run.settings
    if run.ranks > 1:
        raise recipes.InputError("this recipe has one learner. Start it without torchrun.")
    if settings.width % HEADS:
        raise recipes.InputError(f"width must be a multiple of {HEADS}, not {settings.width}.")
    rows = settings.prompts * settings.group_size
    queue = RolloutQueue(
        (settings.max_lag + 4) * rows,  # `reserve` holds the generators back well before this
        schema={
            "prompt": "int64",
            "version": "int64",
            "digits": str,
            "answer": str,
            "tokens": ("int32", (None,)),  # the prompt's and the answer's
            "log_probs": ("float32", (None,)),  # the answer's alone
            "reward": "float32",
        },
        group_by="prompt",
        group_size=settings.group_size,
        late=["reward"],
        weights="policy",
        max_lag=settings.max_lag,
        rows_per_version=rows,
        expire=settings.expire,
    )
    async with run.serve({"rollouts": queue}, needs_all_actors=True) as server:
        model, tally = await asyncio.to_thread(restore, run)
        is_spent = tally.exact >= 0 and tally.updates >= settings.max_updates
        if tally.exact < settings.goal and not is_spent:
            await learn(run, server, queue, model, tally)
    return verdict(settings, tally.exact) | asdict(tally) | {"run_dir": str(run.folder)}
