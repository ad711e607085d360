"""`RolloutQueue`, as its own process calls it."""

from collections.abc import Collection, Mapping
from typing import Any

from rbcore import Fifo, ReplayBuffer
from rbcore._buffer import ArrayBuffer
from rbcore.service._rollouts.contents import RolloutContents
from rbcore.service._rollouts.gate import RolloutGate
from rbcore.service._rollouts.rules import Rules
from rbcore.service._table.limiters import Limiter, Queue
from rbcore.service._table.table import Table


class RolloutQueue(Table):
    """A queue for on-policy learning, which gives the learner whole, finished and fresh groups.

    Generators `reserve` and `add` rows, judges `take(missing=)` and `update` them, and the learner
    calls `take` and `ack`. It cannot be sampled. By default each row is its own group and is never
    stale. Each keyword but `schema` is a read-only attribute too.

    A group is complete when it has all its rows, and they have every late field. `get` and `scan`
    show a missing value as zero, or as empty. A snapshot keeps the groups, the late values and the
    counts, and needs a queue with the same `group_by`, `group_size` and `late`. The other keywords
    may change.

    Args:
        size: how many rows it holds. A group's first row claims room for all of them. Its others
            pass any that wait for room, once they are among their client's `max_pending_rows`.
        schema: as for a buffer. A field "version" orders the groups, and `max_tokens` counts the
            lengths of one called "tokens".
        group_by: the integer or `str` field that a group's rows share, whoever writes them.
        group_size: the rows of a group. After so many, its key starts a new one. Above 1 it needs
            `group_by` and `expire`.
        late: the fields that writers leave out, and that `update` gives later.
        weights: the name under which the server publishes the weights that "version" refers to.
            With `max_lag` it is "policy" by default. A row with a version above the newest is
            rejected alone. The call that adds it raises, or a client's next `add` or `flush`.
        max_lag: by how many versions a group's oldest row may be behind when it is taken.
        rows_per_version: how many rows the learner uses for each version, for `reserve`.
        expire: the seconds after which an incomplete group is dropped, and a reservation lapses.
            They start again when the server does.
        lease: the seconds after which taken rows go back. By default there is no limit.

    Raises:
        ValueError: the arguments do not fit each other or the schema.

    Example::

        from rbcore.service import RolloutQueue

        schema = {"prompt": "int64", "text": str, "reward": "float32"}
        queue = RolloutQueue(
            64, schema=schema, group_by="prompt", group_size=2, late=["reward"], expire=60
        )
        await queue.extend({"prompt": [7, 7], "text": ["yes", "no"]})

        todo = await queue.take(32, missing="reward")
        await queue.update(todo.ids, {"reward": [text == "yes" for text in todo["text"]]})

        batch = await queue.take(2)
        await queue.ack(batch.ids)
    """

    _contents: RolloutContents

    def __init__(
        self,
        size: int,
        *,
        schema: Mapping[str, Any],
        group_by: str | None = None,
        group_size: int = 1,
        late: Collection[str] = (),
        weights: str | None = None,
        max_lag: int | None = None,
        rows_per_version: int | None = None,
        expire: float | None = None,
        lease: float | None = None,
    ) -> None:
        buffer = ReplayBuffer(size, schema=schema, sampler=Fifo(), max_uses=1)
        if buffer.schema is None:
            raise ValueError(
                "a RolloutQueue needs a schema, such as {'tokens': ('int32', (None,))}."
            )
        self._rules = Rules.of(
            buffer.capacity,
            buffer.schema,
            group_by=group_by,
            group_size=group_size,
            late=late,
            weights=weights,
            max_lag=max_lag,
            rows_per_version=rows_per_version,
            expire=expire,
        )
        self._queue = Queue(lease=lease)
        super().__init__(buffer, limiter=self._queue)

    def _new_gate(self, buffer: ArrayBuffer, limiter: Limiter) -> RolloutGate:
        return RolloutGate(RolloutContents(buffer, self._rules), self._queue)

    async def reserve(self, count: int, *, timeout: float | None = None) -> None:
        """Wait until so many more rows are wanted, and would be fresh when their turn comes.

        That is while they and the rows before them are at most `(max_lag + 1) * rows_per_version`.
        Before them are the held rows, the reserved ones, and those acknowledged since the weights
        that they were taken under. It also returns whenever the learner waits for more rows than
        are in full or reserved groups, and at once without `max_lag`.

        Fetch the newest weights after this. Each row that the caller adds uses one of its
        reservations. The rest lapse after `expire`, when the caller is lost, or when the server
        restarts. If it is cancelled or times out, nothing is reserved.

        Args:
            count: how many rows the caller is about to make.
            timeout: the seconds after which it raises `TimeoutError`; None for no limit.

        Raises:
            ValueError: `count` is above the size, or there is `max_lag` but no `rows_per_version`.
        """
        await self._call(timeout, self._access.reserve, count)

    @property
    def rows_stale(self) -> int:
        """How many rows have been dropped because they were past `max_lag`."""
        return self._contents.stale

    @property
    def rows_expired(self) -> int:
        """How many rows have been dropped because their groups stayed incomplete."""
        return self._contents.expired

    @property
    def group_by(self) -> str | None:
        """The field that a group's rows share."""
        return self._rules.group_by

    @property
    def group_size(self) -> int:
        """The rows of a group."""
        return self._rules.group_size

    @property
    def late(self) -> tuple[str, ...]:
        """The fields that `update` gives."""
        return self._rules.late

    @property
    def weights(self) -> str | None:
        """The name of the weights that rows' versions refer to."""
        return self._rules.weights

    @property
    def max_lag(self) -> int | None:
        """By how many versions a group may be behind."""
        return self._rules.max_lag

    @property
    def rows_per_version(self) -> int | None:
        """The rows that the learner uses for each version."""
        return self._rules.rows_per_version

    @property
    def expire(self) -> float | None:
        """The seconds that a group may stay incomplete."""
        return self._rules.expire

    @property
    def lease(self) -> float | None:
        """The seconds after which taken rows go back."""
        return self._queue.lease
