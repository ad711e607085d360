"""The learner: one epoch for each iteration, with an evaluation after it."""

import asyncio
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import training
from aionet._internal import get_logger
from training._errors import RunFailed
from training._folder.checkpoint import read_checkpoint
from training._folder.run_folder import LAST
from training._recipes import read_best_checkpoint
from training._recipes.go.games import RandomOpponent
from training._recipes.go.model import GoNetwork, step, untrained_network
from training._recipes.go.settings import GoSettings
from training._recipes.recipe import Outcome, RecipeRun
from training._report import write_report
from training.sources.selfplay import SelfPlayLoader

_log = get_logger(__name__)

_SCREENING_SHARE = 4  # An evaluation begins with a quarter of eval_games.
_CONFIRMING_ROUNDS = 3


class GoLearner:
    """`settings` are the run's, with the size of the board worked out."""

    def __init__(self, run: RecipeRun[GoSettings], settings: GoSettings) -> None:
        self._run = run
        self._settings = settings
        goal = settings.wanted_rate
        self._enough = math.inf if goal is None else min(goal + settings.margin, 1.0)
        self._earlier = self._progress() if run.resume else {}
        rng = np.random.default_rng([settings.seed, self._earlier.get("epoch", 0), 0, 1])
        self._opponent = RandomOpponent(settings.size, settings.komi, rng)
        self.network = untrained_network(settings)
        self._optimizer = torch.optim.Adam(
            self.network.parameters(), lr=settings.learning_rate, fused=True
        )

    async def train(self, loader: SelfPlayLoader, deadline: float) -> None:
        """Train until the goal, the last iteration, or `deadline` by the loop's clock.

        Cancelling it leaves the last checkpoint, as `RecipeRun.train` says.
        """
        if (self._earlier.get("best_value") or -math.inf) >= self._enough:
            _log.info("This run has already reached its goal.")
            return
        runner = self._make_runner(loader)
        budget = asyncio.timeout_at(deadline)
        try:
            async with budget:
                await self._run.train(runner)
        except TimeoutError:
            if not budget.expired():
                raise
            _log.info("The time is up. To go on, resume the run.")
            if (self._run.folder / LAST).exists():  # A cancelled runner skips a long report.
                await asyncio.to_thread(write_report, self._run.folder)

    def outcome(self) -> Outcome:
        """Score the best network on new games: those that picked it would flatter it."""
        settings, progress = self._settings, self._progress()
        if not progress.get("epoch"):
            raise RunFailed("the time was up before one iteration had ended. Raise max_seconds.")
        seed = [settings.seed, progress["epoch"], 0, 2]
        score = score_run(settings, self._run.folder, settings.eval_games, seed)
        reached = score["goal_reached"]
        verdict = (
            "Finished" if reached is None else f"{'Reached' if reached else 'Missed'} the goal"
        )
        _log.info(f"{verdict}: the network wins {score['win_rate']:.1%} of {score['games']} games.")
        counts = {"iterations": progress["epoch"], "updates": progress["steps"]}
        figures = {**score, **counts, "run_dir": str(self._run.folder)}
        return Outcome(figures, succeeded=reached is not False)

    def _progress(self) -> dict[str, Any]:
        last = self._run.folder / LAST
        return read_checkpoint(last)["progress"] if last.exists() else {}

    def _make_runner(self, loader: SelfPlayLoader) -> training.EpochRunner:
        metrics = [
            training.Mean("PolicyLoss", "policy_loss"),
            training.Mean("ValueLoss", "value_loss"),
        ]
        return training.EpochRunner(
            training.Trainer(self.network, self._optimizer, step),
            {"games": loader},
            training.ErrorRecorder(metrics),
            epochs=self._settings.iterations,
            scores={
                ("games", "WinRate"): self._evaluate,
                ("games", "Positions"): lambda _: loader.positions,
            },
            best=("games", "WinRate"),
            maximize=True,
            after_epoch=self._after_epoch,
            **self._run.runner_options,
        )

    def _evaluate(self, network: GoNetwork) -> float:
        """Play a few games, and more for as long as the rate would end the run."""
        whole = self._settings.eval_games
        played, won = 0, 0
        for games in [-(-whole // _SCREENING_SHARE)] + [whole] * _CONFIRMING_ROUNDS:
            won += self._opponent.wins(network.evaluate, games)
            played += games
            if won / played < self._enough:
                break
        return won / played

    def _after_epoch(self, event: training.EpochEvent) -> None:
        row, settings = event.row, self._settings
        figures = {"win rate": row["games_WinRate"], "policy loss": row["games_PolicyLoss"]}
        self._run.progress(event.step, settings.iterations * settings.batches, figures)
        if row["games_WinRate"] >= self._enough:
            event.stop()


def score_run(
    settings: GoSettings, run_dir: Path, games: int, seed: int | Sequence[int] | None
) -> dict[str, object]:
    """Play `games` new games with the run's best network, and as many with its first."""
    weights = read_best_checkpoint(run_dir)["model_state_dict"]
    settings = dataclasses.replace(settings, board_size=math.isqrt(len(weights["policy.bias"]) - 1))
    untrained, best = untrained_network(settings), GoNetwork(settings)
    best.load_state_dict(weights)
    opponent = RandomOpponent(settings.size, settings.komi, np.random.default_rng(seed))
    win_rate, goal = opponent.wins(best.evaluate, games) / games, settings.wanted_rate
    return {
        "win_rate": win_rate,
        "untrained_win_rate": opponent.wins(untrained.evaluate, games) / games,
        "games": games,
        "goal": goal,
        "goal_reached": None if goal is None else win_rate >= goal,
        "board_size": settings.size,
    }
