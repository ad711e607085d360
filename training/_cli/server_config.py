"""The file that `aionet serve` reads, and the tables that it describes."""

import dataclasses
import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import rbcore
from aionet._internal import LARGEST_LIMIT, MAX_MESSAGE_BYTES, PEER_TIMEOUT, QUEUE_BYTES
from rbcore._internal import MAX_WEIGHT_BYTES, SAMPLERS, settings_of
from rbcore.service import MinSize, Queue, RolloutQueue, SamplesPerInsert, Table
from training._errors import InputError
from training._recipes.settings import apply, read_toml, setting


@dataclass(frozen=True)
class TableConfig:
    """A setting left at `None` takes the default of the class that it is passed to."""

    capacity: int | None = setting(None, "Rows that the table holds", at_least=1)
    buffer: Literal["rows", "transitions", "rollouts"] = setting(
        "rows", "ReplayBuffer, TransitionBuffer or RolloutQueue"
    )
    n_step: int | None = setting(None, "Steps summed into a return", at_least=1)
    gamma: float | None = setting(None, "The discount for each step", at_least=0, at_most=1)
    frame_stack: int | None = setting(None, "Frames in an observation", at_least=1)
    sampler: Literal[*SAMPLERS] | None = setting(None, "The draw")  # type: ignore[valid-type]
    alpha: float | None = setting(None, "The exponent of priorities", at_least=0)
    max_uses: int | None = setting(None, "Draws after which a row is removed", at_least=1)
    seed: int | None = setting(None, "Seeds the sampler", at_least=0)
    limiter: Literal["min_size", "samples_per_insert", "queue"] | None = setting(None, "Who waits")
    min_size: int | None = setting(None, "Rows needed before any is drawn", at_least=1)
    ratio: float | None = setting(None, "Rows drawn for each row added", above=0)
    tolerance: float | None = setting(None, "How far a side may run ahead, in drawn rows", above=0)
    lease: float | None = setting(None, "Seconds after which taken rows go back", above=0)
    group_by: str | None = setting(None, "The field whose value a group's rows share")
    group_size: int | None = setting(None, "Rows in a group", at_least=1)
    late: tuple[str, ...] | None = setting(None, "The fields that writers leave out")
    weights: str | None = setting(None, "The name of the weights that rows are made with")
    max_lag: int | None = setting(None, "Versions that a group may be behind", at_least=0)
    rows_per_version: int | None = setting(None, "Rows trained on for each version", at_least=1)
    expire: float | None = setting(None, "Seconds that a group may stay incomplete", above=0)
    capacity_bytes: int | None = setting(None, "Bytes of variable and compressed data", at_least=1)
    compress: tuple[str, ...] = setting((), "The fields to compress")
    storage_dir: str | None = setting(None, "A folder for scratch files that hold the rows")
    schema: dict[str, Any] = setting({}, "Each field's dtype and shape")  # noqa: RUF009


@dataclass(frozen=True)
class ServerConfig:
    address: str = setting("tcp://127.0.0.1:7000", "Where to listen")
    snapshot_dir: str | None = setting(None, "Where snapshots are kept")
    snapshot_interval: float = setting(
        300.0, "Seconds between snapshots; 0 for no timer", at_least=0
    )
    journal: bool = setting(False, "Keep every confirmed change through a crash")
    tls_cert: str | None = setting(None, "A PEM file with the certificate chain")
    tls_key: str | None = setting(None, "A PEM file with its private key")
    peer_timeout: float = setting(PEER_TIMEOUT, "Seconds that a client may stay away", above=0)
    queue_bytes: int = setting(QUEUE_BYTES, "Each queue's bound", above=0, at_most=LARGEST_LIMIT)
    max_message_bytes: int = setting(
        MAX_MESSAGE_BYTES, "The largest chunk or batch", above=0, at_most=LARGEST_LIMIT
    )
    shared_memory: bool = setting(True, "Pass large arrays through memory on this host")
    accept_weights: bool = setting(False, "Let clients publish weights")
    max_weight_bytes: int = setting(
        MAX_WEIGHT_BYTES, "The largest set of weights", above=0, at_most=LARGEST_LIMIT
    )
    metrics_port: int | None = setting(
        None, "The port for Prometheus metrics; 0 for any free one", at_least=0, at_most=65_535
    )
    metrics_host: str = setting("127.0.0.1", "The IP address that offers them")
    tables: dict[str, TableConfig] = setting({}, "The tables, by name")  # noqa: RUF009


_ROLLOUT_KEYS = (
    *("group_by", "group_size", "late", "expire"),
    *("weights", "max_lag", "rows_per_version"),
)
# Settings that would be ignored, unless another has one of these values.
_CONDITIONS: dict[str, tuple[str, list[str | None]]] = {
    **dict.fromkeys(_ROLLOUT_KEYS, ("buffer", ["rollouts"])),
    "n_step": ("buffer", ["transitions"]),
    "gamma": ("buffer", ["transitions"]),
    "frame_stack": ("buffer", ["transitions"]),
    "alpha": ("sampler", [name for name in SAMPLERS if "alpha" in settings_of(SAMPLERS[name])]),
    "ratio": ("limiter", ["samples_per_insert"]),
    "tolerance": ("limiter", ["samples_per_insert"]),
    "lease": ("limiter", ["queue"]),
    "min_size": ("limiter", ["min_size", "samples_per_insert", None]),
}
_NEEDS = {
    "snapshot_interval": "snapshot_dir",
    "tls_key": "tls_cert",
    "metrics_host": "metrics_port",
}
_PATHS = ("snapshot_dir", "tls_cert", "tls_key")


