"""The settings of a `RolloutQueue`, checked against each other and against its schema."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from aionet._internal import check_amount, check_count, check_name

VERSION, TOKENS = "version", "tokens"


@dataclass(frozen=True)
class Rules:
    """`has_version` and `has_tokens` say whether writers give fields of those names."""

    size: int
    group_by: str | None
    group_size: int
    late: tuple[str, ...]
    weights: str | None
    max_lag: int | None
    rows_per_version: int | None
    expire: float | None
    has_version: bool
    has_tokens: bool

    @classmethod
    def of(
        cls,
        size: int,
        schema: dict[str, Any],
        *,
        group_by: str | None,
        group_size: int,
        late: Collection[str],
        weights: str | None,
        max_lag: int | None,
        rows_per_version: int | None,
        expire: float | None,
    ) -> Self:
        if not isinstance(late, list | tuple | set | frozenset):
            raise TypeError(
                f"late must be a list of fields, such as ['reward'], not {late!r:.100}."
            )
        fields = {name: entry for name, entry in schema.items() if not isinstance(entry, dict)}
        for name in late if group_by is None else (*late, group_by):
            if not (isinstance(name, str) and name in fields):
                known = ", ".join(map(repr, fields))
                raise ValueError(f"there is no field {name!r:.100}. Name one of {known}.")
        given = {name: entry for name, entry in fields.items() if name not in late}
        if len(set(late)) == len(schema):
            raise ValueError("every field is late, so a writer would have nothing to add.")
        if group_by is not None and not (
            _is_integer(key := given.get(group_by)) or key == ("str", ())
        ):
            raise ValueError(f"group_by needs an integer or a str that is not late: {group_by!r}.")
        group_size = check_count("group_size", group_size, most=size)
        if group_size > 1 and group_by is None:
            raise ValueError("group_size needs group_by, the field that a group's rows share.")
        if group_size > 1 and expire is None:
            raise ValueError(
                "group_size above 1 needs expire, or a dead writer's groups would stay for ever."
            )
        if expire is not None and not (expire := check_amount("expire", expire)):
            raise ValueError("expire must be above 0 seconds.")
        if max_lag is not None:
            max_lag = check_count("max_lag", max_lag, least=0)
            weights = "policy" if weights is None else weights
        has_version = _is_integer(given.get(VERSION))
        if weights is not None:
            weights = check_name("the weights", weights)
            if not has_version:
                raise ValueError(
                    f"weights and max_lag need each row's version: add {VERSION!r}: 'int64' to the "
                    "schema, and do not make it late."
                )
        if rows_per_version is not None:
            rows_per_version = check_count("rows_per_version", rows_per_version)
        return cls(
            size,
            group_by,
            group_size,
            tuple(sorted(set(late))),
            weights,
            max_lag,
            rows_per_version,
            expire,
            has_version,
            has_tokens=TOKENS in given and bool(given[TOKENS][1]),
        )

    @property
    def most_groups(self) -> int:
        return self.size // self.group_size

    def check_late(self, name: object) -> str:
        if not (isinstance(name, str) and name in self.late):
            known = ", ".join(map(repr, self.late)) or "none"
            raise ValueError(
                f"field {name!r:.100} is not late. Only late fields can be missing or updated, and "
                f"this queue has {known}. Nothing was changed."
            )
        return name


def _is_integer(entry: Any) -> bool:
    is_number = entry is not None and entry[0] not in ("str", "bytes", "bfloat16")
    return is_number and not entry[1] and np.dtype(entry[0]).kind in "iu"
