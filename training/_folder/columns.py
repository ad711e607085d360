"""What the columns of `lc.csv` mean. `columns.json` keeps it, for readers without torch."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from aionet._internal import replacing

if TYPE_CHECKING:
    from training._metrics.recorder import ErrorRecorder

GUIDE_FILE = "columns.json"
_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class ColumnGuide:
    loaders: list[str]
    units: dict[str, str]
    """By metric, in order. A metric without a unit has the empty string."""
    best: tuple[str, str] | None = None
    maximize: bool = False

    @classmethod
    def of(
        cls,
        loaders: Iterable[str],
        recorder: "ErrorRecorder",
        best: tuple[str, str] | None,
        maximize: bool,
    ) -> Self:
        units = {name: str(metric.unit or "") for name, metric in recorder._metrics.items()}
        return cls(list(loaders), units, best and (best[0], best[1]), bool(maximize))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError` unless `text` is what `write` writes."""
        match json.loads(text):
            case {
                "format": version,
                "loaders": list(loaders),
                "units": dict(units),
                "best": None | [str(), str()] as best,
                "maximize": bool(maximize),
            } if version == _FORMAT and all(type(x) is str for x in [*loaders, *units.values()]):
                return cls(loaders, units, (best[0], best[1]) if best else None, maximize)
        raise ValueError(f"it is not in format {_FORMAT}")

    def write(self, folder: Path) -> None:
        with replacing(folder / GUIDE_FILE) as file:
            record = {"format": _FORMAT, **dataclasses.asdict(self)}
            file.write(json.dumps(record, indent=2).encode() + b"\n")

    def columns(self) -> Iterator[tuple[str, str, str]]:
        """Yield each metric column's name, loader and metric."""
        for loader in self.loaders:
            for metric in self.units:
                yield f"{loader}_{metric}", loader, metric
