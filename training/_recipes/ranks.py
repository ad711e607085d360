"""Where this process stands among those of torchrun, and what the first one tells the others."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from training._errors import InputError, RunFailed, SetupError

_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 1800


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return cls()
        keys = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        try:
            return cls(*(int(os.environ.get(key, 0)) for key in keys))
        except ValueError:
            raise InputError(f"{', '.join(keys)} must be numbers, as torchrun sets them.") from None

    def share(self, subject: str, find: Callable[[], Any]) -> Any:
        """Return what `find` gives on rank 0, which JSON must hold. Its refusal ends every rank.

        It blocks. Each subject can be shared once.
        """
        if self.size == 1:
            return find()
        from training._ranks.many import rendezvous

        store = rendezvous()[0]
        key = f"aionet-recipe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{subject}"
        if self.rank:
            return _await_answer(store, key, subject)
        try:
            value = find()
        except (InputError, SetupError) as error:
            store.set(key, json.dumps({"refusal": str(error)}))
            raise
        store.set(key, json.dumps({"value": value}))
        return value


def _await_answer(store: Any, key: str, subject: str) -> Any:
    deadline = time.monotonic() + _ANSWER_SECONDS
    try:
        while not store.check([key]):  # `get` would wait too, but deaf to signals
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_SECONDS)
        answer = json.loads(store.get(key))
    except (RuntimeError, TimeoutError):
        raise RunFailed(f"rank 0 did not send the run's {subject}. See its output.") from None
    if "refusal" in answer:
        raise InputError(f"rank 0: {answer['refusal']}")
    return answer["value"]
