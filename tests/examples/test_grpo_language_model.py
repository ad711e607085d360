import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

import rbcore

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo_language_model.py"
WORDS = ["<end>", "<other>", "+", "naïve", *map(str, range(10))]


@pytest.fixture
def tiny():
    """A Llama with tied embeddings, as the default model has, and its tokenizer."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<other>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{{ messages[0].content }} :"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval(), tokenizer


def test_at_lag_0_the_generator_has_the_learners_weights_and_the_reference_keeps_its_own(
    tiny, tmp_path
):
    for part in tiny:
        part.save_pretrained(tmp_path / "tiny")
    options = ["--model=tiny", "--save=trained", "--max-lag=0", "--lr=0.01", "--device=cpu"]
    ended = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, *options],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    lines = list(map(json.loads, ended.stdout.splitlines()))
    assert [(line["update"], line["lag"]) for line in lines] == [(1, 0), (2, 0), (3, 0)]
    assert max(line["logprob_gap"] for line in lines) < 1e-3
    assert lines[0]["kl"] < 1e-6 < 1e-4 < lines[2]["kl"]
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert not torch.equal(trained.lm_head.weight, tiny[0].lm_head.weight)


def test_an_update_favours_the_best_reply_and_old_weights_then_show_as_a_gap(tiny):
    example, (model, tokenizer) = runpy.run_path(str(EXAMPLE)), tiny
    rows = example["complete"](model, tokenizer, "1 + 2", 8, 12)
    assert len(set(map(len, rows["tokens"]))) > 1
    rows |= {"prompt": [12] * 8, "version": [1] * 8, "reference_logprobs": rows["logprobs"]}
    buffer = rbcore.ReplayBuffer(8, schema=example["SCHEMA"])
    buffer.extend(rows | {"reward": np.arange(8) == 5})
    batch, optimizer = buffer.get(buffer.ids()), torch.optim.SGD(model.parameters(), 0.01)

    assert example["update"](model, optimizer, batch, 8)["logprob_gap"] < 1e-5
    assert example["score"](model, batch, range(5, 6))[0].sum() > sum(rows["logprobs"][5])
    assert example["update"](model, optimizer, batch, 8)["logprob_gap"] > 1e-3
