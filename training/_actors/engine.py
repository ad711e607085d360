"""What the supervision asks of a way to run actors, and what those ways share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from training._errors import SetupTypeError

# The actors are the parallelism: thread pools of their own would only compete for cores.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Failure:
    what: str  # follows the actor's name in a sentence
    traceback: str = ""
    while_loading: bool = False  # `act` was never called


class Engine(Protocol):
    async def run(self, index: int, name: str) -> Failure | None:
        """Run one actor once, and return how it failed. Cancelling kills it, and waits for that."""


def pack_call(
    act: Callable[..., object], args: tuple[object, ...], dumps: Callable[[object], bytes]
) -> bytes:
    try:
        return dumps((act, args))
    except Exception as error:
        raise SetupTypeError(
            f"act and args must be pickled to reach an actor's process, and cannot be: {error}."
            " Define act at the top level of a module, and pass it plain values, such as an "
            "address in place of a client."
        ) from error
