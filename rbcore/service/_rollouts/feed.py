"""One writer's waiting rows, of which those for unfinished groups may go in out of turn.

A writer hears of its rows in their order. So a row that goes in ahead is remembered by its
position, and is passed over when its turn comes, also if the writer sends it again after a restart.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rbcore._rows.schema import Rows
from rbcore.service._rollouts.contents import RolloutContents
from rbcore.service._rollouts.groups import Key
from rbcore.service._table.changes import LOCAL, Add, AddAhead, PassOver
from rbcore.service._table.gate import Feed, OnInsert


class _Chunk(NamedTuple):
    rows: Rows
    keys: list[Key]
    versions: list[int]
    position: int  # of its first row, among all that the writer has written


class RolloutFeed(Feed):
    """`newest` returns the highest version that a row may have."""

    def __init__(
        self,
        author: int,
        owner: int,
        name: str,
        on_insert: OnInsert,
        on_reject: Callable[[Exception], None] | None,
        contents: RolloutContents,
        newest: Callable[[], float],
    ) -> None:
        super().__init__(author, owner, name, on_insert)
        self._on_reject, self._contents, self._newest = on_reject, contents, newest
        self._queue: deque[_Chunk] = deque()
        self._unlisted: deque[_Chunk] = deque()  # Rows are listed by key only once they are stuck.
        self._by_key: dict[Key, deque[tuple[_Chunk, int]]] = {}
        self._ahead: dict[int, int] = {}  # ids by position
        self.was_ahead = False  # the row that was last passed over
        self._position = 0  # of the row whose turn it is

    def append(self, rows: Rows) -> None:
        keys, versions = self._contents.keys_and_versions(rows, 0, len(rows))
        if self._on_reject is None and max(versions) > self._newest():
            raise self._too_new(max(versions), "Nothing was added.")
        if not self.waiting and self.author != LOCAL:
            self._position = self._contents.written_by(self.author)
            self._ahead = dict.fromkeys(self._contents.ahead.get(self.author, ()), 0)
        self._queue.append(chunk := _Chunk(rows, keys, versions, self._position + self.waiting))
        self._unlisted.append(chunk)
        self.waiting += len(rows)

    def close(self) -> None:
        super().close()
        self._queue.clear()
        self._unlisted.clear()
        self._by_key.clear()

    def pass_over(self) -> bool:
        """If the next row is in already, or is to be rejected, be done with it."""
        chunk = self._queue[0]
        version = chunk.versions[self._position - chunk.position]
        self.was_ahead = self._position in self._ahead
        if not self.was_ahead:
            if self._on_reject is None or version <= self._newest():
                return False
            self._on_reject(self._too_new(version, "The other rows were added."))
        if self.author != LOCAL:
            self._contents.apply(PassOver(), self.author)
        self._advance(self._ahead.get(self._position, 0), 1)
        return True

    def rows_in_turn(self) -> int:
        """How many of the next rows are in groups that have room, or can claim some."""
        chunk, newest, groups = self._queue[0], self._newest(), self._contents.groups
        start, size = self._position - chunk.position, self._contents.rules.group_size
        free = self._contents.rules.most_groups - len(groups)
        spare: dict[Key, int] = {}  # by key, the rows that its group will still lack
        for index in range(start, len(chunk.keys)):
            key = chunk.keys[index]
            if (lacks := spare.get(key)) is None:
                lacks = size - len(groups.open[key].ids) if key in groups.open else 0
            is_apart = chunk.versions[index] > newest or chunk.position + index in self._ahead
            if is_apart or not (lacks or free > 0):
                return index - start
            free -= not lacks
            spare[key] = (lacks or size) - 1
        return len(chunk.keys) - start

    def insert_in_turn(self, count: int) -> None:
        start = self._position - (chunk := self._queue[0]).position
        change = Add(chunk.rows, self.owner, start, start + count)
        self._advance(self._contents.apply(change, self.author), count)

    def row_ahead(self) -> tuple[_Chunk, int] | None:
        """Return the first of the later rows that belongs to an unfinished group."""
        if not (unfinished := self._contents.groups.open):
            return None
        while self._unlisted:
            chunk = self._unlisted.popleft()
            for index in range(max(0, self._position - chunk.position), len(chunk.keys)):
                if chunk.position + index not in self._ahead:
                    self._by_key.setdefault(chunk.keys[index], deque()).append((chunk, index))
        newest = self._newest()
        firsts = [
            next((e for e in self._by_key[key] if e[0].versions[e[1]] <= newest), None)
            for key in unfinished.keys() & self._by_key.keys()
        ]
        return min(filter(None, firsts), key=lambda e: e[0].position + e[1], default=None)

    def insert_ahead(self, chunk: _Chunk, index: int) -> None:
        change = AddAhead(chunk.rows, self.owner, index, index + 1, chunk.position + index)
        self._ahead[change.position] = self._contents.apply(change, self.author)
        self._unlist(chunk, index)

    def _advance(self, first_id: int, count: int) -> None:
        chunk = self._queue[0]
        is_listed = not self._unlisted or self._unlisted[0] is not chunk
        if self._ahead.pop(self._position, None) is None and is_listed:
            for position in range(self._position, self._position + count):
                self._unlist(chunk, position - chunk.position)
        self._position += count
        self.waiting -= count
        if is_finished := self._position == chunk.position + len(chunk.keys):
            self._queue.popleft()
            if not is_listed:
                self._unlisted.popleft()
        self._on_insert(first_id, count, is_finished)

    def _unlist(self, chunk: _Chunk, index: int) -> None:
        entries = self._by_key[key := chunk.keys[index]]
        del entries[next(n for n, e in enumerate(entries) if e[0] is chunk and e[1] == index)]
        if not entries:
            del self._by_key[key]

    def _too_new(self, version: int, outcome: str) -> ValueError:
        return ValueError(
            f"a row has version {version}, but the newest of the weights "
            f"{self._contents.rules.weights!r} is {self._newest()}. Give each row the version that "
            f"`latest` returned. {outcome}"
        )
