"""The client's end of published weights: asking for them, and following them in the background."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from aionet._internal import Tasks, get_logger, on_thread
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._client.download import Download, with_grace
from rbcore.service._client.loans import Loans
from rbcore.service._weights.frozen import Frozen, from_manifest, from_message
from rbcore.service._weights.limits import PIECE_BYTES, TURN_BYTES, Limits
from rbcore.service._weights.thawing import Filling, thaw

_log = get_logger(__name__)
_T = TypeVar("_T")

# How long a name may stay unpublished before the log suggests that it is misspelt.
UNPUBLISHED_SECONDS = 10.0

News = tuple[int, Any]
# The weights' name, and whether they are wanted as tensors; or with None, still frozen.
Key = tuple[str, bool | None]


class Subscriber:
    """Other threads may read `followed`, and call `take` and `unread_on_failure`."""

    def __init__(self, limits: Limits, loans: Loans) -> None:
        self.followed: set[Key] = set()
        self._limits, self._loans = limits, loans
        self._downloads: defaultdict[str, Download] = defaultdict(lambda: Download(limits))
        self._inherited: dict[str, bool] = {}  # by name: whether last seen in a lost session
        self._tokens: dict[str, int] = {}  # by name: of the version last seen
        self._unread: dict[Key, News] = {}
        self._failures: dict[Key, Exception] = {}

    def restart(self) -> None:
        self._inherited = dict.fromkeys(self._inherited, True)

    def close(self) -> None:
        self._downloads.clear()
        self._unread.clear()

    async def fetch(
        self,
        connection: Any,
        key: Key,
        after: int,
        timeout: float | None,
        *,
        times_transfer: bool = True,
    ) -> News:
        name, tensors = key
        wait = Wait(f"waiting for weights {name!r} newer than version {after}", None, timeout)
        frozen = None
        while frozen is None:  # as it is when the session has been replaced
            frozen = await self._fetch(connection, name, after, wait, times_transfer)
        self._inherited[name], self._tokens[name] = False, frozen.token
        if tensors is None:
            return frozen.version, frozen
        is_large = len(frozen.data) > PIECE_BYTES
        return frozen.version, await _run(lambda: thaw(frozen, tensors), is_large)

    def follow(self, connection: Connection | None, key: Key, tasks: Tasks) -> None:
        """From now on, keep the newest version for `take`."""
        if key not in self.followed:
            self.followed.add(key)
            tasks.spawn(self._keep_newest(connection, key))

    def take(self, key: Key) -> News | None:
        """Return the unread version, if any, or else raise what has ended the following."""
        failure = self._failures.get(key)
        news = self._unread.pop(key, None)
        if news is None and failure is not None:
            raise failure.with_traceback(None)
        return news

    @contextlib.contextmanager
    def unread_on_failure(self, key: Key, news: News) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._unread.setdefault(key, news)
            raise

    async def _fetch(
        self, connection: Connection, name: str, after: int, wait: Wait, times_transfer: bool
    ) -> Frozen | None:
        args = name, after, after > 0 and self._inherited.get(name, False)
        if not connection.has_pieces:
            if not (whole := await connection.call(wait, "latest", *args)):
                return None
            frozen = await on_thread(lambda: from_message(*whole))
            self._limits.check(len(frozen.data), "client")
            return frozen
        seen = self._tokens.get(name, 0)
        if not (answer := await self._loans.call(connection, wait, "weights", *args, seen)):
            return None
        self._limits.check(answer["size"], "client")
        if "data" in answer:
            return from_manifest(answer, answer["version"], answer["data"])
        transfer = Wait(f"fetching weights {name!r}", None, wait.timeout)
        transfer.deadline = wait.deadline if times_transfer else None
        return await self._downloads[name].get(connection, with_grace(transfer), answer)

    async def _keep_newest(self, connection: Connection | None, key: Key) -> None:
        version = 0
        patience: float | None = UNPUBLISHED_SECONDS
        while True:
            try:
                news = await self.fetch(connection, key, version, patience, times_transfer=False)
            except TimeoutError as error:
                _log.warning("poll_latest has found no weights", name=key[0], reason=str(error))
            except Exception as error:
                self._failures[key] = error
                return
            else:
                self._unread[key] = news
                version = news[0]
                del news  # or the server would keep that version until the next
            patience = None


async def fill(frozen: Frozen, into: Any) -> Any:
    return await _run(Filling(frozen, into).run, len(frozen.data) > TURN_BYTES)


async def _run(function: Callable[[], _T], off_loop: bool) -> _T:
    return await on_thread(function) if off_loop else function()
