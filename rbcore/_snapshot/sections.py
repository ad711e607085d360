"""A buffer's rows, between its arrays and a snapshot's sections, a block at a time.

A snapshot lists rows oldest first, and leaves out whatever can be rebuilt. Compiled code trusts
the state that `read` returns, so every index in it is checked here.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rbcore._buffer import ArrayBuffer
from rbcore._snapshot.container import CHUNK, Reader, Writer, require
from rbcore._snapshot.header import Header

Array = NDArray[Any]
Indices = NDArray[np.int64]
State = Mapping[str, Any]

_BLOCK_ROWS = 65536
_GONE, _OPEN, _HIDDEN = range(3)
_LARGEST_MASS = 2e298  # any number of these that a buffer can hold has a finite sum

# A step in the file.
_STEP = np.dtype([("ahead", "<u4"), ("reward", "<f4"), ("terminated", "u1"), ("orphan", "u1")])

# A step, and the start of a tail, in memory: see _store/episodes.pyx.
_LINK = np.dtype([("next", "i4"), ("previous", "i4"), ("reward", "f4"), ("terminated", "i4")])
_FIRST, _LOST = -1, -2
_TAIL_KEY_BYTES = 16


def count(buffer: ArrayBuffer, state: State) -> dict[str, int]:
    """Return the header's entries that say how long the sections are."""
    filled = state["filled"]
    if buffer._layout()["kind"] == "steps":
        ends = int(np.count_nonzero(_links(state)["next"] < 0)) if filled else 0
        streams = len(state.get("streams", ()))
        return {"stored": filled, "ends": ends, "streams": streams}
    # A deleted row still parts windows, unless it is older than all that are held.
    is_held = np.roll(state["status"] != _GONE, -state["head"])
    stored = filled - int(is_held.argmax()) if state["held"] else 0
    has_owners = len(state.get("owners", ())) > 0
    return {"stored": stored, "owners": stored * has_owners}


def size(header: Header) -> int:
    row = 1 + header.record_bytes + 4 * bool(header.max_uses) + 8 * header.weighted
    if header.kind == "rows":
        return header.stored * row + header.owners * 8
    steps = header.stored * (row + _STEP.itemsize)
    return steps + header.ends * header.frame_bytes + header.streams * 24


def owners(state: State) -> set[int]:
    """Return the writers that have an open stream, or that wrote a `ReplayBuffer`'s rows."""
    column = state["streams"][:, 0] if "streams" in state else state.get("owners", ())
    return set(np.unique(column).tolist())


class _Rows:
    """Finds the slots of the rows that a snapshot stores."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._oldest = header.head - header.stored

    def slots(self, positions: Indices) -> Indices:
        return (positions + self._oldest) % self._header.capacity

    def positions(self, slots: Indices) -> Indices:
        return (slots - self._oldest) % self._header.capacity

    def blocks(self, width: int = 1) -> Iterator[Array]:
        """Yield the slots, oldest first, in blocks that suit rows of `width` bytes."""
        step = max(1, min(_BLOCK_ROWS, CHUNK // max(1, width)))
        for start in range(0, self._header.stored, step):
            yield self.slots(np.arange(start, min(start + step, self._header.stored)))

    def write(self, writer: Writer, column: Array) -> None:
        for slots in self.blocks(column[:1].nbytes):
            writer.write(column.take(slots, axis=0))

    def read(self, reader: Reader, column: Array) -> None:
        for slots in self.blocks(column[:1].nbytes):
            column[slots] = reader.read(column.dtype, len(slots), *column.shape[1:])


def write(writer: Writer, header: Header, state: State) -> None:
    if "rows" not in state:
        return
    rows = _Rows(header)
    rows.write(writer, state["status"])
    if header.max_uses:
        rows.write(writer, state["uses"])
    if header.weighted:
        rows.write(writer, state["masses"])
    rows.write(writer, state["rows"])
    if header.owners:
        rows.write(writer, state["owners"])
    if header.kind == "steps":
        _write_episodes(writer, header, rows, state)


def _write_episodes(writer: Writer, header: Header, rows: _Rows, state: State) -> None:
    links = _links(state)
    for slots in rows.blocks():
        block, steps = links[slots], np.empty(len(slots), _STEP)
        steps["ahead"] = np.where(block["next"] < 0, 0, (block["next"] - slots) % header.capacity)
        steps["reward"] = block["reward"]
        steps["terminated"] = block["terminated"]
        steps["orphan"] = block["previous"] == _LOST
        writer.write(steps)
    frames = _tail_frames(header, state)
    for slots in rows.blocks(header.frame_bytes):
        following = links["next"][slots]
        writer.write(frames[~following[following < 0]])
    streams = state["streams"][np.lexsort(state["streams"].T[::-1])]
    held = streams[:, 2] >= 0
    streams[held, 2] = rows.positions(streams[held, 2])
    writer.write(streams)


def read(reader: Reader, header: Header, room: State) -> dict[str, Any]:
    """Fill an empty buffer's arrays, and return the state that it is to take on."""
    rows = _Rows(header)
    state = header.counters | _read_ledger(reader, header, rows)
    if not room:
        return state
    rows.read(reader, room["rows"])
    state["rows"] = room["rows"][: header.filled]
    if header.kind == "steps":
        return state | _read_episodes(reader, header, rows, room)
    if header.owners:
        rows.read(reader, room["owners"])
    return state | {"owners": room["owners"][: header.filled if header.owners else 0]}


