"""`aionet train`"""

import argparse
import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from training._cli import interrupts
from training._cli.choice import (
    CONFIG_FILE,
    Choice,
    add_recipe_arguments,
    choose_with_ranks,
    load_copy,
    stored_choice,
)
from training._cli.options import add_token_option, read_token, server_context
from training._cli.output import print_result
from training._errors import InputError
from training._recipes import load_recipe
from training._recipes.ranks import Place
from training._recipes.recipe import Outcome, RecipeRun, Security
from training._recipes.recipe_file import FileRecipe

# Ctrl-C must end the process within two seconds. Checkpoints are written atomically, so cutting
# the tidying short loses none.
_GRACE_SECONDS = 1.5

_RUNS = Path("runs")

SUMMARY = "train with a recipe until it reaches its goal or spends its budget"
DESCRIPTION = """\
Train with a recipe until it reaches its goal or spends its budget. Progress
goes to standard error, and the result to standard output, as one line of JSON.
After Ctrl-C, --resume goes on from the last checkpoint. SIGTERM writes one first.

recipes:
  cartpole  DQN, fed by actor processes, for any Gymnasium environment with
            vector observations and discrete actions. Needs nothing more.
  atari     Convolutional DQN with prioritized replay, for the games of ale-py.
            Needs the atari extra, and about 2 GB of memory for its buffer.
  sac       Soft actor-critic, for any Gymnasium environment with vector
            observations and continuous actions. Needs nothing more.
  grpo      A small language model that learns to reverse digits from rewards,
            fed by generators and a judge. Needs nothing more.
  go        AlphaZero-style self-play on a 5x5 board, or training on a folder
            of SGF records. Needs nothing more.
  clicks    A click model that trains online on time-split logs. Needs logs of
            your own (data_path), or the flights extra for its sample data.

`aionet new` copies a recipe into a file of your own, which this runs too.
Install an extra from aionet's clone, as in: pip install '.[atari]'
"""
EXAMPLES = """\
examples:
  aionet train cartpole
  aionet train cartpole --set env=Acrobot-v1 --run-dir runs/a
  aionet train cartpole --run-dir runs/a --resume --set max_env_steps=400000
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="where settings, lc.csv and checkpoints go (default: a new folder under runs/)",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="short for --set seed=N")
    parser.add_argument(
        "--resume",
        action="store_true",
        help="go on from the last checkpoint in --run-dir, with the settings stored there "
        "and any changes from --set",
    )
    add_token_option(parser)
    parser.add_argument(
        "--tls-cert", type=Path, metavar="FILE", help="serve actors over TLS, with this PEM file"
    )
    parser.add_argument(
        "--tls-key", type=Path, metavar="FILE", help="its key, unless that file holds it too"
    )


def execute(arguments: argparse.Namespace) -> int:
    from training._cli.progress import CommandDisplay

    started = time.monotonic()
    seed = [] if arguments.seed is None else [f"seed={arguments.seed}"]
    place, security = Place.from_environment(), _security(arguments)
    run_dir, resume, copy = arguments.run_dir, arguments.resume, load_copy(arguments)
    choice = choose_with_ranks(
        place,
        arguments.recipe,
        [*arguments.assignments, *seed],
        lambda: _stored_run(run_dir, resume, copy),
        copy,
    )

    async def train() -> Outcome:
        claim = contextlib.nullcontext(_RUNS) if place.rank else _run_folder(run_dir, choice.name)
        with claim as folder, CommandDisplay(bar=place.size == 1) as display:
            run = RecipeRun(
                choice.name,
                choice.settings,
                folder,
                resume,
                display.update,
                place,
                security,
                interrupts.saving,
                interrupts.is_preempted,
            )
            return await load_recipe(choice.name, copy).train(run)

    outcome = interrupts.run(train, _GRACE_SECONDS)
    if not place.rank:
        print_result({**outcome.figures, "seconds": round(time.monotonic() - started, 2)})
    return 0 if outcome.succeeded else 1


def _security(arguments: argparse.Namespace) -> Security:
    certificate, key = arguments.tls_cert, arguments.tls_key
    if key and not certificate:
        raise InputError("--tls-key needs --tls-cert, the certificate that it belongs to.")
    context = server_context(certificate, key) if certificate else None
    return Security(read_token(arguments.token_file), context, certificate, arguments.token_file)


def _stored_run(run_dir: Path | None, resume: bool, copy: FileRecipe | None) -> Choice | None:
    """Refuse a folder that the runner would, before any actor starts."""
    if run_dir is None:
        if resume:
            raise InputError("--resume needs --run-dir, the folder of the run to go on with.")
        return None
    from training._folder.run_folder import check_run_dir

    with _folder_errors(run_dir):
        holds_run = (run_dir / CONFIG_FILE).exists()
    stored = None
    if resume and holds_run:
        stored = stored_choice(
            run_dir, "Resume it from its script, or choose another --run-dir.", copy
        )
    check_run_dir(run_dir, resume=resume)
    return stored


@contextlib.contextmanager
def _run_folder(run_dir: Path | None, recipe: str) -> Iterator[Path]:
    """Make the folder, and remove it again if the run never gets as far as writing to it."""
    parent = run_dir or _RUNS
    with _folder_errors(parent):
        made = [path for path in (parent, *parent.parents) if not path.exists()]
        parent.mkdir(parents=True, exist_ok=True)
        folder = run_dir or _claim_fresh_folder(recipe)
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            for path in made if run_dir else [folder, *made]:
                path.rmdir()


def _claim_fresh_folder(recipe: str) -> Path:
    for number in itertools.count(1):
        folder = _RUNS / f"{recipe.removesuffix('.py')}-{number}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextlib.contextmanager
def _folder_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot use {str(folder)!r} as a folder for runs: {error.strerror}. "
            "Choose another --run-dir."
        ) from None
