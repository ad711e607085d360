import argparse
import functools
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tests.training.line import read_curve

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
PHRASES = [["the cat", "a dog", "my old bird"], ["sees", "runs from"], ["you .", "the rain ."]]
WORDS = sorted({word for phrases in PHRASES for phrase in phrases for word in phrase.split()})
EPOCHS, LENGTH, BATCH, ACCUMULATE, LR = 3, 16, 3, 4, 0.003


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A text, and a folder with a tiny GPT-2 that has dropout and tied embeddings."""
    folder = tmp_path_factory.mktemp("inputs")
    choose = random.Random(0).choice
    text = "".join(" ".join(map(choose, PHRASES)) + "\n" for _ in range(1000))
    (folder / "text.txt").write_text(text)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    sizes = {"n_positions": LENGTH + 1, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    return SimpleNamespace(text=folder / "text.txt", model=folder / "model")


def start(inputs, run_dir):
    options = f"--epochs={EPOCHS} --length={LENGTH} --batch-size={BATCH} --lr={LR} --device=cpu"
    options += f" --accumulate={ACCUMULATE} --save-every=5"
    command = [sys.executable, "-W", "error", EXAMPLE, inputs.text, run_dir]
    return subprocess.Popen(
        [*command, "--model", inputs.model, *options.split()],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    output, _ = process.communicate()
    assert process.returncode == status, output
    return output


def losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def weights(run_dir):
    return AutoModelForCausalLM.from_pretrained(run_dir / "model").state_dict()


@pytest.fixture(scope="module")
def unbroken(inputs, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    return SimpleNamespace(run_dir=run_dir, output=finish(start(inputs, run_dir)))


def plain_loop(inputs):
    """Return the model and its held-out loss. Losses are summed, then divided by the tokens."""
    tokens = torch.tensor([WORDS.index(word) for word in inputs.text.read_text().split()])
    held = len(tokens) // 10
    model = GPT2LMHeadModel.from_pretrained(inputs.model)

    def batches(part, shuffle):
        blocks = list(zip(part[:-1].split(LENGTH), part[1:].split(LENGTH), strict=True))
        assert len(blocks[-1][0]) < LENGTH  # So that weighing by blocks would be wrong.
        return DataLoader(blocks, BATCH, shuffle=shuffle, collate_fn=list)

    def mean_loss(group):
        total = count = 0
        for batch in group:
            x = torch.stack([torch.nn.functional.pad(x, (0, LENGTH - len(x))) for x, _ in batch])
            for scores, (_, y) in zip(model(x).logits.log_softmax(-1), batch, strict=True):
                total, count = total - scores[range(len(y)), y].sum(), count + len(y)
        return total / count

    train, valid = batches(tokens[:-held], True), batches(tokens[-held:], False)
    assert len(train) % ACCUMULATE  # Each epoch ends in a short group.
    firsts = range(0, len(train), ACCUMULATE)
    update, updates = 0, EPOCHS * len(firsts)
    warm = updates // 10
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(0)
    for _ in range(EPOCHS):
        model.train()
        shuffled = list(train)
        for first in firsts:
            factor = min(update / warm, (updates - update) / (updates - warm))
            optimizer.param_groups[0]["lr"] = LR * factor
            optimizer.zero_grad()
            mean_loss(shuffled[first : first + ACCUMULATE]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            update += 1
        model.eval()
        with torch.no_grad():
            loss = mean_loss(valid).item()
    return model, loss


def test_the_held_out_loss_falls(unbroken):
    before, after = losses(unbroken.output)
    assert after < 0.75 * before


def test_the_example_equals_a_plain_loop(inputs, unbroken, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # The steps are too small to share.
    model, loss = plain_loop(inputs)
    torch.testing.assert_close(weights(unbroken.run_dir), model.state_dict(), rtol=0, atol=1e-4)
    assert float(read_curve(unbroken.run_dir)[-1]["validset_Loss"]) == pytest.approx(loss, abs=1e-5)


def is_within_an_epoch(checkpoint):
    return checkpoint.exists() and torch.load(checkpoint)["format"] == 2


@pytest.mark.long
def test_after_sigterm_the_same_command_ends_like_an_unbroken_run(inputs, unbroken, tmp_path):
    with start(inputs, tmp_path) as process:
        while process.poll() is None and not is_within_an_epoch(tmp_path / "checkpoint_last.pth"):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        output = finish(process, status=143)
    assert re.search(r"suspended after step [1-9]", output)
    assert not (tmp_path / "model").exists()

    output = finish(start(inputs, tmp_path))
    assert "resuming" in output
    assert losses(output) == losses(unbroken.output)
    assert read_curve(tmp_path) == read_curve(unbroken.run_dir)
    torch.testing.assert_close(weights(tmp_path), weights(unbroken.run_dir), rtol=0, atol=0)


def test_a_bom_and_crlf_change_nothing(tmp_path):
    (tmp_path / "text.txt").write_bytes("\ufeffcafé\r\nnoir\r\n".encode())
    assert runpy.run_path(str(EXAMPLE))["read"](tmp_path / "text.txt") == "café\nnoir\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("café noir".encode("cp1252"), "not UTF-8 .* at byte 3"),
        (b"", "too short: 0 tokens"),
        (b"the cat sees you .", "too short: 5 tokens"),
    ],
)
async def test_a_bad_text_is_refused_with_its_cause(inputs, tmp_path, content, cause):
    text = tmp_path / "text.txt"
    if content is not None:
        text.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"text\.txt.*{cause}"):
        await runpy.run_path(str(EXAMPLE))["main"](
            argparse.Namespace(text=text, model=inputs.model)
        )
