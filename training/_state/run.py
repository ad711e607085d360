"""Everything that a resume needs: taking it for a checkpoint, and putting it back."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from rbcore._internal import ArrayBuffer
from training._errors import CheckpointError, SetupError, SetupTypeError
from training._folder.checkpoint import check_saveable
from training._ranks.codec import encode
from training._state import generators
from training._state.buffers import BufferState
from training._state.edits import Edits
from training._state.generators import Generator, GeneratorState
from training._state.hyperparameters import Hyperparameters, settings_of
from training._state.progress import Bookmark, RunProgress
from training._trainer import sharding
from training._trainer.stepper import Stepper
from training._trainer.wrappers import as_saved, respelt


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Registered = Stateful | ArrayBuffer | Generator

Moment = dict[str, Any]
"""The `rng` of a checkpoint, and the part of its `state` that was taken at the same time."""


def is_stateful(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def _as_stateful(part: Registered) -> Stateful:
    if isinstance(part, ArrayBuffer):
        return BufferState(part)
    if isinstance(part, Generator):
        return GeneratorState(part)
    return part


@dataclass(frozen=True)
class Resumed:
    progress: RunProgress
    bookmarks: list[Bookmark]
    """Those of all the ranks that saved, if the checkpoint is from within an epoch."""
    moment: Moment


class RunState:
    """The objects whose state a checkpoint holds."""

    _edits: Edits

    def __init__(
        self,
        stepper: Stepper,
        given: Mapping[str, Registered],
        loaders: Mapping[str, object],
        config: dict[str, Any],
    ) -> None:
        registered = {name: _as_stateful(part) for name, part in given.items()}
        for name, part in registered.items():
            if not is_stateful(part):
                raise SetupTypeError(
                    f"state {name!r} is a {type(part).__name__}, which lacks state_dict() or "
                    "load_state_dict(). Wrap it in an object that has both."
                )
        self._stepper = stepper
        self._registered = registered
        self._loaders = [p for p in registered.values() if any(p is x for x in loaders.values())]
        self._generators = {n: p for n, p in registered.items() if isinstance(p, GeneratorState)}
        found = {name: generators.generators_of(loader) for name, loader in loaders.items()}
        self._shufflers = {name: own for name, own in found.items() if own}
        self.config = config

    @property
    def names(self) -> list[str]:
        return sorted(self._registered)

    def name_of(self, part: object) -> str | None:
        return next((name for name, each in self._registered.items() if each is part), None)

    def begin(self) -> None:
        """Refuse what could not be resumed, and note how the run finds its model."""
        for name, part in self._own_parts().items():
            if part is not None and not is_stateful(part):
                raise SetupError(
                    f"the {name}, a {type(part).__name__}, lacks state_dict() or "
                    "load_state_dict(), so the run could not be resumed. Give it both."
                )
        optimizers = {n: p for n, p in self._all_parts().items() if isinstance(p, Optimizer)}
        self._edits = Edits(self._stepper.module, optimizers, self._stepper.device)

    def check_after_first_update(self) -> None:
        """An optimizer has no state until then."""
        parts = self._own_parts()
        for name in ("optimizer", "scheduler"):
            if (part := parts[name]) is not None and not self._is_sharded:
                check_saveable(part.state_dict(), f"{name}_state_dict")

    def settings(self) -> Hyperparameters:
        """Return those that the optimizers and schedulers have now, registered ones included."""
        return settings_of(self._all_parts())

    def moment(self) -> Moment:
        """Return the state of every generator."""
        rng = generators.global_state()
        if self._shufflers:
            rng["loaders"] = {n: [g.get_state() for g in own] for n, own in self._shufflers.items()}
        return {"rng": rng, "state": {n: p.state_dict() for n, p in self._generators.items()}}

    def return_to(self, moment: Moment, *, sparing: str | None = None) -> None:
        """Set every generator, but for those that the loader called `sparing` shuffles with."""
        spared = {g: g.get_state() for g in self._shufflers.get(sparing or "", ())}
        generators.set_global_state(moment["rng"])
        for name, states in moment["rng"].get("loaders", {}).items():
            for generator, state in zip(self._shufflers.get(name, ()), states, strict=False):
                generator.set_state(state)
        for name, part in self._generators.items():
            part.load_state_dict(moment["state"][name])
        for generator, state in spared.items():
            generator.set_state(state)

    def capture_rank(self, bookmark: Bookmark | None, earlier: Moment) -> dict[str, Any]:
        """Return the part of a checkpoint that may differ between ranks.

        `earlier` has what has since run ahead of the last batch that counts.
        """
        if self._is_sharded:
            sharding.reshard(self._stepper.module)
        kept = earlier.get("state", {})
        state = {n: kept[n] if n in kept else p.state_dict() for n, p in self._registered.items()}
        rng = earlier.get("rng") or self.moment()["rng"]
        own = {"state": state, "rng": generators.for_saving(rng)}
        if edits := self._edits.capture():
            own["edits"] = edits
        if bookmark is not None:
            own["bookmark"] = dict(vars(bookmark))
        return own

    def lend_shards(self) -> None:
        """On the other ranks, while rank 0 calls `capture`."""
        if self._is_sharded:
            self._own_states()

    def capture(self, progress: RunProgress, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a checkpoint's contents, from each rank's `capture_rank`. Little is copied."""
        first, *others = ranks
        return {
            **self._own_states(),
            "config": self.config,
            "epoch": progress.epoch,
            **first,
            "ranks": [_without_repeats(other, first) for other in others],
            "classes": self._classes(),
            "progress": progress.for_saving(),
        }

    def restore(
        self, saved: dict[str, Any], fresh: RunProgress, *, source: str, rank: int
    ) -> Resumed:
        """Put a checkpoint's contents back.

        Raises:
            CheckpointError: it belongs to a run that was set up differently.
        """
        if cause := self._misfit(saved, fresh):
            raise refusal(source, cause)
        kept = [saved, *saved.get("ranks", ())]
        own = kept[rank] if rank < len(kept) else {**saved, "rng": generators.global_state()}
        states = {**saved["state"], **own["state"]}
        for name, load, state in self._loads(saved, own.get("edits", {}), states):
            try:
                load(state)
            except Exception as error:
                detail = " ".join(str(error).split()).rstrip(".")
                raise refusal(source, f"its {name} does not fit ({detail})") from error
        for loader in self._loaders:
            loader.state_dict()  # torchdata's loads only now, and draws seeds as it does.
        moment = {"rng": own["rng"], "state": {name: states[name] for name in self._generators}}
        self.return_to(moment)
        bookmarks = [Bookmark(**each["bookmark"]) for each in kept if "bookmark" in each]
        return Resumed(RunProgress.from_saved(saved["progress"]), bookmarks, moment)

    @property
    def _is_sharded(self) -> bool:
        return sharding.is_sharded(self._stepper.trainer.model)

    def _own_parts(self) -> dict[str, Stateful | None]:
        trainer = self._stepper.trainer
        return {
            "model": as_saved(trainer.model),
            "optimizer": trainer.optimizer,
            "scheduler": trainer.scheduler,
            **({} if self._stepper.scaler is None else {"scaler": self._stepper.scaler}),
        }

    def _all_parts(self) -> dict[str, Stateful | None]:
        registered = {f"state[{name!r}]": part for name, part in self._registered.items()}
        return {**self._own_parts(), **registered}

    def _own_states(self) -> dict[str, Any]:
        trainer, whole = self._stepper.trainer, {}
        if self._is_sharded:
            whole["model"] = sharding.whole_model_state(trainer.model)
            if trainer.optimizer is not None:
                whole["optimizer"] = sharding.whole_optimizer_state(trainer.optimizer)
        for name, part in self._own_parts().items():
            if name not in whole:
                whole[name] = {} if part is None else part.state_dict()
        return {
            f"{name}_state_dict": None if part is None else whole[name]
            for name, part in self._own_parts().items()
        }

    def _loads(
        self, saved: dict[str, Any], edits: dict[str, Any], states: dict[str, Any]
    ) -> Iterator[tuple[str, Callable[[Any], object], Any]]:
        module, optimizer = self._stepper.module, self._stepper.trainer.optimizer
        loads: dict[str, Callable[[Any], object]] = {
            name: part.load_state_dict
            for name, part in self._own_parts().items()
            if part is not None
        }
        loads["model"] = lambda state: module.load_state_dict(respelt(state, module))
        if self._is_sharded:
            loads["model"] = functools.partial(sharding.load_whole_model_state, module)
            if optimizer is not None:
                loads["optimizer"] = functools.partial(
                    sharding.load_whole_optimizer_state, optimizer
                )
        yield "model", loads.pop("model"), saved["model_state_dict"]
        yield "record of what callbacks changed", self._edits.restore, edits
        for name, load in loads.items():
            if (key := f"{name}_state_dict") in saved:  # A run that was not in fp16 has no scaler.
                yield name, load, saved[key]
        for name, part in self._registered.items():
            yield f"state {name!r}", part.load_state_dict, states[name]

    def _classes(self) -> dict[str, str | None]:
        # torch loads one optimizer's state into another without complaint, and fails steps later.
        trainer = self._stepper.trainer
        parts = {"optimizer": trainer.optimizer, "scheduler": trainer.scheduler}
        return {name: None if part is None else type(part).__name__ for name, part in parts.items()}

    def _misfit(self, saved: dict[str, Any], fresh: RunProgress) -> str | None:
        """Say how the checkpoint differs from this run, before any of it is loaded."""
        if "progress" not in saved:
            return "it does not record a run's progress"
        module = self._stepper.module
        before, now = respelt(saved["model_state_dict"], module), module.state_dict()
        if odd := sorted(before.keys() ^ now.keys()):
            return f"it holds a different model (only one of the two has {odd[0]!r})"
        for key, value in module.named_parameters():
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


def refusal(source: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"cannot resume from {source!r}: {cause}. Set the run up as it was, "
        "or choose another folder. No file was changed."
    )


def _without_repeats(other: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    """Leave out the registered state that a rank has in common with rank 0."""
    differing = {
        name: state
        for name, state in other["state"].items()
        if not torch.equal(encode(state), encode(first["state"][name]))
    }
    return {**other, "state": differing}