def _read_ledger(reader: Reader, header: Header, rows: _Rows) -> dict[str, Any]:
    status = np.zeros(header.filled, np.uint8)
    rows.read(reader, status)
    highest = _HIDDEN if header.kind == "steps" else _OPEN
    require(status.max(initial=0) <= highest, "a row has an unknown status")
    uses = np.zeros(header.filled if header.max_uses else 0, np.int32)
    masses = np.zeros(header.filled if header.weighted else 0)
    if header.max_uses:
        rows.read(reader, uses)
        most = uses.max(initial=0, where=status != _GONE)
        require(uses.min(initial=0) >= 0 and most < header.max_uses, "a use count is out of range")
    if header.weighted:
        rows.read(reader, masses)
        in_range = masses.min(initial=0) >= 0 and masses.max(initial=0) <= _LARGEST_MASS
        require(in_range, "a priority is negative, NaN or too large")
    return {"status": status, "uses": uses, "masses": masses, "held": int(np.count_nonzero(status))}


def _read_episodes(reader: Reader, header: Header, rows: _Rows, room: State) -> dict[str, Any]:
    links = _links(room)[: header.filled]
    links["previous"] = _FIRST
    ends = 0
    for slots in rows.blocks():
        ends = _link(links, rows, slots, reader.read(_STEP, len(slots)), ends)
    require(ends == header.ends, "its episodes are miscounted")
    frames = _tail_frames(header, room)[:ends]
    step = max(1, CHUNK // max(1, header.frame_bytes))
    for start in range(0, ends, step):
        block = frames[start : start + step]
        block[...] = reader.read(np.uint8, *block.shape)
    keys = room["tails"][:ends, :_TAIL_KEY_BYTES]
    keys[...] = 0
    streams = reader.read(np.int64, header.streams, 3)
    _open_streams(streams, links, rows, keys)
    return {
        "links": room["links"][: header.filled],
        "tails": room["tails"][:ends],
        "free_tail": -1,
        "streams": streams,
    }


def _link(links: Array, rows: _Rows, slots: Array, steps: Array, ends: int) -> int:
    """Enter a block of steps, after `ends` episodes' ends. Return how many there are now."""
    goes_on = steps["ahead"] > 0
    targets = (rows.positions(slots) + steps["ahead"])[goes_on]
    require((targets < len(links)).all(), "a step leads to one that is not there")
    require(not steps["terminated"][goes_on].any(), "an episode goes on after it has terminated")
    sources, targets, previous = slots[goes_on], rows.slots(targets), links["previous"]
    unclaimed = (previous[targets] == _FIRST).all()
    previous[targets] = sources
    require(unclaimed and (previous[targets] == sources).all(), "two steps lead to the same one")
    orphans = slots[steps["orphan"] != 0]
    require((previous[orphans] == _FIRST).all(), "a step has a predecessor, and has lost it too")
    previous[orphans] = _LOST
    tails = np.arange(ends, ends + len(slots) - len(sources))
    links["next"][sources] = targets
    links["next"][slots[~goes_on]] = ~tails
    links["reward"][slots] = steps["reward"]
    links["terminated"][slots] = steps["terminated"] != 0
    return ends + len(tails)


def _open_streams(streams: Array, links: Array, rows: _Rows, keys: Array) -> None:
    """Turn the streams' positions into slots, and tell each one's tail whose it is."""
    newest = streams[:, 2]
    in_range = (newest >= -(2**62)) & (newest < len(links))
    require(in_range.all(), "a stream ends at a step that is not there")
    require(len(np.unique(streams[:, :2], axis=0)) == len(streams), "a stream is listed twice")
    held = newest >= 0
    newest[held] = rows.slots(newest[held])
    last = links[newest[held]]
    is_open = (last["next"] < 0) & (last["terminated"] == 0)
    require(is_open.all(), "a stream ends at a step that cannot go on")
    require(len(np.unique(last["next"])) == len(last), "two streams end at the same step")
    keys[~last["next"]] = np.ascontiguousarray(streams[held, :2]).view(np.uint8)


def _links(arrays: State) -> Array:
    links: Array = arrays["links"].reshape(-1).view(_LINK)
    return links


def _tail_frames(header: Header, arrays: State) -> Array:
    frames: Array = arrays["tails"][:, _TAIL_KEY_BYTES : _TAIL_KEY_BYTES + header.frame_bytes]
    return frames
