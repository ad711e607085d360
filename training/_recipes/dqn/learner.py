"""The learner: DQN updates through the epoch runner, with an evaluation after each epoch."""

import asyncio
import dataclasses
import math
import sys
from collections.abc import Awaitable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch

import training
from aionet._log import get_logger
from rbcore.service import ReplayServer, Table
from training._checkpoint import read_checkpoint
from training._recipes.dqn.environment import Task
from training._recipes.dqn.evaluation import Evaluator, best_policy
from training._recipes.dqn.greedy import GreedyPolicy
from training._recipes.dqn.model import DQN
from training._recipes.dqn.settings import WEIGHTS, DQNSettings
from training._recipes.gauge import Gauge
from training._recipes.recipe import Outcome, Run
from training._run_folder import LAST

_log = get_logger(__name__)


@dataclasses.dataclass
class _Score:
    """How far the run has come. It is kept in each checkpoint."""

    env_steps: int = 0
    best_return: float = -math.inf
    best_episodes: int = 0

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


class Learner:
    def __init__(self, run: Run[DQNSettings], task: Task, table: Table, server: ReplayServer):
        self._run = run
        self._settings = settings = run.settings
        self._task = task
        self._table = table
        self._server = server
        self._goal = math.inf if task.goal is None else task.goal

        self._score = _Score()
        if run.resume and (run.folder / LAST).exists():
            self._score.load_state_dict(read_checkpoint(run.folder / LAST)["state"]["score"])
        self._earlier_steps = self._score.env_steps
        self._evaluator = Evaluator(
            task, np.random.default_rng([settings.seed, 1, self._env_steps])
        )
        self._epoch_episodes = 0

        torch.set_num_threads(1)  # networks this small only lose by more, and actors need cores
        torch.manual_seed(settings.seed)
        self._model = DQN(task, settings)
        self._runner = self._make_runner()

    async def run(self) -> Outcome:
        """Train, and score the best policy. Cancelling it cancels the epoch runner."""
        with self._evaluator:
            if self._finished():
                _log.info("This run has already reached its goal or spent its budget.")
            else:
                self._announce()
                await self._runner.run()
            return await asyncio.to_thread(self._outcome)

    def _make_runner(self) -> training.EpochRunner:
        settings = self._settings
        optimizer = torch.optim.Adam(
            self._model.online.parameters(), lr=settings.learning_rate, fused=True
        )
        # A checkpoint brings its own rate back, but the setting may have been changed since.
        optimizer.register_load_state_dict_post_hook(
            lambda loaded: loaded.param_groups[0].update(lr=settings.learning_rate)
        )
        loader = training.ReplayLoader(
            self._table, settings.batch_size, batches=settings.updates_per_epoch
        )
        metrics = [
            training.Mean("Loss", "loss"),
            training.Mean("Value", "value"),
            Gauge("EvalReturn", self._evaluate),
            Gauge("EvalEpisodes", lambda: self._epoch_episodes),
            Gauge("EnvSteps", lambda: self._score.env_steps),
        ]
        return training.EpochRunner(
            training.Trainer(self._model, optimizer, self._step),
            {"replay": loader},
            training.ErrorRecorder(metrics),
            epochs=sys.maxsize,  # the goal or the budget stops it
            run_dir=self._run.folder,
            best=("replay", "EvalReturn"),
            maximize=True,
            resume=self._run.resume,
            config=self._run.config,
            prefetch=4,
            progress=False,  # the command has a progress line of its own
            state={"score": self._score},
            after_step=self._after_step,
            after_epoch=self._after_epoch,
        )

    def _step(self, model: DQN, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not model.online.obs_count:
            model.refresh(batch["obs"])
        return model.losses(batch)

    def _after_step(self, event: training.StepEvent) -> Awaitable[object] | None:
        if event.step % self._settings.target_every == 0:
            self._model.refresh(event.batch["obs"])
        if self._env_steps >= self._settings.max_env_steps:
            event.stop()
        if event.step % self._settings.publish_every == 0:
            return self._server.publish(WEIGHTS, self._model.online.weights())
        return None

    def _evaluate(self) -> float:
        score = self._score
        returns = self._evaluator.screen(
            GreedyPolicy(self._model.online.weights()),
            self._settings.eval_episodes,
            goal=self._goal,
            best=score.best_return,
        )
        mean, self._epoch_episodes = fmean(returns), len(returns)
        score.env_steps = self._env_steps
        if mean > score.best_return:
            score.best_return, score.best_episodes = mean, len(returns)
        return mean

    def _after_epoch(self, event: training.EpochEvent) -> None:
        latest = event.row["replay_EvalReturn"]
        figures = {"return": latest, "best": self._score.best_return}
        figures["loss"] = event.row["replay_Loss"]
        self._run.progress(self._score.env_steps, self._settings.max_env_steps, figures)
        if latest >= self._goal or self._finished():
            event.stop()

    @property
    def _env_steps(self) -> int:
        return self._earlier_steps + self._table.rows_inserted

    def _confirmed(self) -> bool:
        """Whether the best policy has averaged the goal over a whole evaluation."""
        whole = self._score.best_episodes >= self._settings.eval_episodes
        return whole and self._score.best_return >= self._goal

    def _finished(self) -> bool:
        return self._confirmed() or self._score.env_steps >= self._settings.max_env_steps

    def _announce(self) -> None:
        settings, goal = self._settings, self._task.goal
        aim = "it has no goal" if goal is None else f"the goal is a mean return of {goal:g}"
        _log.info(f"Training on {settings.env} in {self._run.folder}; {aim}.")
        if self._earlier_steps:
            _log.warning(
                f"resuming after {self._earlier_steps:,} steps with an empty replay buffer: "
                "checkpoints do not hold its rows, so the actors explore and fill it again."
            )

    def _outcome(self) -> Outcome:
        episodes, goal = self._settings.eval_episodes, self._task.goal
        mean = self._score.best_return
        if not self._confirmed():
            # The best of many short evaluations flatters its policy, so it plays afresh.
            policy = best_policy(self._run.folder)
            mean = fmean(self._evaluator.play(policy, episodes))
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
            "run_dir": str(self._run.folder),
        }
        return Outcome(figures, succeeded=reached is not False)
