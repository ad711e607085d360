"""A server's weights: the newest version under each name, and the rules for its number."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from aionet._internal import Line, Signal, check_count, on_thread
from rbcore.service._journal.entries import encode
from rbcore.service._journal.journal import Journal
from rbcore.service._table.changes import LOCAL, NO_CALL, Fact
from rbcore.service._weights.differences import Differences
from rbcore.service._weights.frozen import Frozen, Plan
from rbcore.service._weights.limits import TURN_BYTES, Limits
from rbcore.service._weights.memory import Memory

_LAST_VERSION = 1 << 61  # which leaves room to count on


class Version(Fact):
    """Weights with this number may have been seen."""

    name: str
    number: int


class Claim(NamedTuple):
    """What a publisher says about the number of its weights.

    Attributes:
        version: the number that it wants, or None for the next.
        after: the last number that it was given, by any server.
        kind: "new"; "retry", if a lost server may have taken them; or "again", if one did.
    """

    version: int | None = None
    after: int = 0
    kind: str = "new"


def check_version(version: int | None) -> int | None:
    return None if version is None else check_count("version", version, most=_LAST_VERSION)


class WeightStore:
    def __init__(self, limits: Limits, *, accepts: bool = False, may_share: bool = False) -> None:
        self.limits, self.accepts = limits, accepts
        self.versions: dict[str, int] = {}
        self.names: set[str] = set()  # those that clients have begun to publish under
        self.changed = Signal()
        self.on_version: list[Callable[[], None]] = []
        self.memory = Memory(may_share)
        self.differences: defaultdict[str, Differences] = defaultdict(Differences)
        self.journal: Journal | None = None
        self._newest: dict[str, Frozen] = {}
        self._given: dict[str, int] = {}  # as `versions`, but without any renumbering
        self._brought_back: set[str] = set()  # names whose newest weights are an earlier server's
        self._restored = False
        self._recorded: dict[str, int] = {}
        self._publishers = Line()

    def restore(self, versions: dict[str, int]) -> None:
        """Number on from an earlier server's versions."""
        self._restored = True
        for name, version in versions.items():
            self._pass(name, version)
            self.versions.setdefault(name, version)
            self._given[name] = max(self._given.get(name, 0), version)

    def version(self, name: str) -> int:
        """The newest version, or 0 before the first."""
        return self.versions.get(name, 0)

    def highest(self) -> dict[str, int]:
        """The versions for a snapshot, with those that the journal has and `publish` waits for."""
        names = self.versions | self._recorded
        return {name: max(self.version(name), self._recorded.get(name, 0)) for name in names}

    async def publish(self, name: str, weights: Any, version: int | None = None) -> int:
        """Copy the weights, and make them the newest. Cancelling it publishes nothing."""
        plan, claim = Plan(weights), Claim(check_version(version))
        plan.check(self.limits, "server")

        def freeze() -> Frozen:
            return plan.freeze(*self.memory.take(name, plan.size))

        frozen = None if plan.size > TURN_BYTES else freeze()
        async with self._publishers:
            return await self._commit(name, frozen or await on_thread(freeze), claim)

    async def accept(self, name: str, frozen: Frozen, claim: Claim) -> int:
        """Like `publish`, for weights that a client has sent."""
        async with self._publishers:
            return await self._commit(name, frozen, claim)

    def number(self, name: str, token: int, claim: Claim) -> int | None:
        """The version that such weights would get now, or None if they are not needed."""
        newest, given = self._newest.get(name), self._given.get(name, 0)
        if newest is not None and newest.token == token:
            return None
        if claim.version is None:
            return max(self.version(name), claim.after) + 1
        if claim.kind != "new" and newest is None and claim.version == given:
            return given
        is_outdated = newest is not None and name not in self._brought_back
        if claim.kind == "again" and (is_outdated or claim.version <= given):
            return None
        if claim.version <= given:
            raise ValueError(
                f"version={claim.version} does not rise: the weights {name!r:.100} are at version "
                f"{given}. Give a higher one, or leave it out. Nothing was published."
            )
        return max(claim.version, self.version(name) + 1)

    async def _commit(self, name: str, frozen: Frozen, claim: Claim) -> int:
        while (number := self.number(name, frozen.token, claim)) is not None:
            if self._record(name, number):
                assert self.journal is not None
                await self.journal.sync()
                continue  # a subscriber may have renumbered the newest meanwhile
            self._given[name] = claim.version or number
            (self._brought_back.add if claim.kind == "again" else self._brought_back.discard)(name)
            self.differences[name].clear()
            self._put(name, frozen._replace(version=number))
            break
        return self.version(name)

    def _put(self, name: str, frozen: Frozen) -> None:
        self._newest[name] = frozen
        self.versions[name] = frozen.version
        self.changed.notify()
        for listener in self.on_version:
            listener()

    def _record(self, name: str, version: int) -> bool:
        """Put a version into the journal. Return whether that has yet to reach the disk."""
        if self.journal is None:
            return False
        if version > self._recorded.get(name, 0):
            self._recorded[name] = version
            self.journal.append(encode((None, Version(name, version), LOCAL, NO_CALL)))
            self._recorded_at = self.journal.appended
        return self.journal.synced < self._recorded_at

    def newest(self, name: str) -> Frozen:
        return self._newest[name]

    async def wait(
        self, name: str, newer_than: int, inherited: bool, seen: int = 0, renumbers: bool = True
    ) -> None:
        """Wait for a later version. Cancelling it changes nothing.

        Any weights here are newer than a version that is `inherited` from an earlier server,
        except that very version, which has the token `seen`. That takes `renumbers`.
        """
        inherited = renumbers and (
            inherited or (self._restored and newer_than > self.version(name))
        )

        def is_news(frozen: Frozen) -> bool:
            is_same = (frozen.token, frozen.version) == (seen, newer_than)
            return frozen.version > newer_than or (inherited and not is_same)

        while name not in self._newest or not is_news(self._newest[name]):
            await self.changed.wait()
        self._pass(name, newer_than)

    def _pass(self, name: str, version: int) -> None:
        """Renumber the newest weights if need be, so that no client sees versions fall."""
        if name in self._newest and self.version(name) <= version:
            self._record(name, version + 1)
            self._put(name, self._newest[name]._replace(version=version + 1))

    def describe(self) -> str:
        held = ", ".join(f"{name!r} at version {self.version(name)}" for name in self._newest)
        return f"the server has published {held or 'nothing yet'}"

    def close(self) -> None:
        """Free the weights. Their numbers stay."""
        self._newest.clear()
        self.on_version.clear()
        self.differences.clear()
        self.memory.close()
