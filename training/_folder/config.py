"""The user's settings, in the types that both TOML and a checkpoint can hold."""

import datetime
import enum
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tomli_w

from training._errors import SetupTypeError

MARK = "# The settings of an aionet run"
_HEADER = f"{MARK} (format 1).\n"


def plain_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of `config` in built-in types. Paths and dates become strings."""
    if config is not None and not isinstance(config, Mapping):
        raise SetupTypeError(f"config must be a mapping, not a {type(config).__name__}.")
    return dict(_plain(config or {}, "config"))


def config_as_toml(config: dict[str, Any]) -> str:
    """Return the text of `config.toml`. TOML has no null, so unset settings are left out."""
    return _HEADER + tomli_w.dumps(_without_none(config))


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