def read_config(path: Path) -> ServerConfig:
    """Read and check the file. The paths in it count from its own folder."""
    values = read_toml(path)
    _refuse_misplaced(values, path)
    config = apply(ServerConfig(), values, str(path))
    if not config.tables:
        raise InputError(f"{path}: no table to serve. Add [tables.NAME], with its capacity.")
    for key, needed in _NEEDS.items():
        if key in values and needed not in values:
            raise InputError(f"{path}: {key} has no effect without {needed}. Set that too.")
    if config.journal and config.snapshot_dir is None:
        raise InputError(f"{path}: journal needs snapshot_dir, the folder to keep it in. Set that.")
    for name, table in config.tables.items():
        counts_versions = table.max_lag is not None or table.weights is not None
        if table.buffer == "rollouts" and counts_versions and not config.accept_weights:
            raise InputError(
                f"{path}: [tables.{name}] counts versions of weights that no learner may publish. "
                "Set accept_weights = true, above the first table."
            )
    try:
        ipaddress.ip_address(config.metrics_host)
    except ValueError:
        raise InputError(
            f"{path}: metrics_host must be an IP address alone, not {config.metrics_host!r}. "
            'Use "127.0.0.1" for this machine, or "0.0.0.0" for others too.'
        ) from None
    if "max_message_bytes" in values and "max_weight_bytes" not in values:
        config = dataclasses.replace(config, max_weight_bytes=config.max_message_bytes)
    paths: dict[str, Any] = {}
    for key in filter(values.__contains__, _PATHS):
        if not values[key] or not values[key].isprintable():
            raise InputError(
                f"{path}: {key} must be a path, not {values[key]!r}. Fix it, or leave it out."
            )
        paths[key] = str(path.parent / Path(values[key]).expanduser())
    return dataclasses.replace(config, **paths)


def build_tables(config: ServerConfig, path: Path) -> dict[str, Table]:
    tables = {}
    for name, table in config.tables.items():
        try:
            tables[name] = _table(table, path.parent)
        except (ValueError, TypeError, OverflowError, MemoryError, OSError) as error:
            raise InputError(f"{path}: [tables.{name}]: {error}") from None
    return tables


def _refuse_misplaced(values: dict[str, Any], path: Path) -> None:
    """Catch the mistakes for which the nearest name would be a misleading answer."""
    if "token" in values:
        raise InputError(
            f"{path}: the token does not go in this file. Set AIONET_TOKEN, or pass --token-file."
        )
    server_keys = [field.name for field in dataclasses.fields(ServerConfig)]
    table_keys = [field.name for field in dataclasses.fields(TableConfig)]
    for key in values:
        if key in table_keys:
            raise InputError(f"{path}: {key} is a table's setting. Put it under [tables.NAME].")
    tables = values.get("tables")
    for name, table in tables.items() if isinstance(tables, dict) else ():
        for key in table if isinstance(table, dict) else ():
            if key in server_keys:
                raise InputError(
                    f"{path}: tables.{name}.{key} is the server's setting. "
                    "Put it above the first [tables.NAME]."
                )


def _table(table: TableConfig, folder: Path) -> Table:
    if table.capacity is None:
        raise ValueError("capacity is missing. Give the number of rows to hold.")
    if table.buffer == "rollouts":
        return _rollout_queue(table.capacity, table, folder)
    for key, (other, allowed) in _CONDITIONS.items():
        if getattr(table, key) is not None and getattr(table, other) not in allowed:
            raise ValueError(
                f'{key} has no effect here. Set {other} = "{allowed[0]}", or leave {key} out.'
            )
    return Table(_buffer(_completed(table), folder), limiter=_limiter(table))


def _rollout_queue(size: int, table: TableConfig, folder: Path) -> RolloutQueue:
    options = _given(table, *_ROLLOUT_KEYS, "lease")
    for key, value in vars(table).items():
        if value not in (None, ()) and key not in (*options, "capacity", "buffer", "schema"):
            raise ValueError(f'{key} has no effect with buffer = "rollouts". Leave it out.')
    if not table.schema:
        raise ValueError("schema is missing. Give each field's dtype and shape, late ones too.")
    return RolloutQueue(size, schema=table.schema, **options)


def _completed(table: TableConfig) -> TableConfig:
    if table.limiter != "queue":
        return table
    if table.sampler not in (None, "fifo") or table.max_uses not in (None, 1):
        raise ValueError("a queue gives each row once, in order. Leave sampler and max_uses out.")
    return dataclasses.replace(table, sampler="fifo", max_uses=1)


def _given(table: TableConfig, *keys: str) -> dict[str, Any]:
    return {key: getattr(table, key) for key in keys if getattr(table, key) is not None}


def _buffer(table: TableConfig, folder: Path) -> rbcore.ReplayBuffer | rbcore.TransitionBuffer:
    kind = rbcore.ReplayBuffer if table.buffer == "rows" else rbcore.TransitionBuffer
    return kind(
        sampler=SAMPLERS[table.sampler or "uniform"](**_given(table, "alpha")),
        schema=table.schema or None,
        compress=table.compress,
        storage_dir=folder / Path(table.storage_dir).expanduser() if table.storage_dir else None,
        **_given(
            table,
            "capacity",
            "capacity_bytes",
            "max_uses",
            "seed",
            "n_step",
            "gamma",
            "frame_stack",
        ),
    )


def _limiter(table: TableConfig) -> MinSize | SamplesPerInsert | Queue:
    if table.limiter == "queue":
        return Queue(lease=table.lease)
    if table.limiter in (None, "min_size"):
        return MinSize(table.min_size or 1)
    if table.ratio is None:
        raise ValueError("ratio is missing. Give the rows to draw for each row added.")
    return SamplesPerInsert(table.ratio, **_given(table, "min_size", "tolerance"))
