"""Everything that a resume needs: taking it for a checkpoint, and putting it back."""

import dataclasses
import math
import random
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from rbcore._internal import ArrayBuffer
from training._errors import CheckpointError, SetupTypeError
from training._events import Row, RunResult
from training._ranks.codec import encode
from training._state.buffers import BufferState
from training._state.hyperparameters import Hyperparameters, settings_of
from training._trainer.trainer import Stepper


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclasses.dataclass
class RunProgress:
    """How far a run has come, and what it measures."""

    columns: list[str]
    best_column: str | None
    maximize: bool
    epoch: int
    steps: int = 0
    failures: int = 0
    best_epoch: int | None = None
    best_value: float | None = None
    history: list[Row] = dataclasses.field(default_factory=list)

    def add(self, row: Row) -> float | None:
        """Complete an epoch, and return its value of the metric that `best` watches."""
        self.epoch = row["epoch"]
        self.history.append(row)
        value: float | None = None if self.best_column is None else row[self.best_column]
        if value is not None and self._beats_best(value):
            self.best_epoch, self.best_value = self.epoch, value
        return value

    def result(self, *, stopped: bool) -> RunResult:
        return RunResult(
            history=self.history,
            epoch=self.epoch,
            steps=self.steps,
            failures=self.failures,
            best_epoch=self.best_epoch,
            best_value=self.best_value,
            stopped=stopped,
        )

    def _beats_best(self, value: float) -> bool:
        if self.best_value is None:
            return not math.isnan(value)
        return value > self.best_value if self.maximize else value < self.best_value


Generator = torch.Generator | np.random.Generator | random.Random
Registered = Stateful | ArrayBuffer | Generator


def _as_stateful(part: Registered) -> Stateful:
    if isinstance(part, ArrayBuffer):
        return BufferState(part)
    if isinstance(part, Generator):
        return _GeneratorState(part)
    return part


