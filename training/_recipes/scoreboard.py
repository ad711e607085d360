"""Counts a run's steps, evaluates its policy after each epoch, and ends it at its goal."""

import asyncio
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from aionet._internal import get_logger
from rbcore.service import Table
from training._events import EpochEvent, StepEvent
from training._recipes import read_best_checkpoint
from training._recipes.environment import ROUND, Environment, Policy, verdict
from training._recipes.run import Run

if TYPE_CHECKING:
    from training._epochs.runner import EpochRunner

_log = get_logger(__name__)

# An epoch of Atari takes many minutes, so progress is also shown within one.
_PROGRESS_SECONDS = 5.0
_FIRST_ROUND = 4


@dataclasses.dataclass
class _Score:
    """How far the run has come. Checkpoints keep it, and between epochs all ranks agree on it."""

    env_steps: int = 0
    updates: int = 0
    best_return: float = -math.inf
    best_episodes: int = 0

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


class Scoreboard:
    """Evaluates the policy after each epoch, and ends the run at its goal or its budget.

    Make it inside `run.serve`, for a runner whose loader is called "replay". It adds
    `replay_EvalReturn`, `replay_EvalEpisodes` and `replay_EnvSteps` to `lc.csv`, and the first of
    them picks the best checkpoint. Making it plays nothing, so it raises nothing.

    Args:
        run: what the recipe's `train` was given.
        table: where the actors' steps arrive.
        env: plays the evaluations, and has the goal.
        policy: from the model's `state_dict()` to a policy for `env.play`.
        budget: the steps of all actors at which the run ends, if it misses the goal.
        episodes: how many must average the goal.
        screen: play four, and go on only while their mean is at the goal or is the best so far.
    """

    def __init__(
        self,
        run: Run,
        table: Table,
        env: Environment,
        policy: Callable[[Mapping[str, Any]], Policy],
        *,
        budget: int,
        episodes: int,
        screen: bool = True,
    ) -> None:
        self._run, self._table, self._env, self._policy = run, table, env, policy
        self._budget, self._episodes, self._screens = budget, episodes, screen
        self._goal = math.inf if env.goal is None else env.goal
        self._score = _Score()
        self._epoch_episodes = 0
        self._figures: dict[str, float] = {}
        self._shown_at = time.monotonic()

    @property
    def updates(self) -> int:
        """The model's updates so far, those before a resume too."""
        return self._score.updates

    def runner_options(self, after_step: Callable[[StepEvent], Any]) -> dict[str, Any]:
        """Return the keywords for the run's `EpochRunner`, with `run.runner_options` among them.

        It reads a resumed run's checkpoint and waits for rank 0, so call it off the event loop.

        Args:
            after_step: the recipe's own callback.

        Raises:
            CheckpointError: the checkpoint is damaged, or of a newer release.
        """
        self._score = _Score(**self._run._share("score", self._stored_score))
        self._earlier_steps = self._score.env_steps
        self._rng = np.random.default_rng([self._run.settings.seed, 1, self._earlier_steps])
        # The run's steps in two parts: this rank's at its last update, and the rest at the end
        # of the last epoch. Rank 0 counts those from before a resume as its own.
        self._own_start = 0 if self._run.rank else self._earlier_steps
        self._own_steps, self._other_steps = self._own_start, self._earlier_steps - self._own_start
        return {
            **self._run.runner_options,
            "epochs": sys.maxsize,  # the goal or the budget stops it
            "scores": {
                ("replay", "EvalReturn"): self._evaluate,
                ("replay", "EvalEpisodes"): lambda _: self._epoch_episodes,
                ("replay", "EnvSteps"): self._count_all_steps,
            },
            "best": ("replay", "EvalReturn"),
            "maximize": True,
            "state": {"score": self._score},
            "after_step": [self._after_step, after_step],
            "after_epoch": self._after_epoch,
        }

    async def train(self, runner: "EpochRunner") -> dict[str, object]:
        """Await `run.train(runner)` unless the run has already ended, and return its result's keys.

        It raises, and is cancelled, as that call is.

        Args:
            runner: made with this scoreboard's `runner_options`.

        Returns:
            The keys of the `cartpole` recipe's result, or none on ranks other than 0.
        """
        if not (self._score.best_episodes and self._is_finished()):
            self._announce()
            await self._run.train(runner)
        elif not self._run.rank:
            _log.info("This run has already reached its goal or spent its budget.")
        return {} if self._run.rank else await asyncio.to_thread(self._result)

    def _stored_score(self) -> dict[str, Any]:
        if (checkpoint := self._run.last_checkpoint()) is None:
            return {}
        return {"updates": checkpoint["progress"]["steps"], **checkpoint["state"]["score"]}

    def _after_step(self, event: StepEvent) -> None:
        self._own_steps = self._own_start + self._table.rows_inserted - self._run._restored_rows
        self._score.updates, self._score.env_steps = event.step, self._own_steps + self._other_steps
        if self._score.env_steps >= self._budget:
            event.stop()
        if time.monotonic() - self._shown_at >= _PROGRESS_SECONDS:
            self._show_progress()

    def _evaluate(self, model: Any) -> float:
        if self._run.rank:
            return math.nan
        policy, limit = self._policy(model.state_dict()), self._episodes
        first = min(_FIRST_ROUND, limit) if self._screens else limit
        returns = self._env.play(policy, first, self._rng)
        # A few lucky episodes should not displace the best policy.
        is_promising = fmean(returns) > self._score.best_return
        while len(returns) < limit and (is_promising or fmean(returns) >= self._goal):
            returns += self._env.play(policy, min(ROUND, limit - len(returns)), self._rng)
            is_promising = False
        self._epoch_episodes = len(returns)
        return fmean(returns)

    def _count_all_steps(self, _: object) -> int:
        import torch

        steps = torch.tensor(self._own_steps)
        if self._run.ranks > 1:
            torch.distributed.all_reduce(steps)
        return int(steps)

    def _after_epoch(self, event: EpochEvent) -> None:
        score, latest = self._score, event.row["replay_EvalReturn"]
        score.env_steps = int(event.row["replay_EnvSteps"])
        self._other_steps = score.env_steps - self._own_steps
        if latest > score.best_return:
            score.best_return, score.best_episodes = latest, int(event.row["replay_EvalEpisodes"])
        self._figures = {"return": latest, "best": score.best_return}
        if (loss := event.row.get("replay_Loss")) is not None:
            self._figures["loss"] = loss
        self._show_progress()
        if latest >= self._goal or self._is_finished():
            event.stop()

    def _show_progress(self) -> None:
        self._shown_at = time.monotonic()
        self._run.progress(self._score.env_steps, self._budget, self._figures)

    def _is_confirmed(self) -> bool:
        """Whether the best policy has averaged the goal over a whole evaluation."""
        score = self._score
        return score.best_episodes >= self._episodes and score.best_return >= self._goal

    def _is_finished(self) -> bool:
        return self._is_confirmed() or self._score.env_steps >= self._budget

    def _announce(self) -> None:
        run, goal = self._run, self._env.goal
        aim = "it has no goal" if goal is None else f"the goal is a mean return of {goal:g}"
        ranks = f" with {run.ranks} ranks" if run.ranks > 1 else ""
        if not run.rank:
            _log.info(f"Training on {self._env.name} in {run.folder}{ranks}; {aim}.")
        if self._earlier_steps and not run._restored_rows:
            who = f"rank {run.rank} is " if run.rank else ""
            cause = "only rank 0's is saved" if run.rank else "none could be restored"
            _log.warning(
                f"{who}resuming after {self._earlier_steps:,} steps with an empty replay buffer: "
                f"{cause}, so the actors explore and fill it again."
            )

    def _result(self) -> dict[str, object]:
        mean = self._score.best_return
        if not self._is_confirmed():
            # The best of many short evaluations flatters its policy, so it plays afresh.
            policy = self._policy(read_best_checkpoint(self._run.folder)["model_state_dict"])
            mean = fmean(self._env.play(policy, self._episodes, self._rng))
        figures = verdict(self._env, mean)
        words = {None: "Finished", True: "Reached the goal", False: "Missed the goal"}
        _log.info(
            f"{words[figures['goal_reached']]}: "
            f"the best policy averages {mean:.5g} over {self._episodes} episodes."
        )
        return figures | {
            "env_steps": self._score.env_steps,
            "rows_inserted": self._score.env_steps - self._earlier_steps,
            "updates": self._score.updates,
            "ranks": self._run.ranks,
            "run_dir": str(self._run.folder),
        }
