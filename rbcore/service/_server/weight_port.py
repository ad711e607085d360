"""The server's end of one client's weights: those that it fetches, and those that it publishes."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy as np

from aionet._internal import Conversation, check_count, check_name, hand_over, on_thread
from rbcore.service._weights.differences import Difference
from rbcore.service._weights.frozen import Bytes, Frozen, check_manifest, from_manifest, new_token
from rbcore.service._weights.limits import PIECE_BYTES, SMALL_BYTES
from rbcore.service._weights.store import Claim, WeightStore, check_version

_MAX_LOANS = 1024
_MAX_NAMES = 1024


@dataclass
class _Loan:
    """A version that stays as it is until the client has dropped it `count` times."""

    name: str
    frozen: Frozen
    count: int = 0
    is_shared: bool = False


@dataclass
class _Draft:
    handle: int
    name: str
    frozen: Frozen
    claim: Claim
    filled: int = 0


class WeightPort:
    """Each coroutine is an operation of docs/reference/service-protocol.md.

    Handles are random, so a call that is repeated in a later session finds none, and does nothing.
    """

    def __init__(self, store: WeightStore, conversation: Conversation) -> None:
        self.awaited: list[str] = []
        self.renumbers = True  # A shard's versions must stay those of the others.
        self._store, self._conversation = store, conversation
        self._loans: dict[int, _Loan] = {}
        self._draft: _Draft | None = None

    def close(self) -> None:
        for loan in self._loans.values():
            if loan.is_shared:
                loan.frozen.owner.is_reusable = False
        self._loans.clear()
        self._draft = None
        for differences in self._store.differences.values():
            differences.forget(self)

    async def latest(self, name: str, newer_than: int, inherited: bool) -> tuple[Any, ...]:
        return (await self._wait(name, newer_than, inherited, 0)).as_message()

    async def weights(self, name: str, newer_than: int, inherited: bool, seen: int) -> object:
        frozen = await self._wait(name, newer_than, inherited, check_count("seen", seen, least=0))
        answer = frozen.manifest() | {"version": frozen.version}
        channel = self._conversation.channel
        piece = self._store.limits.piece(channel.outbox.max_message_bytes)
        if len(frozen.data) <= min(SMALL_BYTES, piece):
            return answer | {"data": frozen.data}
        lent = (handle for handle, loan in self._loans.items() if loan.frozen is frozen)
        handle = next(lent, None) or new_token()
        if handle not in self._loans and len(self._loans) >= _MAX_LOANS:
            raise ValueError(f"this client holds {_MAX_LOANS} versions of weights. Drop some.")
        loan = self._loans.setdefault(handle, _Loan(name, frozen))
        loan.count += 1
        has_file = frozen.owner is not None and channel.shares_memory
        loan.is_shared |= has_file
        return answer | {"handle": handle, "file": frozen.owner.token if has_file else None}

    async def share(self, handle: int, ticket: str) -> bool:
        loan = self._loans.get(handle)
        if loan is None or not loan.is_shared:
            return False
        try:
            hand_over(loan.frozen.owner.descriptor, ticket)
        except OSError:
            return False
        return True

    async def piece(
        self, handle: int, start: int, stop: int, base: int
    ) -> Bytes | Difference | None:
        if (loan := self._loans.get(handle)) is None:
            return None
        new, differences = loan.frozen, self._store.differences[loan.name]
        start = check_count("start", start, least=0)
        stop = check_count(
            "stop", stop, least=start + 1, most=min(len(new.data), start + PIECE_BYTES)
        )
        old, difference = differences.find(base, len(new.data)), None
        if stop == len(new.data):  # the calls for the other pieces have found their base by now
            differences.hold(self, new)
        if old is not None:
            await asyncio.sleep(0)  # a thread can be awaited only once the call has a task
            difference = await differences.between(old, new, start, stop)
        await self._conversation.until_idle()
        return difference or new.data[start:stop]

    async def drop(self, handle: int) -> None:
        if loan := self._loans.get(handle):
            loan.count -= 1
            if not loan.count:
                del self._loans[handle]
        elif self._draft is not None and self._draft.handle == handle:
            self._draft = None

    async def draft(
        self, name: str, manifest: Any, version: int | None, after: int, kind: str
    ) -> dict[str, int]:
        store, name = self._store, check_name("the weights", name)
        if not store.accepts:
            raise ValueError(
                "this server takes no weights from clients. Give it accept_weights=True, or for "
                "aionet serve, accept_weights = true."
            )
        if name not in store.names and len(store.names) >= _MAX_NAMES:
            raise ValueError(f"the server has weights under {_MAX_NAMES} names. Use one of those.")
        if kind not in ("new", "retry", "again"):
            raise ValueError(f"kind must be 'new', 'retry' or 'again', not {kind!r:.100}.")
        claim = Claim(check_version(version), check_version(after or None) or 0, kind)
        check_manifest(manifest, store.limits)
        if store.number(name, manifest["token"], claim) is None:
            return {"version": store.version(name)}
        self._draft, size = None, manifest["size"]
        store.names.add(name)
        if size > PIECE_BYTES:
            await asyncio.sleep(0)  # as in `piece`
            memory = await on_thread(lambda: store.memory.take(name, size))
        else:
            memory = store.memory.take(name, size)
        self._draft = _Draft(new_token(), name, from_manifest(manifest, 0, *memory), claim)
        return {"handle": self._draft.handle}

    async def upload(self, handle: int, data: Bytes) -> bool:
        if (draft := self._draft) is None or draft.handle != handle:
            return False
        room = draft.frozen.data[draft.filled :][:PIECE_BYTES]
        is_bytes = type(data) is np.ndarray and data.dtype == np.uint8 and data.ndim == 1
        if not is_bytes or len(data) > len(room):
            self._draft = None
            raise ValueError(f"the next piece must be a uint8 array of up to {len(room)} bytes.")
        room[: len(data)] = data
        draft.filled += len(data)
        return True

    async def publish(self, handle: int) -> int | None:
        if (draft := self._draft) is None or draft.handle != handle:
            return None
        self._draft, size = None, len(draft.frozen.data)
        if draft.filled < size:
            raise ValueError(
                f"only {draft.filled} of the weights' {size} bytes have been uploaded."
            )
        return await self._store.accept(draft.name, draft.frozen, draft.claim)

    async def _wait(self, name: str, newer_than: int, inherited: bool, seen: int) -> Frozen:
        newer_than = check_count("newer_than", newer_than, least=0)
        if newer_than >= 1 << 62:
            raise ValueError(f"newer_than={newer_than} is no version. Pass one that latest gave.")
        self.awaited.append(name)
        try:
            await self._store.wait(name, newer_than, bool(inherited), seen, self.renumbers)
        finally:
            self.awaited.remove(name)
        await self._conversation.until_idle()
        return self._store.newest(name)