class RunState:
    """The objects whose state a checkpoint holds."""

    def __init__(
        self, stepper: Stepper, given: Mapping[str, Registered], config: dict[str, Any]
    ) -> None:
        registered = {name: _as_stateful(part) for name, part in given.items()}
        for name, part in registered.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise SetupTypeError(
                    f"state {name!r} is a {type(part).__name__}, which lacks state_dict() or "
                    "load_state_dict(). Wrap it in an object that has both."
                )
        self._stepper = stepper
        self._registered = registered
        self.config = config

    @property
    def names(self) -> list[str]:
        return sorted(self._registered)

    def settings(self) -> Hyperparameters:
        """Return those that the optimizers and schedulers have now, registered ones included."""
        registered = {f"state[{name!r}]": part for name, part in self._registered.items()}
        return settings_of({**self._own_parts(), **registered})

    def capture(self, progress: RunProgress, others: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a checkpoint's contents. They share memory with the model.

        `others` holds what `capture_rank` gave on rank 1, rank 2 and so on.
        """
        first = self.capture_rank()
        own = {
            f"{name}_state_dict": None if part is None else part.state_dict()
            for name, part in self._own_parts().items()
        }
        return {
            **own,
            "config": self.config,
            "epoch": progress.epoch,
            **first,
            "ranks": [_without_repeats(other, first) for other in others],
            "classes": self._classes(),
            "progress": {**vars(progress), "history": _history_as_table(progress)},
        }

    def capture_rank(self) -> dict[str, Any]:
        """Return the part of a checkpoint that may differ between ranks."""
        state = {name: part.state_dict() for name, part in self._registered.items()}
        return {"state": state, "rng": _rng_state()}

    def restore(
        self, saved: dict[str, Any], fresh: RunProgress, *, source: str, rank: int
    ) -> RunProgress:
        """Put a checkpoint's contents back, and return its progress.

        Raises:
            CheckpointError: it belongs to a run that was set up differently.
        """

        def refusal(cause: str) -> CheckpointError:
            return CheckpointError(
                f"cannot resume from {source!r}: {cause}. Set the run up as it was, "
                "or choose another folder. No file was changed."
            )

        if cause := self._misfit(saved, fresh):
            raise refusal(cause)
        kept = [saved, *saved.get("ranks", ())]
        own = kept[rank] if rank < len(kept) else {"state": {}, "rng": _rng_state()}
        states = {**saved["state"], **own["state"]}
        loads = [(n, p, saved[f"{n}_state_dict"]) for n, p in self._own_parts().items()]
        loads += [(f"state {n!r}", p, states[n]) for n, p in self._registered.items()]
        for name, part, state in loads:
            try:
                if part is not None:
                    part.load_state_dict(state)
            except Exception as error:
                detail = " ".join(str(error).split()).rstrip(".")
                raise refusal(f"its {name} does not fit ({detail})") from error
        _set_rng_state(own["rng"])
        return RunProgress(
            **{**saved["progress"], "history": _history_from_table(saved["progress"])}
        )

    def _own_parts(self) -> dict[str, Stateful | None]:
        trainer = self._stepper.trainer
        return {
            "model": self._stepper.module,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.scheduler,
        }

    def _classes(self) -> dict[str, str | None]:
        # torch loads one optimizer's state into another without complaint, and fails steps later.
        trainer = self._stepper.trainer
        parts = {"optimizer": trainer.optimizer, "scheduler": trainer.scheduler}
        return {name: None if part is None else type(part).__name__ for name, part in parts.items()}

    def _misfit(self, saved: dict[str, Any], fresh: RunProgress) -> str | None:
        """Say how the checkpoint differs from this run, before any of it is loaded."""
        if "progress" not in saved:
            return "it does not record a run's progress"
        before, now = saved["model_state_dict"], self._stepper.module.state_dict()
        if odd := sorted(before.keys() ^ now.keys()):
            return f"it holds a different model (only one of the two has {odd[0]!r})"
        for key, value in self._stepper.module.named_parameters():
            if key in before and not torch.nn.parameter.is_lazy(value):
                shapes = tuple(before[key].shape), tuple(value.shape)
                if shapes[0] != shapes[1]:
                    return f"it holds a different model ({key!r} was {shapes[0]}, not {shapes[1]})"
        for name, kind in self._classes().items():
            if saved["classes"][name] != kind:
                return f"its {name} is {saved['classes'][name]}, not {kind}"
        if saved["state"].keys() != self._registered.keys():
            return f"its state is {list(saved['state'])}, not {list(self._registered)}"
        for field in ("columns", "best_column", "maximize"):
            if saved["progress"][field] != getattr(fresh, field):
                return f"it has {field} {saved['progress'][field]!r}, not {getattr(fresh, field)!r}"
        return None


def _without_repeats(other: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    """Leave out the registered state that a rank has in common with rank 0."""
    differing = {
        name: state
        for name, state in other["state"].items()
        if not torch.equal(encode(state), encode(first["state"][name]))
    }
    return {**other, "state": differing}


def _history_as_table(progress: RunProgress) -> dict[str, torch.Tensor]:
    # Every checkpoint holds every row, and two tensors save far faster than as many dicts.
    cells = np.array([list(row.values()) for row in progress.history], dtype=object)
    empty = np.equal(cells, np.array(None))
    values = np.where(empty, 0.0, cells).astype(np.float64)
    return {"values": torch.from_numpy(values), "empty": torch.from_numpy(empty)}


def _history_from_table(saved: dict[str, Any]) -> list[Row]:
    table = saved["history"]
    history = []
    for values, empty in zip(table["values"].tolist(), table["empty"].tolist(), strict=True):
        cells = [None if blank else value for value, blank in zip(values, empty, strict=True)]
        history.append(dict(zip(saved["columns"], [int(values[0]), *cells[1:]], strict=True)))
    return history


def _rng_state() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words, dtype=np.uint32), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],  # type: ignore[no-untyped-call]
    }


def _set_rng_state(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"]:
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


class _GeneratorState:
    """A random generator of the user's own, in a checkpoint."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._generator, torch.Generator):
            return {"generator": self._generator.get_state()}
        if isinstance(self._generator, np.random.Generator):
            return {"generator": self._generator.bit_generator.state}
        return {"generator": self._generator.getstate()}

    def load_state_dict(self, state: Any, /) -> None:
        if isinstance(self._generator, torch.Generator):
            self._generator.set_state(state["generator"])
        elif isinstance(self._generator, np.random.Generator):
            self._generator.bit_generator.state = state["generator"]
        else:
            self._generator.setstate(state["generator"])
