"""The client's end of published weights: asking for them, and following them in the background."""

from typing import Any

from aionet._internal import Tasks, get_logger
from rbcore.service._client.connection import Connection, Wait
from rbcore.service._weights import Published, thaw

_log = get_logger(__name__)

# How long a name may stay unpublished before the log suggests that it is misspelt.
UNPUBLISHED_SECONDS = 10.0

News = tuple[int, Any]
_Key = tuple[str, bool]  # the weights' name, and whether they are wanted as tensors


class Subscriber:
    """Other threads may read `followed` and call `take`."""

    def __init__(self) -> None:
        self.followed: set[_Key] = set()
        self._inherited: dict[str, bool] = {}  # by name: whether last seen in a lost session
        self._unread: dict[_Key, News] = {}
        self._failures: dict[_Key, Exception] = {}

    def restart(self) -> None:
        self._inherited = dict.fromkeys(self._inherited, True)

    async def fetch(
        self, connection: Connection, name: str, after: int, tensors: bool, timeout: float | None
    ) -> News:
        wait = Wait(f"waiting for weights {name!r} newer than version {after}", None, timeout)
        answer = None
        while not answer:  # as it is when the session has been replaced
            inherited = after > 0 and self._inherited.get(name, False)
            answer = await connection.call(wait, "latest", name, after, inherited)
        published = Published(*answer)
        self._inherited[name] = False
        return published.version, thaw(published, tensors)

    def follow(self, connection: Connection, key: _Key, tasks: Tasks) -> None:
        """From now on, keep the newest version for `take`."""
        if key not in self.followed:
            self.followed.add(key)
            tasks.spawn(self._keep_newest(connection, key))

    def take(self, key: _Key) -> News | None:
        """Return the unread version, if any, or else raise what has ended the following."""
        failure = self._failures.get(key)
        news = self._unread.pop(key, None)
        if news is None and failure is not None:
            raise failure.with_traceback(None)
        return news

    async def _keep_newest(self, connection: Connection, key: _Key) -> None:
        name, tensors = key
        version = 0
        patience: float | None = UNPUBLISHED_SECONDS
        while True:
            try:
                news = await self.fetch(connection, name, version, tensors, patience)
            except TimeoutError as error:
                _log.warning("poll_latest has found no weights", name=name, reason=str(error))
            except Exception as error:
                self._failures[key] = error
                return
            else:
                self._unread[key] = news
                version = news[0]
            patience = None
