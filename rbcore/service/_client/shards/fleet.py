"""All the shards of one client, and the ways to call them while some are away."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import aionet
from aionet._internal import Signal, Tasks, to_the_end, together
from rbcore.service._client.client import ReplayClient
from rbcore.service._client.connection import Wait
from rbcore.service._client.shards.shard import Shard
from rbcore.service._protocol import ServerFinished
from rbcore.service._table.ids import MOST_SHARDS

_T = TypeVar("_T")

TICK = 0.05
GONE = (aionet.PeerLost, ServerFinished)
PROMPT_SECONDS = 0.05


class Fleet:
    """Attributes:
    tables: what each table is like, which every shard agrees on.
    in_doubt: the rows that were written to shards since lost, and that no error has counted.
    """

    def __init__(self, addresses: Sequence[str], options: dict[str, Any]) -> None:
        if not 1 <= len(addresses) <= MOST_SHARDS:
            raise ValueError(f"give from 1 to {MOST_SHARDS} addresses, not {len(addresses)}.")
        self.shards = [Shard(index, each, options) for index, each in enumerate(addresses)]
        self.tables: dict[str, dict[str, Any]] = {}
        self.unsharded: set[str] = set()  # the queues of rollouts
        self.in_doubt = 0
        self.tasks = Tasks()
        self.is_open = False
        self.on_return: Callable[[Shard], None] = lambda shard: None
        self._model: Shard | None = None
        self._keepers = Tasks()
        self.changed = Signal()

    async def open(self) -> None:
        """Return once each shard has answered, or has had `connect_timeout` to."""
        for shard in self.shards:
            self._keepers.spawn(shard.keep(self._admit, self._note_end))
        try:
            while True:
                failures = [shard.failure for shard in self.shards if shard.failure is not None]
                for failure in failures:
                    if isinstance(failure, aionet.Refused | ValueError):
                        raise failure
                is_unreached = len(failures) == len(self.shards) and not self._model
                if is_unreached and not any(isinstance(each, GONE) for each in failures):
                    raise failures[0]
                if all(shard.is_open or shard.failure for shard in self.shards):
                    break
                await self.changed.wait()
        except BaseException as error:
            await self.close(None if isinstance(error, Exception) else error)
            raise
        self.is_open = True

    async def close(self, error: BaseException | None) -> None:
        self.is_open = False
        try:
            await self.tasks.close()
        finally:
            try:
                await together([shard.close(error) for shard in self.shards])
            finally:
                await self._keepers.close()

    def _admit(self, shard: Shard) -> None:
        session = shard.client._session
        for other in self.shards:
            if (
                other is not shard
                and other.is_open
                and other.client._session.server == session.server
            ):
                raise ValueError(
                    f"{shard.address} and {other.address} are one server. List it once."
                )
        if self._model is None:
            self._model, self.tables = shard, session.tables
            self.unsharded = {name for name, table in self.tables.items() if table["rollouts"]}
            if self.unsharded and len(self.unsharded) == len(self.tables):
                raise _not_sharded(next(iter(self.tables)))
        if difference := _difference(self.tables, session.tables):
            raise ValueError(
                f"the shards {self._model.address} and {shard.address} differ: {difference}. "
                "Give every shard the same tables."
            )
        for name, table in self.tables.items():
            table["schema"] = table["schema"] or session.tables[name]["schema"]
        self.on_return(shard)
        self.changed.notify()

    def _note_end(self, shard: Shard) -> None:
        if isinstance(shard.failure, GONE):
            self.in_doubt += shard.failure.unconfirmed
        self.changed.notify()

    # Who is there

    def check(self, table: str | None = None) -> None:
        """Raise what a single client would, if every shard is lost or has finished."""
        if not self.is_open:
            raise RuntimeError("this ReplayClient is not open. Use it inside `async with`.")
        if table is not None and table in self.unsharded:
            raise _not_sharded(table)
        if all(shard.failure for shard in self.shards):
            rows, self.in_doubt = self.in_doubt, 0
            for shard in self.shards:
                if isinstance(shard.failure, ServerFinished):
                    raise ServerFinished(str(shard.failure), rows)
            first = self.shards[0]
            raise aionet.PeerLost(f"every shard is away: {first.failure}", first.address, rows)

    async def present(self, wait: Wait) -> list[Shard]:
        """Return the shards that are present, once there is one."""
        while not (found := [shard for shard in self.shards if shard.is_present]):
            await self.pause(wait, "every shard is away")
        return found

    async def pause(self, wait: Wait, reason: str) -> None:
        self.check()
        if seconds_left(wait) == 0:
            raise TimeoutError(f"{wait.operation} timed out after {wait.timeout:g} s: {reason}.")
        await asyncio.sleep(min(TICK, seconds_left(wait) or TICK))

    # Calls

    async def insist(
        self, shard: Shard, wait: Wait, call: Callable[[ReplayClient], Awaitable[_T]]
    ) -> _T:
        """Make a call that only this shard can answer, however long it is away."""
        while True:
            if shard.is_open:
                try:
                    return await call(shard.client)
                except aionet.PeerLost:
                    pass
            if isinstance(shard.failure, ServerFinished):
                raise ServerFinished(str(shard.failure))
            await self.pause(wait, f"the shard {shard.address} is away")

    async def ask(
        self,
        shards: Iterable[Shard],
        call: Callable[[Shard], Awaitable[_T]],
        *,
        patience: float = PROMPT_SECONDS,
        race: bool = False,
    ) -> dict[Shard, _T]:
        """Call these shards at once, and return the answers of those that do not go away.

        A `race` ends with the first answer, or when another shard returns.
        """

        async def guarded(shard: Shard) -> None:
            try:
                if shard.is_open:
                    answers[shard] = await call(shard)
            except GONE:
                pass

        answers: dict[Shard, _T] = {}
        tasks = {asyncio.ensure_future(guarded(shard)): shard for shard in shards}
        pending, since = set(tasks), time.monotonic()
        until = asyncio.FIRST_COMPLETED if race else asyncio.FIRST_EXCEPTION
        try:
            while pending:
                done, pending = await asyncio.wait(pending, timeout=TICK, return_when=until)
                for task in done:
                    _ = task.cancelled() or task.result()
                if race and (done or sum(s.is_present for s in self.shards) > len(tasks)):
                    break
                for task in pending:
                    if not (task.cancelling() or tasks[task].look(since, patience)):
                        task.cancel()
        finally:
            for task in pending:
                task.cancel()
            if pending:
                await to_the_end(asyncio.wait(pending))
            for task in tasks:
                _ = task.cancelled() or task.exception()  # The first has been raised.
        return {shard: answers[shard] for shard in tasks.values() if shard in answers}

    async def ask_some(self, wait: Wait, call: Callable[[Shard], Awaitable[_T]]) -> dict[Shard, _T]:
        """Ask all that are present, until at least one has answered."""
        while not (answers := await self.ask(await self.present(wait), call)):
            await self.pause(wait, "no shard answers")
        return answers

    async def ask_one(
        self,
        wait: Wait,
        call: Callable[[Shard], Awaitable[_T]],
        *,
        first: int = 0,
        patience: float = PROMPT_SECONDS,
    ) -> _T:
        """Ask the first that is present, counting from `first`, and then any other."""
        while True:
            shard = min(
                await self.present(wait), key=lambda s: (s.index - first) % len(self.shards)
            )
            if answers := await self.ask([shard], call, patience=patience):
                return answers[shard]
            await self.pause(wait, "no shard answers")


def seconds_left(wait: Wait) -> float | None:
    if wait.deadline is None:
        return None
    return max(wait.deadline - asyncio.get_running_loop().time(), 0)


def _difference(ours: dict[str, dict[str, Any]], theirs: dict[str, dict[str, Any]]) -> str | None:
    if ours.keys() != theirs.keys():
        return f"one has the tables {sorted(ours)}, and the other {sorted(theirs)}"
    for name, table in ours.items():
        for key, value in table.items():
            other = theirs[name].get(key)
            if value != other and not (key == "schema" and None in (value, other)):
                return f"the {key} of table {name!r} is {value!s:.500} and {other!s:.500}"
    return None


def _not_sharded(table: str) -> ValueError:
    return ValueError(
        f"table {table!r} is a RolloutQueue, which is not sharded. Give one address, not a list."
    )
