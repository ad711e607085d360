"""A random generator of the user's own, in a checkpoint."""

import random
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | random.Random


class GeneratorState:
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
