"""Online training: each epoch of the runner is the next window, scored and then trained on."""

import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from aionet._internal import check_timeout, get_logger
from training._errors import SetupError, SetupTypeError, whole_number
from training.sources.timesplit._dataset import TimeSplitDataset
from training.sources.timesplit._notation import format_time, parse_time
from training.sources.timesplit._slots import SlotBatch
from training.sources.timesplit._window import Window

if TYPE_CHECKING:
    from training._epochs.runner import EpochRunner
    from training._metrics.recorder import ErrorRecorder
    from training._trainer.trainer import Trainer

_log = get_logger(__name__)


class OnlineTraining:
    """Consecutive windows of a dataset, one for each epoch of an `EpochRunner`.

    While a window is in use, the next one preloads, and the one before it has been released.
    Leaving the `async with` block releases the rest. Each rank of a run reads its own shard.

    Args:
        dataset: where the windows come from.
        begin_time: when the window of epoch 1 begins, as `YYYYMMDD` or `YYYYMMDDHHMM`.
        time_window_min: the length of each window, in minutes.
        timeout: the seconds that a window may take to land and load, before the run fails with
            `TimeoutError`. By default there is no limit.

    Raises:
        SetupError: the time is impossible, or the length is not a positive whole number.
    """

    def __init__(
        self,
        dataset: TimeSplitDataset,
        begin_time: str | int,
        time_window_min: int,
        *,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(dataset, TimeSplitDataset):
            raise SetupTypeError(
                f"dataset must be a TimeSplitDataset, not {type(dataset).__name__}."
            )
        self._dataset = dataset
        self._begin = parse_time(begin_time, name="begin_time")
        self._minutes = whole_number("time_window_min", time_window_min, least=1)
        self._timeout = check_timeout(timeout)
        self._held: list[dict[str, Any]] = []
        self._is_open = False

    async def __aenter__(self) -> Self:
        self._is_open = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """End the preload, and release every window that this has loaded, even if cancelled."""
        self._is_open = False
        await self._hold_only([])

    def begin_time(self, epoch: int) -> str:
        """Return when an epoch's window begins, as `YYYYMMDDHHMM`.

        Args:
            epoch: counted from 1, as the runner counts.

        Raises:
            OverflowError: that time is outside the years 1 to 9999.
        """
        return format_time(self._begin + timedelta(minutes=(epoch - 1) * self._minutes))

    def runner(
        self, trainer: "Trainer", recorder: "ErrorRecorder", *, epochs: int, **options: Any
    ) -> "EpochRunner":
        """Return a runner that passes over each window twice: as `"score"`, and then as `"train"`.

        So the `score` figures come from a model that has not seen their window. An empty window or
        shard is logged, and the run goes on. A window that is empty on every rank gets empty cells.

        Cancel the run to end a wait for a window, because `runner.stop()` takes effect only once
        the window has landed. While a window is trained on, `stop()` skips the rest of it.

        Args:
            trainer, recorder: as for `EpochRunner`. The step is given a `SlotBatch`.
            epochs: how many windows the whole run has.
            options: the other keywords of `EpochRunner`. A resume with another `begin_time` or
                `time_window_min` is refused.

        Raises:
            SetupError: `EpochRunner` refuses an argument, or `state` has the name "windows".
        """
        from training._epochs.runner import EpochRunner

        state = dict(options.pop("state", None) or {})
        if "windows" in state:
            raise SetupError("online training has its own state called 'windows'. Rename yours.")
        state["windows"] = _Schedule(self.begin_time(1), self._minutes)
        loaders = {
            "score": _WindowLoader(self, epochs, reports_empty=True),
            "train": _WindowLoader(self, epochs, reports_empty=False),
        }
        return EpochRunner(
            trainer, loaders, recorder, epochs=epochs, train_loader="train", state=state, **options
        )

    async def _window(self, epoch: int, *, preload: bool) -> Window:
        if not self._is_open:
            raise SetupError("run online training inside `async with OnlineTraining(...)`.")
        current, following = self._params(epoch), self._params(epoch + 1)
        await self._hold_only([current, following])
        window = await self._dataset.load_dataset(current, timeout=self._timeout)
        if preload:  # Both passes ask, as the next window may land between them.
            await self._dataset.preload_dataset(following)
        return window

    async def _hold_only(self, wanted: list[dict[str, Any]]) -> None:
        unwanted = [params for params in self._held if params not in wanted]
        async with contextlib.AsyncExitStack() as releases:  # Cancelling one skips no other.
            for params in unwanted:
                releases.push_async_callback(self._dataset.release_dataset, params)
            self._held = wanted

    def _params(self, epoch: int) -> dict[str, Any]:
        rank, ranks = _place()
        return {
            "begin_time": self.begin_time(epoch),
            "time_window_min": self._minutes,
            "node_num": ranks,
            "node_idx": rank,
        }


class _WindowLoader:
    """A loader of the window that belongs to the runner's epoch."""

    may_be_empty = True

    def __init__(self, online: OnlineTraining, last_epoch: int, *, reports_empty: bool) -> None:
        self._online = online
        self._last_epoch = last_epoch
        self._reports_empty = reports_empty
        self._epoch = 1

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    async def __aiter__(self) -> AsyncIterator[SlotBatch]:
        epoch, is_empty = self._epoch, True
        window = await self._online._window(epoch, preload=epoch < self._last_epoch)
        async with contextlib.aclosing(aiter(window)) as batches:
            async for batch in batches:
                is_empty = False
                yield batch
        if is_empty and self._reports_empty:
            rank, ranks = _place()
            where = {"epoch": epoch, "begin_time": self._online.begin_time(epoch)}
            if ranks == 1:
                _log.warning("window is empty", **where)
            else:
                _log.warning("shard is empty", **where, rank=rank)


class _Schedule:
    """Keeps a resumed run's epochs on the windows that they were on."""

    def __init__(self, begin_time: str, minutes: int) -> None:
        self._state = {"begin_time": begin_time, "time_window_min": minutes}

    def state_dict(self) -> dict[str, object]:
        return self._state

    def load_state_dict(self, state: dict[str, object]) -> None:
        for key, value in self._state.items():
            if state[key] != value:
                raise ValueError(f"{key} was {state[key]}, not {value}")


def _place() -> tuple[int, int]:
    """Return this rank and the number of ranks, once the runner has joined them."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1
