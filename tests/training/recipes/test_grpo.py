import signal

import numpy as np
import pytest
import torch

import rbcore
import training
from tests.training.cli.command import (
    aionet,
    assert_refused,
    epochs_in,
    interrupt,
    result_line,
    sets,
    started,
)
from tests.waiting import PATIENCE, wait_until
from training._recipes import grpo


def test_it_learns_to_reverse_digits_that_it_has_never_seen(tmp_path, command):
    result = command("train", "grpo", "--run-dir", tmp_path)
    assert result["exact_untrained"] < 0.01 < 0.95 <= result["exact"]
    assert result["max_lag"] <= 2
    assert result["rows_trained"] == 128 * result["updates"]
    assert result["rows_stale"] + result["rows_expired"] < 0.05 * result["rows_trained"]

    policy, prompts = training.load_policy(tmp_path), grpo.held_out()
    assert np.mean([policy(digits) == digits[::-1] for digits in prompts[::10]]) > 0.85
    with pytest.raises(ValueError, match="2 to 4 digits"):
        policy(123)
    scored = command("eval", tmp_path, "--episodes", 10**6)
    assert (scored["exact"], scored["episodes"]) == (result["exact"], len(prompts))


def test_a_suspended_run_resumes_and_a_guest_generates(tmp_path):
    train = ["train", "grpo", "--run-dir", "run"]
    small = sets(actors=2, width=16, layers=1, prompts=3, max_lag=0, updates_per_epoch=7)
    with started(*train, *small, *sets(max_updates=10**6, goal=2), cwd=tmp_path) as process:
        wait_until(lambda: epochs_in(tmp_path / "run"))
        interrupt(process, signal.SIGTERM)
    saved = torch.load(tmp_path / "run/checkpoint_last.pth")["state"]["tally"]

    updates = saved["updates"] + 5
    changes = sets(actors=1, address="unix://socket", max_updates=updates)
    with started(*train, "--resume", *changes, cwd=tmp_path) as process:
        guest = aionet("act", "unix://socket", "--timeout", PATIENCE, cwd=tmp_path)
        result = result_line(process.communicate()[0])
    assert (guest.returncode, process.returncode) == (0, 1), guest.stderr
    assert result_line(guest.stdout)["env_steps"] >= 5 * 24
    assert (result["updates"], result["rows_trained"]) == (updates, updates * 24)
    assert (result["max_lag"], result["exact_untrained"]) == (0, saved["exact_untrained"])


@pytest.mark.long
def test_a_copy_whose_judge_fails_ends_with_the_users_traceback(tmp_path):
    assert aionet("new", "grpo", "mine.py", cwd=tmp_path).returncode == 0
    text = (tmp_path / "mine.py").read_text()
    (tmp_path / "mine.py").write_text(text.replace('rows["answer"]', 'rows["anwser"]'))
    run = aionet("train", "mine.py", *sets(actors=2), cwd=tmp_path)
    assert run.returncode == 1
    assert "actor-0 failed with KeyError, and the run cannot go on without it" in run.stderr
    assert "in judge" in run.stderr


def test_the_loss_uses_the_generators_log_probabilities_of_the_answers_alone():
    torch.manual_seed(0)
    model, settings = grpo.make_model(1, 16), grpo.Settings(group_size=4, entropy=0)
    rows = grpo.generate(model, ["12"] * 4 + ["3456"] * 4)
    lengths = torch.tensor([len(answer) for answer in rows["answer"]])
    assert len(set(lengths.tolist())) > 1
    rewards = torch.tensor([0, 0, 0, 1, 0.5, 0.5, 0.5, 0.5])
    advantages = torch.tensor([-0.5, -0.5, -0.5, 1.5, 0, 0, 0, 0])

    def ragged(values):
        offsets = np.cumsum([0, *map(len, values)])
        return rbcore.Ragged(torch.tensor(np.concatenate(values)), torch.tensor(offsets))

    for ratio, gains in (1, advantages), (2, torch.minimum(2 * advantages, 1.2 * advantages)):
        old = ragged([each - np.log(ratio) for each in rows["log_probs"]])
        batch = {"tokens": ragged(rows["tokens"]), "log_probs": old, "reward": rewards}
        wanted = -float((gains * lengths).sum() / lengths.sum())
        assert grpo.losses(model, batch, settings)["loss"].item() == pytest.approx(wanted, abs=1e-3)


def test_no_held_out_prompt_is_trained_on_and_only_a_right_answer_has_the_full_reward():
    rng, held_out = np.random.default_rng(0), set(grpo.held_out())
    assert 1000 < len(held_out) < 1250
    assert not held_out & {grpo.draw_prompt(rng) for _ in range(2000)}
    answers = ["321.", "321", "3210.", "32.", "."]
    assert [grpo.reward("123", answer) for answer in answers] == [1, 0.75, 0.75, 0.5, 0]


def test_what_it_cannot_do_is_refused(tmp_path):
    assert_refused(aionet("train", "grpo", *sets(width=30), cwd=tmp_path), "multiple of 4")
    assert_refused(aionet("train", "grpo", *sets(actors=0), cwd=tmp_path), "actors", "at least 1")
