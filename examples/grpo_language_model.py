"""GRPO on a Hugging Face causal language model, which is rewarded for brief and right sums.

    pip install transformers
    python examples/grpo_language_model.py [--model NAME_OR_FOLDER] [--updates 3] [--save FOLDER]

A generator, a judge, a reference model and the learner each have a process, and meet at one queue.
The judge and the reference model each fill in a late field. Each update prints one line of JSON.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import training
from rbcore.service import BlockingReplayClient, ReplayServer, RolloutQueue, ServerFinished

CLIP, KL_WEIGHT = 0.2, 0.04
# A model's own settings may reshape the distribution, and the learner would then score another.
PLAIN_SAMPLING = {
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
}
SCHEMA = {
    "prompt": "int64",  # The two digits to add, as one number.
    "version": "int64",
    "tokens": ("int32", (None,)),  # The prompt and the reply.
    "text": str,  # The rest are of the reply alone.
    "logprobs": ("float32", (None,)),
    "reward": "float32",
    "reference_logprobs": ("float32", (None,)),
}


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model stays in eval mode and float32, so that every process computes the same."""
    from transformers import AutoModelForCausalLM, AutoTokenizer  # Slow, and the judge needs none.

    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return model.to(args.device), AutoTokenizer.from_pretrained(args.model)


def complete(model: Any, tokenizer: Any, question: str, count: int, limit: int) -> dict[str, Any]:
    """Return the columns of `count` replies. An inference engine would take this one's place."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(question, add_special_tokens=not tokenizer.chat_template)
    inputs = torch.tensor([prompt] * count, device=model.device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=limit,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        return_dict_in_generate=True,
        output_scores=True,
        **PLAIN_SAMPLING,
    )
    logprobs = model.compute_transition_scores(
        output.sequences, output.scores, normalize_logits=True
    )
    replies = output.sequences[:, len(prompt) :].tolist()
    for reply in replies:
        if tokenizer.eos_token_id in reply:
            del reply[reply.index(tokenizer.eos_token_id) + 1 :]
    return {
        "tokens": [prompt + reply for reply in replies],
        "text": tokenizer.batch_decode(replies, skip_special_tokens=True),
        "logprobs": [row[: len(reply)].cpu() for row, reply in zip(logprobs, replies, strict=True)],
    }


def score(model: Any, batch: Mapping[str, Any], rows: range) -> list[Tensor]:
    """Return the log-probability that `model` gives to each token of these rows' replies."""
    sequences = [torch.tensor(batch["tokens"][row], dtype=torch.int64) for row in rows]
    # Padding comes last, where a causal model needs no mask for it.
    tokens = pad_sequence(sequences, batch_first=True).to(model.device)
    logits = model(tokens[:, :-1], use_cache=False).logits
    scores = []
    for place, row in enumerate(rows):
        end, length = len(sequences[place]), len(batch["logprobs"][row])
        choices = logits[place, end - length - 1 : end - 1].log_softmax(-1)
        scores.append(choices.gather(1, tokens[place, end - length : end, None])[:, 0].cpu())
    return scores


def generate(index: int, address: str, args: argparse.Namespace) -> None:
    (model, tokenizer), size = load(args), args.group_size
    with contextlib.suppress(ServerFinished), BlockingReplayClient(address) as client:
        while True:
            client.reserve("rollouts", size)
            version, _ = client.latest("policy", into=model.state_dict())
            prompt = random.randrange(100)
            question = f"What is {prompt // 10} + {prompt % 10}? Reply with just the number."
            replies = complete(model, tokenizer, question, size, args.reply_tokens)
            labels = {"prompt": [prompt] * size, "version": [version] * size}
            client.extend("rollouts", labels | replies)  # Without the late fields.


