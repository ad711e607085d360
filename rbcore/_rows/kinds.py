"""What each kind of buffer asks of its rows: nothing, or that they are an environment's steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rbcore._errors import SchemaError
from rbcore._rows.excerpts import listing
from rbcore._rows.fields import (
    Field,
    Path,
    export_schema,
    infer_fields,
    label,
    not_columns,
    parse_fields,
)

_STEP_SCALARS = {"reward": "float32", "terminated": "bool", "truncated": "bool"}
_STEP_FIELDS = ("obs", "next_obs", *_STEP_SCALARS)
_FOREIGN_NAMES = {
    "rew": "Rename 'rew' to 'reward'.",
    "done": "Replace 'done' with 'terminated' (a true end) and 'truncated' (a time limit).",
}


class RowKind:
    """Rows with any fields."""

    has_episodes = False  # whether rows come in streams, and share frames
    implied: tuple[str, ...] = ()  # the fields that a schema need not name
    fixed: tuple[str, ...] = ()  # those that `update` cannot change

    def parse(self, schema: object) -> list[Field]:
        """Return the fields of a `schema=`, with those that it implies."""
        return self._complete(parse_fields(schema))

    def infer(self, data: object, *, columns: bool = False) -> dict[str, Any]:
        """Return the schema that fits one row, or a batch of columns."""
        if isinstance(data, Mapping):
            self._check_first(data)
        elif columns:
            raise not_columns(data)
        return export_schema(self._complete(infer_fields(data, columns, self.implied)))

    def declared_as(self, field: Field) -> tuple[str, ...]:
        """Return the path in a `schema=` that sets this field's dtype."""
        return field.path

    def is_plain(self, field: Field) -> bool:
        """Whether the first release has such a field."""
        is_vector = self.has_episodes and field.path == ("reward",) and field.shape
        return not (field.is_variable or field.dtype.kind == "V" or is_vector)

    def _check_first(self, row: Mapping[Any, object]) -> None:
        """Refuse a first row that lacks what every row of this kind has."""

    def _complete(self, fields: list[Field]) -> list[Field]:
        return fields


class StepKind(RowKind):
    """Steps, each with two observations, a reward and two flags."""

    has_episodes = True
    implied = ("next_obs", *_STEP_SCALARS)
    fixed = ("obs", "next_obs", "terminated", "truncated")

    def declared_as(self, field: Field) -> tuple[str, ...]:
        return ("obs", *field.path[1:]) if field.path[0] == "next_obs" else field.path

    def _check_first(self, row: Mapping[Any, object]) -> None:
        if missing := [name for name in _STEP_FIELDS if name not in row]:
            faults = ", and ".join(f"{label((name,))} is missing" for name in missing)
            advice = "".join(f" {fix}" for name, fix in _FOREIGN_NAMES.items() if name in row)
            raise SchemaError(f"{faults}: every step has {list(_STEP_FIELDS)}.{advice}")

    def _complete(self, fields: list[Field]) -> list[Field]:
        names = {field.path[0] for field in fields}
        if "obs" not in names:
            raise SchemaError("field 'obs' is missing: every step has one.")
        if "discount" in names:
            raise SchemaError(
                "field 'discount' is computed by the buffer. Give yours another name."
            )
        implied = [f._replace(path=("next_obs", *f.path[1:])) for f in fields if f.path[0] == "obs"]
        shapes = {f.path: f.shape for f in fields if f.path == ("reward",)}
        for name, dtype in _STEP_SCALARS.items():
            implied.append(Field((name,), np.dtype(dtype), shapes.get((name,), ())))
        for field in fields:
            if field.is_variable and field.path[0] in _STEP_FIELDS:
                raise SchemaError(
                    f"{label(field.path)} varies in length, which only a step's extra fields may. "
                    "Pad it, or use a ReplayBuffer."
                )
            if field.path[0] == "next_obs" and field not in implied:
                raise SchemaError(
                    f"{label(field.path)} is not like 'obs'. Leave it out of the schema."
                )
            is_vector = field.path == ("reward",) and len(field.shape) == 1 and field.shape[0] > 0
            if field.path[0] in _STEP_SCALARS and (field.shape or field.path[1:]) and not is_vector:
                raise SchemaError(f"field {field.path[0]!r} must be one value for each step.")
        return [field for field in fields if field.path[0] not in self.implied] + implied


# By their names on the wire and in snapshots.
KINDS: dict[str, RowKind] = {"rows": RowKind(), "steps": StepKind()}


def fields_to_compress(kind: RowKind, fields: Sequence[Field], names: Sequence[Path]) -> set[Path]:
    """Return the paths of the fields within these, but for those too small to gain by it."""
    chosen = set()
    for name in names:
        wanted = kind.declared_as(Field(name, np.dtype(bool), ()))
        if not (found := [f for f in fields if kind.declared_as(f)[: len(name)] == wanted]):
            known = sorted({field.path[0] for field in fields})
            raise SchemaError(f"compress names {label(name)}, but the fields are {listing(known)}.")
        chosen |= {
            f.path for f in found if f.is_variable or math.prod(f.shape) * f.dtype.itemsize > 32
        }
    return chosen - {("reward",)} if kind.has_episodes else chosen
