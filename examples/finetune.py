"""Fine-tune a Hugging Face causal language model on a text file.

    pip install transformers
    python examples/finetune.py TEXT RUN_DIR [--model NAME_OR_FOLDER]

The last tenth of the text is held out, and the tuned model goes to RUN_DIR/model.
On SIGTERM the run saves its place and exits with status 143. The same command goes on from there.
"""

import argparse
import asyncio
import math
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

import training

PADDING = -100  # The label that cross_entropy leaves out.


def read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")  # Drops a BOM, and reads CRLF as LF.
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.")


def loader(tokens: list[int], length: int, batch_size: int, *, shuffle: bool) -> DataLoader[Any]:
    """Blocks overlap by one token, so that every token but the first is predicted once."""
    blocks = [torch.tensor(tokens[i : i + length + 1]) for i in range(0, len(tokens) - 1, length)]
    padded = pad_sequence(blocks, batch_first=True, padding_value=PADDING)
    return DataLoader(TensorDataset(padded), batch_size, shuffle=shuffle)


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    (blocks,) = batch
    inputs, labels = blocks[:, :-1], blocks[:, 1:]
    logits = model(inputs.clamp(min=0), attention_mask=inputs != PADDING, use_cache=False).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    # The loss is a mean over tokens, so a batch must weigh as many as it predicts.
    return {"loss": loss, "rows": (labels != PADDING).sum()}


async def main(args: argparse.Namespace) -> int:
    text = read(args.text)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, verbose=False)["input_ids"]  # No warning of its length: it is cut up.
    if len(tokens) < 20:
        sys.exit(f"{args.text} is too short: {len(tokens)} tokens, and holding some out needs 20.")
    cut = len(tokens) - len(tokens) // 10
    train = loader(tokens[:cut], args.length, args.batch_size, shuffle=True)
    valid = loader(tokens[cut:], args.length, args.batch_size, shuffle=False)

    # The model comes in eval mode. The runner switches dropout on for the training passes.
    model: Any = AutoModelForCausalLM.from_pretrained(args.model)
    model.float()  # Small updates would vanish in weights that were saved in half precision.
    if args.length > (limit := getattr(model.config, "max_position_embeddings", math.inf)):
        sys.exit(f"{args.model} reads at most {limit} tokens at once. Lower --length.")
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)  # Tied embeddings come once.
    # The schedule counts updates, not batches, and warms up over the first tenth of them.
    updates = args.epochs * math.ceil(len(train) / args.accumulate)
    trainer = training.Trainer(
        model,
        optimizer,
        step,
        scheduler=get_scheduler("linear", optimizer, updates // 10, updates),
        scheduler_every="step",
        clip_grad_norm=1.0,
        accumulate=args.accumulate,
        device=args.device,
        precision=args.precision,
    )
    recorder = training.ErrorRecorder([training.Mean("Loss", "loss")])
    runner = training.EpochRunner(
        trainer,
        {"trainset": train, "validset": valid},
        recorder,
        epochs=args.epochs,
        run_dir=args.run_dir,
        resume=True,
        checkpoint_every_steps=args.save_every,  # All that a kill -9 can lose.
        config=vars(args),
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runner.suspend)

    # A runner evaluates all its loaders, so this one spares a pass over the training text.
    before = await training.EpochRunner(trainer, {"validset": valid}, recorder, epochs=1).evaluate()
    print(f"Held-out loss before: {before['validset']['Loss']:.4f}")
    torch.manual_seed(0)
    result = await runner.run()
    if result.suspended:
        return 128 + signal.SIGTERM
    print(f"Held-out loss after: {result.history[-1]['validset_Loss']:.4f}")
    # Unlike safetensors on its own, save_pretrained knows that the embeddings are tied.
    model.save_pretrained(Path(args.run_dir, "model"))
    tokenizer.save_pretrained(Path(args.run_dir, "model"))
    return 0


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model on a text.")
    parser.add_argument("text", help="a UTF-8 text file")
    parser.add_argument("run_dir", help="a folder for the curve, the checkpoints and the model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--epochs", type=count, default=3)
    parser.add_argument("--lr", type=float, default=5e-5, help="the rate after the warm-up")
    parser.add_argument("--length", type=count, default=128, help="tokens in a block")
    parser.add_argument("--batch-size", type=count, default=2, help="blocks in a batch")
    parser.add_argument("--accumulate", type=count, default=4, help="batches in an update")
    parser.add_argument("--save-every", type=count, default=100, help="updates between checkpoints")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    try:
        sys.exit(asyncio.run(main(parser.parse_args())))
    except KeyboardInterrupt:  # The runner has said what is saved.
        sys.exit(130)
