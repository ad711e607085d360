"""Random generators: the global ones, a loader's own, and those that the user has registered."""

import random
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | random.Random


def global_state() -> dict[str, Any]:
    """This is quick enough for every step. `for_saving` makes it fit for a checkpoint."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],  # type: ignore[no-untyped-call]
    }


def for_saving(state: dict[str, Any]) -> dict[str, Any]:
    version, words, gaussian = state["python"]
    return {**state, "python": (version, np.asarray(words, dtype=np.uint32), gaussian)}


def set_global_state(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(map(int, words)), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"]:
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def samplers_of(loader: object) -> list[Any]:
    """Return `loader` and the samplers within it, each once."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    parts = (loader, batch_sampler, *samplers)
    return list({id(part): part for part in parts if part is not None}.values())


def generators_of(loader: object) -> list[torch.Generator]:
    """Return those that a `DataLoader` and its samplers shuffle with."""
    found = (getattr(part, "generator", None) for part in samplers_of(loader))
    own = (each for each in found if isinstance(each, torch.Generator))
    return list({id(each): each for each in own if each is not torch.default_generator}.values())


class GeneratorState:
    """A random generator of the user's own, in a checkpoint."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.generator, torch.Generator):
            return {"generator": self.generator.get_state()}
        if isinstance(self.generator, np.random.Generator):
            return {"generator": self.generator.bit_generator.state}
        return {"generator": self.generator.getstate()}

    def load_state_dict(self, state: Any, /) -> None:
        if isinstance(self.generator, torch.Generator):
            self.generator.set_state(state["generator"])
        elif isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = state["generator"]
        else:
            self.generator.setstate(state["generator"])
