"""The learner: DQN updates through the epoch runner, with an evaluation after each epoch."""

import asyncio
import dataclasses
import math
import sys
import time
from collections.abc import Awaitable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch

import training
from aionet._internal import get_logger
from rbcore.service import ReplayServer, Table
from training._folder.checkpoint import read_checkpoint
from training._folder.run_folder import LAST
from training._recipes import read_best_checkpoint
from training._recipes.dqn.settings import WEIGHTS
from training._recipes.dqn.variant import EpisodeScorer, Variant
from training._recipes.recipe import Outcome, RecipeRun

_log = get_logger(__name__)

# An epoch of Atari takes many minutes, so progress is also shown within one.
_PROGRESS_SECONDS = 5.0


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


class DQNLearner:
    """`restored_rows` is what `table.rows_inserted` was before this command added any."""

    _scorer: EpisodeScorer

    def __init__(
        self,
        run: RecipeRun[Any],
        variant: Variant,
        table: Table,
        server: ReplayServer,
        restored_rows: int,
    ) -> None:
        self._run = run
        self._settings = settings = run.settings
        self._variant = variant
        self._table = table
        self._server = server
        self._restored_rows = restored_rows
        self._goal = math.inf if variant.goal is None else variant.goal
        self._is_first = run.place.rank == 0

        self._score = _Score(**run.place.share("score", self._stored_score))
        self._earlier_steps = self._score.env_steps
        # The run's steps in two parts: this rank's at its last update, and the rest at the end
        # of the last epoch. Rank 0 counts those from before a resume as its own.
        self._own_steps = self._count_own_steps()
        self._other_steps = self._earlier_steps - self._own_start
        self._epoch_episodes = 0
        self._figures: dict[str, float] = {}
        self._shown_at = time.monotonic()

        torch.set_num_threads(1)  # networks this small only lose by more, and actors need cores
        torch.manual_seed(settings.seed)
        self._model = variant.make_model()
        self._runner = self._make_runner()

    async def run(self) -> Outcome:
        """Train, and score the best policy. Cancelling it cancels the epoch runner.

        Raises:
            RankError: another rank has failed or gone.
        """
        rng = np.random.default_rng([self._settings.seed, 1, self._earlier_steps])
        with self._variant.scorer(rng) as self._scorer:
            if not (self._score.best_episodes and self._finished()):
                self._announce()
                await self._run.train(self._runner)
            elif self._is_first:
                _log.info("This run has already reached its goal or spent its budget.")
            if not self._is_first:
                return Outcome({}, succeeded=True)
            return await asyncio.to_thread(self._outcome)

    def _stored_score(self) -> dict[str, Any]:
        last = self._run.folder / LAST
        if not (self._run.resume and last.exists()):
            return {}
        checkpoint = read_checkpoint(last)
        return {"updates": checkpoint["progress"]["steps"], **checkpoint["state"]["score"]}

    def _make_runner(self) -> training.EpochRunner:
        settings, model = self._settings, self._model
        optimizer = torch.optim.Adam(
            model.online.parameters(), lr=settings.learning_rate, eps=model.adam_epsilon, fused=True
        )
        # A checkpoint brings its own rate back, but the setting may have been changed since.
        optimizer.register_load_state_dict_post_hook(
            lambda loaded: loaded.param_groups[0].update(lr=settings.learning_rate)
        )
        loader = training.ReplayLoader(
            self._table,
            settings.batch_size,
            batches=settings.updates_per_epoch,
            beta=self._variant.beta,
        )
        metrics = [training.Mean("Loss", "loss"), training.Mean("Value", "value")]
        return training.EpochRunner(
            training.Trainer(self._model, optimizer, self._step),
            {"replay": loader},
            training.ErrorRecorder(metrics),
            epochs=sys.maxsize,  # the goal or the budget stops it
            scores={
                ("replay", "EvalReturn"): self._evaluate,
                ("replay", "EvalEpisodes"): lambda _: self._epoch_episodes,
                ("replay", "EnvSteps"): self._count_all_steps,
            },
            best=("replay", "EvalReturn"),
            maximize=True,
            prefetch=4,
            state={"score": self._score},
            after_step=self._after_step,
            after_epoch=self._after_epoch,
            **self._run.runner_options,
        )

    def _step(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        updates = self._score.updates
        if not updates:
            model.adapt(batch)
            model.update_target()
        outputs: dict[str, torch.Tensor] = model.losses(batch)
        # Within the step, because the runner then gives every rank the buffers of rank 0.
        if (updates + 1) % self._settings.target_every == 0:
            model.adapt(batch)
        self._own_steps = self._count_own_steps()
        return outputs

    def _after_step(self, event: training.StepEvent) -> Awaitable[object] | None:
        self._score.updates = event.step
        if event.step % self._settings.target_every == 0:
            self._model.update_target()
        self._score.env_steps = self._own_steps + self._other_steps
        if self._score.env_steps >= self._settings.max_env_steps:
            event.stop()
        if time.monotonic() - self._shown_at >= _PROGRESS_SECONDS:
            self._show_progress()
        if event.step % self._settings.publish_every == 0:
            return self._server.publish(WEIGHTS, self._model.weights())
        return None

    def _evaluate(self, model: Any) -> float:
        if not self._is_first:
            return math.nan
        returns = self._scorer.screen(
            self._variant.policy(model.weights()),
            self._settings.eval_episodes,
            goal=self._goal,
            best=self._score.best_return,
        )
        self._epoch_episodes = len(returns)
        return fmean(returns)

    def _after_epoch(self, event: training.EpochEvent) -> None:
        score, latest = self._score, event.row["replay_EvalReturn"]
        score.env_steps = int(event.row["replay_EnvSteps"])
        self._other_steps = score.env_steps - self._own_steps
        if latest > score.best_return:
            score.best_return, score.best_episodes = latest, int(event.row["replay_EvalEpisodes"])
        loss = event.row["replay_Loss"]
        self._figures = {"return": latest, "best": score.best_return, "loss": loss}
        self._show_progress()
        if latest >= self._goal or self._finished():
            event.stop()

    def _show_progress(self) -> None:
        self._shown_at = time.monotonic()
        if self._is_first:
            steps = self._own_steps + self._other_steps
            self._run.progress(steps, self._settings.max_env_steps, self._figures)

    @property
    def _own_start(self) -> int:
        return self._earlier_steps if self._is_first else 0

    def _count_own_steps(self) -> int:
        return self._own_start + self._table.rows_inserted - self._restored_rows

    def _count_all_steps(self, _: object) -> int:
        steps = torch.tensor(self._own_steps)
        if self._run.place.size > 1:
            torch.distributed.all_reduce(steps)
        return int(steps)

    def _confirmed(self) -> bool:
        """Whether the best policy has averaged the goal over a whole evaluation."""
        whole: bool = self._score.best_episodes >= self._settings.eval_episodes
        return whole and self._score.best_return >= self._goal

    def _finished(self) -> bool:
        return self._confirmed() or self._score.env_steps >= self._settings.max_env_steps

    def _announce(self) -> None:
        goal, size = self._variant.goal, self._run.place.size
        aim = "it has no goal" if goal is None else f"the goal is a mean return of {goal:g}"
        ranks = f" with {size} ranks" if size > 1 else ""
        if self._is_first:
            _log.info(f"Training on {self._settings.env} in {self._run.folder}{ranks}; {aim}.")
        if self._earlier_steps and not self._restored_rows:
            who = "" if self._is_first else f"rank {self._run.place.rank} is "
            cause = "none could be restored" if self._is_first else "only rank 0's is saved"
            _log.warning(
                f"{who}resuming after {self._earlier_steps:,} steps with an empty replay buffer: "
                f"{cause}, so the actors explore and fill it again."
            )

    def _outcome(self) -> Outcome:
        episodes, goal = self._settings.eval_episodes, self._variant.goal
        mean = self._score.best_return
        if not self._confirmed():
            # The best of many short evaluations flatters its policy, so it plays afresh.
            policy = self._variant.stored_policy(read_best_checkpoint(self._run.folder))
            mean = fmean(self._scorer.play(policy, episodes))
        reached = None if goal is None else mean >= goal
        verdict = {None: "Finished", True: "Reached the goal", False: "Missed the goal"}[reached]
        _log.info(f"{verdict}: the best policy averages {mean:.5g} over {episodes} episodes.")
        figures = {
            "env": self._settings.env,
            "eval_return": mean,
            "goal": goal,
            "goal_reached": reached,
            "env_steps": self._score.env_steps,
            "rows_inserted": self._score.env_steps - self._earlier_steps,
            "updates": self._score.updates,
            "ranks": self._run.place.size,
            "run_dir": str(self._run.folder),
        }
        return Outcome(figures, succeeded=reached is not False)
