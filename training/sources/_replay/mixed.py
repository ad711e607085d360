"""A loader whose batches join those of several `ReplayLoader`s."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any

from training._epochs.supplies import RunFacts, Supply
from training._errors import SetupError, SetupTypeError
from training.sources._replay.batch import Ids, Priorities, ReplayBatch, pair_with_ids
from training.sources._replay.joining import join
from training.sources._replay.loader import ReplayLoader

Shares = list[tuple[Ids, Priorities]]


class MixedLoader:
    """Concatenates one batch from each loader, in the order given.

    Each loader keeps its own source, batch size and `beta`, and gets its own rows' part of a step's
    `"priorities"`. So `batch.ids` and `batch.weights` are each source's own, one after another.
    A `Queue` is leased and acknowledged as its loader alone would do it. The mix waits for every
    source, and resumes as a `ReplayLoader` does.

    Args:
        loaders: `ReplayLoader`s over sources of one schema, with equal `batches`, `length` and
            `burn_in`. None may have `ack="checkpoint"` or `max_tokens`.

    Raises:
        SetupError: the loaders do not fit together. Fields are compared as batches are drawn,
            and must agree in name, dtype and shape.

    Example::

        import numpy as np
        import rbcore
        from training import MixedLoader, ReplayLoader

        old, new = rbcore.ReplayBuffer(100), rbcore.ReplayBuffer(100)
        old.extend({"reward": np.zeros(50)})
        new.extend({"reward": np.ones(50)})
        mixed = MixedLoader([ReplayLoader(old, 8, batches=10), ReplayLoader(new, 24, batches=10)])
        assert all(batch["reward"].mean() == 0.75 for batch in mixed)
    """

    def __init__(self, loaders: Sequence[ReplayLoader]) -> None:
        self._parts = _checked(loaders)
        self._in_memory = all(part._in_memory for part in self._parts)

    def __len__(self) -> int:
        return len(self._parts[0])

    def __iter__(self) -> Iterator[ReplayBatch]:
        return map(join, zip(*self._parts, strict=True))

    def __aiter__(self) -> AsyncIterator[ReplayBatch]:
        """Yield one epoch's batches. It raises and cancels as the sources' `sample` does."""
        return _mix(self._parts)

    def set_epoch(self, epoch: int) -> None:
        """Put each loader's schedule of `beta` at the start of an epoch.

        A runner calls this for you. It raises nothing.

        Args:
            epoch: the epoch's number, counted from 1.
        """
        for part in self._parts:
            part.set_epoch(epoch)

    @property
    def _in_lockstep(self) -> bool:
        return any(part._in_lockstep for part in self._parts)

    def _start_at(self, count: int) -> None:
        for part in self._parts:
            part._start_at(count)

    def _write_back(self, batch: ReplayBatch, priorities: Priorities) -> Awaitable[None] | None:
        shares = self._share_out(batch, priorities)
        if not self._in_memory:
            return _prioritize(self._parts, shares)
        for part, share in zip(self._parts, shares, strict=True):
            part._prioritize(*share)
        return None

    def _share_out(self, batch: ReplayBatch, priorities: Priorities) -> Shares:
        ids, priorities = pair_with_ids(batch, priorities, self._parts[0]._windows.burn_in)
        shares, start = [], 0
        for part in self._parts:
            stop = start + part._batch_size
            shares.append((ids[start:stop], priorities[start:stop]))
            start = stop
        return shares

    def _supply(self, run: RunFacts) -> Supply:
        kind = type(self)
        is_plain = (kind.__iter__, kind.__aiter__) == (MixedLoader.__iter__, MixedLoader.__aiter__)
        if not (is_plain and any(part._is_served for part in self._parts)):
            return Supply(self)
        return _MixedSupply(self, [part._supply(run, self._parts) for part in self._parts])


class _MixedSupply(Supply):
    """Tells each loader's supply what has become of its part of a batch. It is its own loader."""

    def __init__(self, mixed: MixedLoader, supplies: Sequence[Supply]) -> None:
        super().__init__(self)
        self.set_epoch = mixed.set_epoch
        self._mixed = mixed
        self._supplies = supplies
        self._loaders = [supply.loader for supply in supplies]

    def __aiter__(self) -> AsyncIterator[ReplayBatch]:
        return _mix(self._loaders)

    @property
    def _in_lockstep(self) -> bool:
        return any(getattr(loader, "_in_lockstep", False) for loader in self._loaders)

    def before_step(self) -> None:
        for supply in self._supplies:
            supply.before_step()
            self.bounds_lag |= supply.bounds_lag

    def batch_ended(self) -> None:
        for supply in self._supplies:
            supply.batch_ended()

    def end_pass(self) -> None:
        for supply in self._supplies:
            supply.end_pass()

    def close(self) -> None:
        for supply in self._supplies:
            supply.close()

    def _start_at(self, count: int) -> None:
        self._mixed._start_at(count)

    def _write_back(self, batch: ReplayBatch, priorities: Priorities) -> Awaitable[None]:
        return _prioritize(self._loaders, self._mixed._share_out(batch, priorities))


async def _mix(loaders: Sequence[Any]) -> AsyncGenerator[ReplayBatch]:
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(aclosing(aiter(each))) for each in loaders]
        async for first in streams[0]:
            yield join([first, *[await anext(stream) for stream in streams[1:]]])


async def _prioritize(loaders: Sequence[Any], shares: Shares) -> None:
    for loader, share in zip(loaders, shares, strict=True):
        if (sent := loader._prioritize(*share)) is not None:
            await sent


def _checked(loaders: Sequence[ReplayLoader]) -> tuple[ReplayLoader, ...]:
    if not isinstance(loaders, Sequence):
        raise SetupTypeError(
            f"loaders must be a list of ReplayLoaders, not a {type(loaders).__name__}."
        )
    if not loaders:
        raise SetupError("loaders is empty. Give a MixedLoader at least one ReplayLoader.")
    for index, loader in enumerate(loaders):
        if not isinstance(loader, ReplayLoader):
            raise SetupTypeError(
                f"loader {index} is a {type(loader).__name__}. A MixedLoader takes ReplayLoaders."
            )
        if not loader._is_plain:
            raise SetupError(
                f"loader {index}, a {type(loader).__name__}, iterates in its own way, so its rows "
                "cannot be told from the others'. Mix plain ReplayLoaders."
            )
        if loader._ack == "checkpoint":
            raise SetupError(
                f'loader {index} has ack="checkpoint", which a MixedLoader cannot keep. '
                'Use ack="step", or give that loader to the runner itself.'
            )
        if loader._max_tokens is not None:
            raise SetupError(
                f"loader {index} has max_tokens=, so its share of a batch would vary. Leave it out."
            )
        if any(loader is other for other in loaders[:index]):
            raise SetupError(f"loader {index} is in the list twice. Raise its batch_size instead.")
        for name, value in _common(loader).items():
            if value != (first := _common(loaders[0])[name]):
                raise SetupError(
                    f"loader 0 has {name}={first}, and loader {index} has {name}={value}. "
                    f"Give all loaders of a MixedLoader the same {name}."
                )
    return tuple(loaders)


def _common(loader: ReplayLoader) -> dict[str, int | None]:
    windows = loader._windows
    return {"batches": len(loader), "length": windows.length, "burn_in": windows.burn_in}
