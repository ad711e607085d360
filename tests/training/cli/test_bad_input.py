"""Bad input gives one clear line, exit status 2, and leaves nothing behind."""

import shutil
import socket

import pytest

from tests.training.cli.command import ROOT, aionet, assert_refused


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tarin", ["COMMAND", "train"]),
        ("config serve", ["aionet serve --help"]),
        ("train cartpole --run r", ["unrecognized", "--run"]),
        ("train cartpol", ["unknown recipe", "'cartpole'"]),
        ("train missing.toml", ["missing.toml", "No such file"]),
        ("train cartpole --seed many", ["--seed"]),
        ("train cartpole --seed -1", ["seed must be at least 0"]),
        ("train cartpole --resume", ["--run-dir"]),
        ("train cartpole --set gama=0.9", ["'gama'", "'gamma'"]),
        ("train cartpole --set capacity=10", ["capacity", "warmup_steps"]),
        ("train cartpole --set max_env_steps=300", ["max_env_steps", "warmup_steps"]),
        ("train cartpole --set env=CartPol-v1", ["CartPol-v1", "CartPole"]),
        ("train cartpole --set env=Pendulum-v0", ["Pendulum-v1"]),
        ("train cartpole --set env=no_such_module:Env-v0", ["no_such_module"]),
        ("train cartpole --set env=Pendulum-v1", ["continuous actions", "Discrete", "train sac"]),
        ("train cartpole --set env=ALE/Pong-v5", ["aionet train atari"]),
        ("train missing.py", ["'missing.py'", "aionet new"]),
        ("new go mine.py", ["'go'", "cartpole"]),
        ("new cartpole mine", ["'mine'", ".py"]),
        ("new cartpole no/mine.py", ["'no/mine.py'", "No such"]),
        ("train cartpole --set env=FrozenLake-v1", ["Discrete(16)", "vector"]),
        ("train cartpole --set address=localhost", ["address", "tcp://"]),
        ("train cartpole --token secret", ["AIONET_TOKEN"]),
        ("train cartpole --tls-key key.pem", ["--tls-cert"]),
        ("act localhost", ["'localhost'", "tcp://"]),
        ("act unix://nobody --timeout nan", ["--timeout"]),
        ("eval nowhere", ["'nowhere' holds no run"]),
        ("eval . --episodes 0", ["--episodes"]),
    ],
)
def test_a_mistake_is_refused_in_one_line(tmp_path, arguments, words):
    assert_refused(aionet(*arguments.split(), cwd=tmp_path), *words)
    assert list(tmp_path.iterdir()) == []


def test_an_empty_settings_file_is_not_taken_for_the_defaults(tmp_path):
    (tmp_path / "mine.toml").touch()
    assert_refused(aionet("train", "mine.toml", cwd=tmp_path), "mine.toml", "no settings")


def test_a_port_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        run = aionet("train", "cartpole", "--set", f"address={address}", cwd=tmp_path)
    assert_refused(run, address, "in use")


@pytest.mark.parametrize(
    ("name", "text"),
    [("config.toml", "epochs = 3\n"), ("lc.csv", "epoch\n1\n"), ("checkpoint_3.pth", "weights")],
)
def test_a_folder_that_holds_anothers_files_is_refused_and_untouched(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_refused(aionet("train", "cartpole", "--run-dir", ".", cwd=tmp_path), "run folder")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_run_that_the_command_did_not_make_is_neither_resumed_nor_evaluated(tmp_path):
    (tmp_path / "config.toml").write_text("epochs = 3\n")
    resume = aionet("train", "cartpole", "--run-dir", ".", "--resume", cwd=tmp_path)
    assert_refused(resume, "did not make", "its script")
    assert_refused(aionet("eval", ".", cwd=tmp_path), "did not make", "model_state_dict")


def test_resuming_with_another_environment_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "dqn_run_v1", tmp_path, dirs_exist_ok=True)
    arguments = ["--run-dir", ".", "--resume", "--set", "env=CartPole-v1"]
    assert_refused(aionet("train", "cartpole", *arguments, cwd=tmp_path), "Chain-v0'")


def test_a_file_in_place_of_the_run_folder_is_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert_refused(aionet("train", "cartpole", "--run-dir", "notes", cwd=tmp_path), "'notes'")
    assert_refused(aionet("train", "cartpole", "--run-dir", "notes/a", cwd=tmp_path), "'notes/a'")


def test_control_characters_in_a_mistake_do_not_reach_the_terminal(tmp_path):
    run = aionet("train", "cartpole", "--set", "env=\x1b[2J\n[bold]", cwd=tmp_path)
    assert_refused(run, "[bold]")
    assert "\x1b" not in run.stderr
