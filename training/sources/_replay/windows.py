"""A loader's window arguments, and drawing such windows from a table or a client."""

from dataclasses import dataclass, field
from typing import Any

from rbcore import Batch
from rbcore._internal import Holder
from training._errors import SetupError, SetupTypeError, whole_number

Key = str | tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Windows:
    """What a loader draws. Without a `length`, that is single rows."""

    length: int | None = None
    burn_in: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    """The keywords for `sample_windows`."""


def check_windows(
    length: int | None, by: Key | None, pad: bool, stride: int, burn_in: int
) -> Windows:
    if not (by is None or isinstance(by, str | tuple)):
        raise SetupTypeError(f"by must be a field's name, or a tuple of keys, not {by!r}.")
    stride = whole_number("stride", stride, least=1)
    burn_in = whole_number("burn_in", burn_in, least=0)
    # Defaults are left out, since not every source takes every keyword.
    chosen = {"by": by, "pad": bool(pad), "stride": stride, "burn_in": burn_in}
    defaults = {"by": None, "pad": False, "stride": 1, "burn_in": 0}
    options = {name: value for name, value in chosen.items() if value != defaults[name]}
    if length is not None:
        length = whole_number("length", length, least=1)
        return Windows(length, burn_in, {"length": length, **options})
    if options:
        raise SetupError(f"{next(iter(options))}= is for windows. Give length=, or leave it out.")
    return Windows()


class WindowHolder(Holder):
    """Its `sample` draws windows. Those cannot be leased."""

    def __init__(self, source: Any, table: str | None, windows: Windows) -> None:
        super().__init__(source, table)
        self._options = windows.options

    async def describe(self) -> None:
        return None

    async def sample(self, count: int, beta: float) -> Batch:
        return await self.sample_windows(count, beta, **self._options)
