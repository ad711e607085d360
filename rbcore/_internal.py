"""The one door through which `training` reaches what `rbcore` does not export.

Nothing here is promised to users. Compiled code has `_internal.pxd`.
"""

from rbcore._buffer import ArrayBuffer
from rbcore._samplers import SAMPLERS, settings_of
from rbcore._snapshot import overwrite as overwrite_from_snapshot
from rbcore._snapshot import write as write_snapshot
from rbcore.ray._worker import Resident, Worker, WorkerLost, pack, require_ray
from rbcore.service._holder import Holder, QueueFacts
from rbcore.service._server.server import until_journal_fails
from rbcore.service._table.saving import restore_table, save_table
from rbcore.service._weights.limits import MAX_WEIGHT_BYTES

__all__ = [  # noqa: RUF022
    # A `ReplayBuffer` or a `TransitionBuffer`, and its way into and out of a checkpoint.
    "ArrayBuffer",
    "overwrite_from_snapshot",
    "write_snapshot",
    # A table with its counts, in a file of its own.
    "restore_table",
    "save_table",
    # Leases for a run, and the end of a journal for the command that serves it.
    "Holder",
    "QueueFacts",
    "until_journal_fails",
    # One process under Ray.
    "Resident",
    "Worker",
    "WorkerLost",
    "pack",
    "require_ray",
    # A default that `aionet serve` shares.
    "MAX_WEIGHT_BYTES",
    # Every sampler by its name, and the settings that it takes.
    "SAMPLERS",
    "settings_of",
]