def reward(prompt: int, text: str) -> float:
    is_right = re.findall(r"\d+", text)[-1:] == [str(prompt // 10 + prompt % 10)]
    return is_right - 0.01 * len(text)


def judge(index: int, address: str, args: argparse.Namespace) -> None:
    with contextlib.suppress(ServerFinished), BlockingReplayClient(address) as client:
        while True:
            todo = client.take("rollouts", args.group_size, missing="reward")
            rewards = list(map(reward, todo["prompt"], todo["text"]))
            client.update("rollouts", todo.ids, {"reward": rewards})


def refer(index: int, address: str, args: argparse.Namespace) -> None:
    model = load(args)[0].requires_grad_(False)  # It never takes new weights.
    with contextlib.suppress(ServerFinished), BlockingReplayClient(address) as client:
        while True:
            todo = client.take("rollouts", args.group_size, missing="reference_logprobs")
            scores = score(model, todo, range(len(todo.ids)))
            client.update("rollouts", todo.ids, {"reference_logprobs": scores})


def update(model: Any, optimizer: Any, batch: Mapping[str, Any], size: int) -> dict[str, float]:
    """Take one step. Each group's rows lie together, and make one backward pass."""
    rewards = torch.tensor(batch["reward"]).view(-1, size)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    tokens, gap, divergence = len(batch["logprobs"].values), 0.0, 0.0
    for group, advantage in enumerate(advantages):
        rows = range(group * size, (group + 1) * size)
        scores = score(model, batch, rows)
        new = torch.cat(scores)
        old, reference = (
            torch.cat([torch.tensor(batch[field][row]) for row in rows])
            for field in ("logprobs", "reference_logprobs")
        )
        each = advantage.repeat_interleave(torch.tensor([len(row) for row in scores]))
        ratio = (new - old).exp()
        gain = torch.min(ratio * each, ratio.clamp(1 - CLIP, 1 + CLIP) * each)
        kl = (reference - new).expm1() - (reference - new)
        ((KL_WEIGHT * kl - gain).sum() / tokens).backward()
        gap, divergence = max(gap, (new - old).abs().max().item()), divergence + kl.sum().item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    # At lag 0 the gap is rounding. More means that the generator and the learner disagree.
    return {"reward": rewards.mean().item(), "kl": divergence / tokens, "logprob_gap": gap}


async def learn(
    server: ReplayServer, queue: RolloutQueue, model: Any, args: argparse.Namespace
) -> None:
    optimizer = torch.optim.Adam(model.parameters(), args.lr, fused=True)
    version = await server.publish("policy", model.state_dict())
    for number in range(1, args.updates + 1):
        batch = await queue.take(args.prompts * args.group_size)
        line = {"update": number, "lag": version - int(batch["version"].min())}
        # On a thread, because the server shares this loop.
        figures = await asyncio.to_thread(update, model, optimizer, batch, args.group_size)
        version = await server.publish("policy", model.state_dict())
        await queue.ack(batch.ids)
        print(json.dumps(line | figures | {"reply": batch["text"][0]}), flush=True)


async def main(args: argparse.Namespace) -> None:
    model, tokenizer = load(args)  # First, so that only one process downloads it.
    rows = args.prompts * args.group_size
    queue = RolloutQueue(
        rows * (args.max_lag + 2),
        schema=SCHEMA,
        group_by="prompt",
        group_size=args.group_size,
        late=["reward", "reference_logprobs"],
        weights="policy",
        max_lag=args.max_lag,
        rows_per_version=rows,
        expire=1800,
    )
    async with ReplayServer("tcp://127.0.0.1:0", {"rollouts": queue}) as server:
        shared = (server.address, args)
        # A block for each role, so that the run fails once any role has nobody left.
        async with (
            training.Actors(generate, 1, args=shared, name="generator") as generators,
            training.Actors(judge, 1, args=shared, name="judge") as judges,
            training.Actors(refer, 1, args=shared, name="reference") as references,
        ):
            learning = learn(server, queue, model, args)
            await generators.supervise(judges.supervise(references.supervise(learning)))
            await server.finish()
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a causal language model with GRPO.")
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--updates", type=int, default=3)
    add("--prompts", type=int, default=2, help="groups in an update")
    add("--group-size", type=int, default=4, help="replies to each prompt")
    add("--reply-tokens", type=int, default=12, help="the most tokens in a reply")
    add("--max-lag", type=int, default=1, help="0 makes it synchronous")
    add("--lr", type=float, default=3e-6)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--save", metavar="FOLDER", help="where the trained model goes")
    options = parser.parse_args()
    if options.group_size < 2 or min(options.prompts, options.reply_tokens) < 1:
        parser.error("--group-size must be at least 2, and --prompts and --reply-tokens at least 1")
    asyncio.run(main(options))
