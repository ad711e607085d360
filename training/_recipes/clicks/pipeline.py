"""One rank's part of a run: find the logs, train on window after window, and sum up."""

import asyncio
import functools
import logging
from pathlib import Path
from typing import Any

import torch

from training._errors import InputError
from training._events import EpochEvent
from training._metrics.recorder import ErrorRecorder
from training._recipes.clicks import flights
from training._recipes.clicks.model import ClickModel, step
from training._recipes.clicks.predictions import Predictions, quality_metrics
from training._recipes.clicks.settings import ClickSettings
from training._recipes.recipe import Outcome, RecipeRun
from training._recipes.settings import read_toml
from training._trainer.trainer import Trainer
from training.sources.timesplit import OnlineTraining, TimeSplitDataset
from training.sources.timesplit._notation import format_time, parse_time

_PREFETCH = 8


async def train(run: RecipeRun[ClickSettings]) -> Outcome:
    """Score and train on each window in turn.

    Cancelling it leaves the last checkpoint, and the predictions of each whole window.

    Raises:
        InputError: the settings cannot be used.
        DataError: a file of logs cannot be used.
        TimeoutError: a window did not land in time.
        RankError: another rank has failed.
    """
    if run.security.context or run.security.token_file:
        raise InputError("the clicks recipe serves nothing. Drop --tls-cert and --token-file.")
    run.settings.check()
    logging.getLogger("training.sources.timesplit").setLevel(logging.INFO)  # to say what is awaited
    if run.settings.data_path:
        return await _train_on_logs(run, run.settings)
    async with flights.as_logs(run.settings, run.place.size) as settings:
        return await _train_on_logs(run, settings)


async def _train_on_logs(run: RecipeRun[ClickSettings], settings: ClickSettings) -> Outcome:
    online = OnlineTraining(
        await asyncio.to_thread(_dataset, settings),
        settings.begin_time,
        settings.time_window_min or settings.split_interval,
        timeout=settings.timeout or None,
    )
    score_from = format_time(
        parse_time(settings.score_from or online.begin_time(2), name="score_from")
    )
    predictions = Predictions(run.folder)

    def record(event: EpochEvent) -> None:
        predictions.save(online.begin_time(event.epoch))
        auc = event.row["score_Click_AUC"]
        run.progress(event.epoch, settings.windows, {} if auc is None else {"window auc": auc})

    is_first = not run.place.rank
    async with online:
        runner = online.runner(
            _trainer(settings),
            ErrorRecorder([*quality_metrics(), predictions]),
            epochs=settings.windows,
            prefetch=_PREFETCH,
            after_epoch=record if is_first else None,
            **run.runner_options,
        )
        result = await run.train(runner)
    if not is_first:
        return Outcome({}, succeeded=True)
    times = map(online.begin_time, range(1, result.epoch + 1))
    figures = await asyncio.to_thread(predictions.figures, (t for t in times if t >= score_from))
    counts = {"windows": result.epoch, "updates": result.steps, "ranks": run.place.size}
    return Outcome({**figures, **counts, "run_dir": str(run.folder)}, succeeded=True)


def _dataset(settings: ClickSettings) -> TimeSplitDataset:
    config: dict[str, Any] = {
        "data_path": settings.data_path,
        "data_vars": [{"name": name, "dtype": dtype} for name, dtype in settings.dtypes.items()],
        "split_interval": settings.split_interval,
        "batch_size": settings.batch_size,
        "dataset_type": "QueueDataset" if settings.streaming else "InMemoryDataset",
    }
    for key in ("data_converter", "data_donefile", "filename_prefix"):
        if value := getattr(settings, key):
            config[key] = value
    if settings.storage_options_file:  # Settings are stored with the run, and these may be secret.
        config["storage_options"] = read_toml(Path(settings.storage_options_file).expanduser())
    return TimeSplitDataset(config)


def _trainer(settings: ClickSettings) -> Trainer:
    torch.set_num_threads(1)  # A step is too small to share out.
    torch.manual_seed(settings.seed)
    try:
        model = ClickModel(settings.features, settings.buckets, settings.embedding_dim)
    except RuntimeError:  # which is what torch's allocator raises
        raise InputError(
            "the model does not fit in memory. Lower buckets or embedding_dim."
        ) from None
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.learning_rate, fused=True)
    return Trainer(model, optimizer, functools.partial(step, label=settings.label))
