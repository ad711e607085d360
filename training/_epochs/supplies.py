"""Telling loaders what has become of their batches, so that no row is lost or trained on twice.

A loader takes part if its class has `_supply(run)`, which returns its `Supply` for that run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from training._epochs.feeds import Loader
from training._epochs.thread import RunThread
from training._errors import SetupError
from training._ranks import Ranks

Unacknowledged = dict[str, list[Tensor]]
"""For each loader, and in it for each rank, the ids of rows that a checkpoint has used."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunFacts:
    """What a loader needs to know of the run that it supplies."""

    thread: RunThread
    loaders: Sequence[Loader]
    trained: Loader | None
    ranks: int
    prefetch: int
    accumulate: int
    checkpoint_every_steps: int | None


class Supply:
    """One loader's part in one run, on the run's thread. A plain loader needs to hear nothing."""

    waits_for_checkpoint = False
    """Whether its rows stay at their source until a checkpoint has them."""

    bounds_lag = False
    """Whether a batch must be fresh for the weights that `after_step` has published. It is known
    once the loader has given a batch."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        """What the run iterates."""

    def before_step(self) -> None:
        """Raise if no further step may be taken."""

    def batch_ended(self) -> None:
        """The oldest batch that had not ended has been stepped on, or skipped."""

    def end_pass(self) -> None:
        """The pass has ended well, and its other batches will not be used."""

    def close(self) -> None:
        """The run is over, however it ended. This neither raises nor waits for long."""

    def acknowledge(self, ids: Tensor) -> None:
        """Remove from the source, for good, rows that a checkpoint on disk lists."""

    # The rest is called only if it `waits_for_checkpoint`.

    def check_source(self) -> None:
        """Raise `SetupError` if the source cannot keep that promise."""

    def release_leftovers(self) -> None:
        """Give back the rows that an earlier run took, and did not save."""

    def list_for_checkpoint(self) -> Tensor:
        """Return the ids of the batches that have ended. From now on they are never given back."""
        raise NotImplementedError


class RunSupplies:
    """The supplies of all loaders. Every rank makes the same calls."""

    def __init__(self, loaders: Mapping[str, Loader], run: RunFacts, ranks: Ranks) -> None:
        self._ranks = ranks
        self._all = {name: _supply_of(loader, run) for name, loader in loaders.items()}
        self._waiting = {name: s for name, s in self._all.items() if s.waits_for_checkpoint}
        self._listed: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Supply:
        return self._all[name]

    def common_to_ranks(self) -> dict[str, list[str]]:
        return {'loaders with ack="checkpoint"': list(self._waiting)}

    def check(self, *, has_folder: bool) -> None:
        """Refuse a set-up in which rows cannot wait for a checkpoint, before any file changes."""
        if self._waiting and not self._ranks.share(has_folder):
            raise SetupError(
                f'loader {next(iter(self._waiting))!r} has ack="checkpoint", but the run writes '
                "no checkpoint. Give the runner a run_dir, and call run()."
            )
        for supply in self._waiting.values():
            supply.check_source()

    def begin(self, saved: Unacknowledged) -> None:
        """Finish what the checkpoint that the run resumes from began, before any rank takes."""
        if not (saved or self._waiting):
            return
        self._meet()  # A killed run may not have synced its folder, but by now rank 0 has.
        for name, by_rank in saved.items():
            # Each rank may have a table of its own. The last stands in for those that have gone.
            rank = self._ranks.rank
            for ids in by_rank[rank : None if rank == self._ranks.size - 1 else rank + 1]:
                if name in self._all:
                    self._all[name].acknowledge(ids)
        self._meet()
        for supply in self._waiting.values():
            supply.release_leftovers()
        self._meet()

    def before_checkpoint(self) -> Unacknowledged:
        """Return, on rank 0, what the checkpoint has to list."""
        if not self._waiting:
            return {}
        self._meet()  # Until all have finished taking, one could take what another has lost.
        self._listed = {name: s.list_for_checkpoint() for name, s in self._waiting.items()}
        everyone = [self._listed, *self._ranks.collect(self._listed)]
        return {name: [listed[name] for listed in everyone] for name in self._listed}

    def after_checkpoint(self) -> None:
        """Acknowledge what the checkpoint lists."""
        if not self._waiting:
            return
        self._meet()  # Only rank 0 knows that the file is on disk.
        for name, ids in self._listed.items():
            self._all[name].acknowledge(ids)
        self._meet()  # A lease that was lost meanwhile has put listed rows within reach.

    def close(self) -> None:
        for supply in self._all.values():
            supply.close()

    def _meet(self) -> None:
        self._ranks.any(False)


def _supply_of(loader: Loader, run: RunFacts) -> Supply:
    # From the class, since a wrapper that forwards attributes has to be iterated itself.
    make = getattr(type(loader), "_supply", None)
    return Supply(loader) if make is None else make(loader, run)
