"""A snapshot's header: a buffer's settings, and the entries that its parts add, as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._buffer import BUFFERS, ArrayBuffer
from rbcore._errors import SnapshotError, invalid, require, require_integer
from rbcore._rows.kinds import KINDS
from rbcore._samplers import SAMPLERS, settings_of
from rbcore._samplers.base import Sampler
from rbcore._snapshot.container import SnapshotReader

_STORAGE = ("capacity_bytes", "compress")
_SINCE_VERSION_2 = {"runs", "breaks", "aged"}


def describe(buffer: ArrayBuffer) -> dict[str, Any]:
    """Return the entries that say what sort of buffer this is."""
    description, sampler = buffer._core.description(), buffer.sampler
    known = next(known for known in SAMPLERS.values() if isinstance(sampler, known))
    options = {name: getattr(sampler, name) for name in settings_of(known)}
    settings = buffer._core.settings() | {"sampler": {"name": known.__name__, **options}}
    # These change no row, so they need not match, and older releases may ignore them.
    storage = {"capacity_bytes": buffer._core.capacity_bytes, "compress": buffer._core.compress}
    return ({"storage": storage} if any(storage.values()) else {}) | {
        "kind": description["kind"],
        "settings": dict(sorted(settings.items())),
        "schema": description["schema"],
        "inferred": description["inferred"],
    }


def version_of(header: Mapping[str, Any]) -> int:
    """Return the oldest format that has all these entries, so that old releases read most files."""
    if header["schema"] is not None:
        kind = KINDS[header["kind"]]
        if not all(map(kind.is_plain, kind.parse(header["schema"]))):
            return 3
    return 1 if _SINCE_VERSION_2.isdisjoint(header) else 2


def encode(header: Mapping[str, Any]) -> NDArray[np.uint8]:
    text = json.dumps(header, allow_nan=False, separators=(",", ":")).encode()
    return np.frombuffer(len(text).to_bytes(4, "little") + text, np.uint8)


def read_header(
    reader: SnapshotReader,
    into: ArrayBuffer | None,
    cls: type[ArrayBuffer] | None,
    *,
    storage_dir: Any = None,
    adapt: bool = False,
) -> tuple[dict[str, Any], ArrayBuffer]:
    """Return a checked header, and `into` or else a new buffer that it fits. Nothing is changed."""
    text = reader.read(np.uint8, int(reader.read("<u4", 1)[0])).tobytes()
    try:
        header = json.loads(text)
        require(header["kind"] in BUFFERS, f"no buffer is of the kind {header['kind']!r}")
        require(version_of(header) <= reader.version, "it has sections of a later format")
        sampler = _new_sampler(**header["settings"]["sampler"])
        buffer = _new_buffer(header, sampler, cls, storage_dir) if into is None else into
        if adapt:
            _widen(header, buffer.capacity)
        _compare(header, buffer, ignored=["max_uses"] if adapt else [])
        header["metadata"] = dict(header["metadata"])
        size = buffer._core.measure(header)
    except SnapshotError:
        raise
    except KeyError as error:
        raise invalid(f"its header lacks {error}") from None
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise invalid(f"its header is malformed ({error})") from None
    require(
        size == reader.left,
        f"its header announces {size:,} bytes of rows, but it holds {reader.left:,}",
    )
    return header, buffer


def _new_sampler(name: str, **settings: Any) -> Sampler:
    for sampler in SAMPLERS.values():
        if sampler.__name__ == name:
            return sampler(**settings)
    raise SnapshotError(f"this release has no sampler {name!r}. Upgrade aionet-rl.")


def _new_buffer(
    header: Mapping[str, Any], sampler: Sampler, cls: type[ArrayBuffer] | None, storage_dir: Any
) -> ArrayBuffer:
    """It has no schema yet, so no memory is set aside for rows until their sizes are checked."""
    base = BUFFERS[header["kind"]]
    try:
        # As with any pickle, a subclass's own `__init__` is not called.
        buffer = base.__new__(cls or base)
        storage = {key: header.get("storage", {}).get(key) or None for key in _STORAGE}
        given = {key: value for key, value in storage.items() if value}
        base.__init__(
            buffer, **header["settings"] | given | {"sampler": sampler, "storage_dir": storage_dir}
        )
    except (TypeError, ValueError) as error:
        raise invalid(f"no buffer can have its settings ({error})") from None
    return buffer


def _widen(header: dict[str, Any], capacity: int) -> None:
    """Lay the saved rows out from the start of a larger ring."""
    if header["settings"]["capacity"] < capacity:
        stored = require_integer(header, "stored", 0, header["settings"]["capacity"])
        header["settings"]["capacity"], header["filled"], header["head"] = capacity, stored, stored


def _compare(header: Mapping[str, Any], buffer: ArrayBuffer, ignored: list[str]) -> None:
    own, kind = describe(buffer), header["kind"]
    if own["kind"] != kind:
        raise _mismatch("class", BUFFERS[kind].__name__, type(buffer).__name__)
    require(header["settings"].keys() == own["settings"].keys(), "its settings are not a buffer's")
    for name, value in own["settings"].items():
        if value != header["settings"][name] and name not in ignored:
            raise _mismatch(name, header["settings"][name], value)
    saved, given, parse = header["schema"], own["schema"], KINDS[kind].parse
    if saved is not None and given is not None and sorted(parse(saved)) != sorted(parse(given)):
        raise _mismatch("schema", saved, given)


def _mismatch(name: str, saved: object, given: object) -> SnapshotError:
    return SnapshotError(
        f"its {name} is {saved}, but the buffer's is {given}. "
        "Give the buffer the same settings, or start without this snapshot."
    )
