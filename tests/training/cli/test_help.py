"""The help is enough to use each command, and what it shows is true."""

import dataclasses
import importlib.metadata
import re
import shlex
import subprocess
import textwrap

import pytest

from tests.training.cli.command import AIONET, aionet, environment
from training._cli.choice import choose
from training._cli.dispatch import _build_parser
from training._cli.server_config import ServerConfig, TableConfig, build_tables, read_config
from training._recipes import RECIPES

PARSER = _build_parser()
COMMANDS = PARSER._subparsers._group_actions[0].choices


@pytest.mark.parametrize("parser", [PARSER, *COMMANDS.values()], ids=lambda parser: parser.prog)
def test_each_help_has_examples_and_they_parse(parser):
    examples = re.findall(r"^  (aionet [^<>\n]*)", parser.format_help(), re.MULTILINE)
    assert any(example.startswith(parser.prog) for example in examples)
    for example in examples:
        arguments = PARSER.parse_args(shlex.split(example)[1:])
        if getattr(arguments, "recipe", None) in RECIPES:
            choose(arguments.recipe, arguments.assignments)


def test_the_help_of_train_explains_every_recipe():
    assert re.findall(r"^  (\w+)  ", COMMANDS["train"].description, re.MULTILINE) == list(RECIPES)


def test_the_help_of_serve_has_a_file_that_loads_and_every_key(tmp_path):
    text, path = COMMANDS["serve"].format_help(), tmp_path / "server.toml"
    path.write_text(textwrap.dedent(re.search(r"CONFIG.toml:\n(.*?)\n\n", text, re.DOTALL)[1]))
    config = read_config(path)
    assert config.address == ServerConfig().address
    assert build_tables(config, path)["replay"].buffer.capacity == 100_000
    keys = {
        field.name for kind in (ServerConfig, TableConfig) for field in dataclasses.fields(kind)
    }
    assert keys <= set(re.findall(r"\w+", text))


def test_the_help_of_convert_slots_shows_what_it_prints():
    text = COMMANDS["convert-slots"].format_help()
    slots, raw, converted = re.search(r"--slots (\S+):\n +in: +(.*)\n +out: +(.*\n)", text).groups()
    command = [AIONET, "convert-slots", "--slots", slots]
    assert subprocess.check_output(command, input=raw, text=True, env=environment()) == converted


def test_no_arguments_show_the_help_as_wrong_usage(tmp_path):
    bare = aionet(cwd=tmp_path)
    assert (bare.returncode, bare.stderr) == (2, aionet("--help", cwd=tmp_path).stdout)


def test_version_names_the_release(tmp_path):
    run = aionet("--version", cwd=tmp_path)
    assert run.returncode == 0
    assert run.stdout == f"aionet {importlib.metadata.version('aionet-rl')}\n"


@pytest.mark.parametrize("arguments", ["--version", "serve --help", "config cartpole"])
def test_help_and_config_load_nothing_heavy(tmp_path, arguments):
    run = aionet(*arguments.split(), cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0
    assert "argparse" in imported
    assert not imported & {"torch", "gymnasium", "numpy"}
