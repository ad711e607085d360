"""A snapshot's header: the buffer's settings and counters, as JSON."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rbcore._buffer import ArrayBuffer, ReplayBuffer, TransitionBuffer
from rbcore._errors import SnapshotError
from rbcore._rows.fields import Field, parse_schema
from rbcore._samplers.base import Sampler
from rbcore._samplers.ordered import Fifo, Lifo
from rbcore._samplers.prioritized import Prioritized
from rbcore._samplers.uniform import Uniform
from rbcore._snapshot.container import Reader, invalid, require

_CLASSES: dict[str, type[ArrayBuffer]] = {"rows": ReplayBuffer, "steps": TransitionBuffer}
_SAMPLERS: dict[str, type[Sampler]] = {
    "Uniform": Uniform,
    "Prioritized": Prioritized,
    "Fifo": Fifo,
    "Lifo": Lifo,
}
_SETTINGS = {
    "rows": {"capacity", "max_uses", "sampler"},
    "steps": {"capacity", "max_uses", "sampler", "n_step", "gamma", "frame_stack"},
}
_NOT_IN_STEP_RECORDS = {"next_obs", "reward", "terminated", "truncated"}
_LARGEST_COUNTER = 2**62 + 2**61  # leaves int64 room to count on


def describe(
    buffer: ArrayBuffer, state: Mapping[str, Any], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the header's entries, but for those that count the sections' items."""
    layout = buffer._layout()
    return {
        "kind": layout["kind"],
        "settings": _settings(buffer),
        "schema": layout["schema"],
        "inferred": layout["inferred"],
        "random": state["random"].tolist(),
        **{
            key: state[key]
            for key in ("next_id", "filled", "head", "stale_updates", "top_priority")
        },
        "metadata": dict(metadata),
    }


class Header:
    """Entries that have been checked against each other."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries
        self.kind: str = entries["kind"]
        require(self.kind in _CLASSES, f"no buffer is of the kind {self.kind!r}")
        self._settings: dict[str, Any] = entries["settings"]
        require(self._settings.keys() == _SETTINGS[self.kind], "its settings are not a buffer's")
        self._sampler = _new_sampler(**self._settings["sampler"])
        self.weighted = isinstance(self._sampler, Prioritized)
        self.capacity = _integer(self._settings, "capacity", 1, 2**31 - 1)
        self.max_uses: int | None = self._settings["max_uses"]
        self.metadata: dict[str, Any] = dict(entries["metadata"])
        self._inferred = bool(entries["inferred"])
        self._read_schema(entries["schema"])
        self._read_counts(entries)
        self._read_counters(entries)

    def _read_schema(self, schema: Any) -> None:
        self._schema = schema
        self._fields = fields = [] if schema is None else parse_schema(self.kind, schema)
        if self.kind == "steps":
            fields = [field for field in fields if field.path[0] not in _NOT_IN_STEP_RECORDS]
        self.record_bytes = _width(fields)
        self.frame_bytes = _width([field for field in fields if field.path[0] == "obs"])

    def _read_counts(self, entries: dict[str, Any]) -> None:
        steps = self.kind == "steps"
        self.filled = _integer(entries, "filled", 0, self.capacity if self._fields else 0)
        full = self.filled == self.capacity
        self.head = _integer(entries, "head", 0 if full else self.filled, self.filled - full)
        self.stored = _integer(entries, "stored", self.filled if steps else 0, self.filled)
        self.owners = 0 if steps else _integer(entries, "owners", 0, self.stored)
        require(self.owners in (0, self.stored), "only some rows have a writer")
        self.ends = _integer(entries, "ends", 0, self.stored) if steps else 0
        self.streams = _integer(entries, "streams", 0, 2**40 * bool(self._fields)) if steps else 0

    def _read_counters(self, entries: dict[str, Any]) -> None:
        random, top_priority = entries["random"], entries["top_priority"]
        require(
            len(random) == 4 and all(type(word) is int for word in random) and any(random),
            "its generator's state is not four integers, or is all zeros",
        )
        require(0 <= top_priority <= sys.float_info.max, f"its top priority is {top_priority}")
        self.counters = {
            "filled": self.filled,
            "head": self.head,
            "next_id": _integer(entries, "next_id", self.filled, _LARGEST_COUNTER),
            "stale_updates": _integer(entries, "stale_updates", 0, _LARGEST_COUNTER),
            "top_priority": float(top_priority),
            "random": np.array(random, np.uint64),
        }

    @classmethod
    def read(cls, reader: Reader) -> Self:
        text = reader.read(np.uint8, int(reader.read("<u4", 1)[0])).tobytes()
        try:
            return cls(json.loads(text))
        except SnapshotError:
            raise
        except KeyError as error:
            raise invalid(f"its header lacks {error}") from None
        except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise invalid(f"its header is malformed ({error})") from None

    def encode(self) -> NDArray[np.uint8]:
        text = json.dumps(self._entries, allow_nan=False, separators=(",", ":")).encode()
        return np.frombuffer(len(text).to_bytes(4, "little") + text, np.uint8)

    def new_buffer(self) -> ArrayBuffer:
        schema = None if self._inferred else self._schema
        settings = self._settings | {"sampler": self._sampler, "schema": schema}
        try:
            return self.prepare(_CLASSES[self.kind](**settings))
        except SnapshotError:
            raise
        except (TypeError, ValueError) as error:
            raise invalid(f"no buffer can have its settings ({error})") from None

    def prepare(self, buffer: ArrayBuffer) -> ArrayBuffer:
        """Check that a buffer is like the saved one, and give it the schema if it has none."""
        layout = buffer._layout()
        if layout["kind"] != self.kind:
            raise _mismatch("class", _CLASSES[self.kind].__name__, type(buffer).__name__)
        for name, value in _settings(buffer).items():
            if value != self._settings[name]:
                raise _mismatch(name, self._settings[name], value)
        require(
            self.counters["top_priority"] <= layout["priority_limit"], "a priority is too large"
        )
        if self._schema is not None:
            schema = buffer._adopt(self._schema)["schema"]
            if sorted(parse_schema(self.kind, schema)) != sorted(self._fields):
                raise _mismatch("schema", self._schema, schema)
        return buffer


def _mismatch(name: str, saved: object, given: object) -> SnapshotError:
    return SnapshotError(
        f"its {name} is {saved}, but the buffer's is {given}. "
        "Give the buffer the same settings, or start without this snapshot."
    )


def _settings(buffer: ArrayBuffer) -> dict[str, Any]:
    settings = {name: getattr(buffer, name) for name in sorted(_SETTINGS[buffer._layout()["kind"]])}
    sampler = buffer.sampler
    name = next(name for name, cls in _SAMPLERS.items() if isinstance(sampler, cls))
    options = {"alpha": sampler.alpha} if isinstance(sampler, Prioritized) else {}
    return settings | {"sampler": {"name": name, **options}}


def _new_sampler(name: str, **settings: Any) -> Sampler:
    if name not in _SAMPLERS:
        raise SnapshotError(f"this release has no sampler {name!r}. Upgrade aionet-rl.")
    return _SAMPLERS[name](**settings)


def _integer(entries: Mapping[str, Any], key: str, least: int, most: int) -> int:
    value: int = entries[key]
    require(
        type(value) is int and least <= value <= most,
        f"its {key!r} is {value!r}, where {least:,} to {most:,} would be possible",
    )
    return value


def _width(fields: list[Field]) -> int:
    return sum(field.dtype.itemsize * math.prod(field.shape) for field in fields)
