"""The files that describe a run: the user's settings, and what the columns of `lc.csv` mean."""

import dataclasses
import datetime
import enum
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
import tomli_w

from aionet._internal import replacing
from training._errors import SetupTypeError

if TYPE_CHECKING:
    from training._metrics.recorder import ErrorRecorder

GUIDE_FILE = "columns.json"
_GUIDE_FORMAT = 1

CONFIG_MARK = "# The settings of an aionet run"
_CONFIG_HEADER = f"{CONFIG_MARK} (format 1).\n"


def plain_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `config` in types that TOML and a checkpoint hold. Paths and dates become strings."""
    if config is not None and not isinstance(config, Mapping):
        raise SetupTypeError(f"config must be a mapping, not a {type(config).__name__}.")
    return dict(_plain(config or {}, "config"))


def config_as_toml(config: dict[str, Any]) -> str:
    """Return the text of `config.toml`. TOML has no null, so unset settings are left out."""
    return _CONFIG_HEADER + tomli_w.dumps(_without_none(config))


def _plain(value: Any, where: str) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(part, f"{where}[{key!r}]") for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, f"{where}[{index}]") for index, part in enumerate(value)]
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), where)
    if isinstance(value, enum.Enum):
        return _plain(value.value, where)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise SetupTypeError(
        f"{where} is a {type(value).__name__}, which config.toml cannot hold. "
        "Use strings, numbers, booleans, and lists and dicts of those."
    )


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(part) for key, part in value.items() if part is not None}
    if isinstance(value, list):  # Leaving one out would move those after it.
        return ["None" if part is None else _without_none(part) for part in value]
    return value


@dataclasses.dataclass(frozen=True)
class ColumnGuide:
    """The contents of `columns.json`, for readers without torch."""

    loaders: list[str]
    units: dict[str, str]
    """By metric, in order. A metric without a unit has the empty string."""
    best: tuple[str, str] | None = None
    maximize: bool = False
    scores: list[tuple[str, str]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        loaders: Iterable[str],
        recorder: "ErrorRecorder",
        scores: Iterable[tuple[str, str]],
        best: tuple[str, str] | None,
        maximize: bool,
    ) -> Self:
        units = {name: str(metric.unit or "") for name, metric in recorder._metrics.items()}
        return cls(list(loaders), units, best and (best[0], best[1]), bool(maximize), list(scores))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError` unless `text` is what `write` writes."""
        match record := json.loads(text):
            case {
                "format": version,
                "loaders": list(loaders),
                "units": dict(units),
                "best": None | [str(), str()] as best,
                "maximize": bool(maximize),
            } if version == _GUIDE_FORMAT and all(
                type(x) is str for x in [*loaders, *units.values()]
            ):
                scores = msgspec.convert(record.get("scores", []), list[tuple[str, str]])
                return cls(loaders, units, (best[0], best[1]) if best else None, maximize, scores)
        raise ValueError(f"it is not in format {_GUIDE_FORMAT}")

    def write(self, folder: Path) -> None:
        with replacing(folder / GUIDE_FILE) as file:
            record = {"format": _GUIDE_FORMAT, **dataclasses.asdict(self)}
            if not self.scores:
                del record["scores"]
            file.write(json.dumps(record, indent=2).encode() + b"\n")

    def columns(self) -> Iterator[tuple[str, str, str]]:
        """Yield each metric column's name, loader and metric."""
        for loader in self.loaders:
            for metric in self.units:
                yield f"{loader}_{metric}", loader, metric
        for loader, name in self.scores:
            yield f"{loader}_{name}", loader, name
