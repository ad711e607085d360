"""The clients that a server knows. With a journal, it still knows them after a restart."""

import secrets
from collections.abc import Mapping

from rbcore.service._journal.entries import encode
from rbcore.service._journal.journal import Journal
from rbcore.service._table.changes import LOCAL, NO_CALL, Fact, Leave
from rbcore.service._table.gate import Gate
from rbcore.service._table.table import LOCAL_NAME


class Join(Fact):
    """A client has come. Its streams and groups are those of `owner`, until it parts."""

    identity: int
    name: str
    owner: int


class Part(Fact):
    identity: int


class Members:
    """`joined` holds each client by its identity, whether it has a session or is still awaited."""

    def __init__(self, gates: Mapping[str, Gate]) -> None:
        self.joined: dict[int, Join] = {}
        self.journal: Journal | None = None
        self._gates = gates

    def join(self, identity: int, name: str) -> Join:
        """Enter a client, unless it is known. One with no identity lasts only for its session."""
        known = self.joined.get(identity)
        # Random, so that it also differs from the owners in a buffer loaded from a file.
        owner = 1 + secrets.randbits(62) if known is None else known.owner
        member = Join(identity or -owner, name, owner)
        if member != known:
            self.apply(member)
        return member

    def part(self, identity: int, *, for_good: bool) -> None:
        """Give back a client's rows, and end its streams."""
        self.apply(Part(identity))
        for gate in self._gates.values():
            if gate.knows(identity):
                gate.apply_soon(Leave(for_good), identity)

    def apply(self, fact: Join | Part) -> None:
        if isinstance(fact, Join):
            self.joined[fact.identity] = fact
        else:
            self.joined.pop(fact.identity, None)
        if self.journal is not None and fact.identity > 0:
            self.journal.append(encode((None, fact, LOCAL, NO_CALL)))

    def lasting(self) -> list[Join]:
        return [member for member in self.joined.values() if member.identity > 0]

    def name_of(self, author: int) -> str:
        if author == LOCAL:
            return LOCAL_NAME
        return self.joined[author].name if author in self.joined else "a client that has gone"
