"""The configuration of a dataset and the parameters of a window, checked once."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from training._errors import SetupError, SetupTypeError, unknown, whole_number
from training.sources.timesplit._notation import (
    MINUTES_A_DAY,
    format_time,
    parse_time,
    partition_starts,
)

DEFAULT_DONE_FILE = "to.hadoop.done"

_REQUIRED = ("data_path", "data_vars", "split_interval", "batch_size")
_OPTIONAL = (
    "data_donefile",
    "filename_prefix",
    "load_thread",
    "preload_thread",
    "data_converter",
    "dataset_type",
    "fs_name",
    "fs_ugi",
    "storage_options",
)
_DATASET_TYPES = ("InMemoryDataset", "QueueDataset")
_DTYPES = ("uint64", "float")


@dataclass(frozen=True)
class WindowRequest:
    """One node's share of one window."""

    begin: datetime
    minutes: int
    node_num: int
    node_idx: int

    @classmethod
    def checked(
        cls, begin_time: object, time_window_min: object, node_num: object = 1, node_idx: object = 0
    ) -> "WindowRequest":
        nodes = whole_number("node_num", node_num, least=1)
        node = whole_number("node_idx", node_idx, least=0)
        if node >= nodes:
            raise SetupError(f"node_idx must be from 0 to node_num - 1 ({nodes - 1}), not {node}.")
        begin = parse_time(begin_time)
        return cls(begin, whole_number("time_window_min", time_window_min, least=0), nodes, node)

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "WindowRequest":
        _check_keys("params", params, ("begin_time", "time_window_min"), ("node_num", "node_idx"))
        return cls.checked(**params)

    def __str__(self) -> str:
        return f"the window of {self.minutes} minutes from {format_time(self.begin)}"


@dataclass(frozen=True)
class DatasetSettings:
    data_path: str
    data_donefile: str
    split_interval: int
    filename_prefix: str
    batch_size: int
    load_thread: int
    preload_thread: int
    slots: dict[str, str]
    data_converter: str
    streams: bool
    protocol: str
    storage_options: dict[str, Any] = field(repr=False)  # It may hold secrets.

    def folders(self, request: WindowRequest) -> list[str]:
        """Return the folders of the window's partitions, oldest first."""
        starts = partition_starts(request.begin, request.minutes, self.split_interval)
        folders = [start.strftime(self.data_path) for start in starts]
        if len(set(folders)) < len(folders):
            raise SetupError(
                f"data_path {self.data_path!r} gives one folder to several partitions of "
                f"{self.split_interval} minutes, so its files would be read more than once. "
                "Add the missing fields of %Y%m%d/%H%M, or raise split_interval."
            )
        return folders

    @property
    def done_root(self) -> str:
        """The deepest folder that holds every done-file."""
        folder, slash, _ = self.data_donefile.partition("%")[0].rpartition("/")
        return folder + slash or "."

    def check_other_day(self, begin: datetime, first: datetime) -> None:
        """A template without a whole date is fine until it gives an earlier day's folder again."""
        earlier = datetime.combine(first.date(), begin.time())
        if earlier != begin and earlier.strftime(self.data_path) == begin.strftime(self.data_path):
            raise SetupError(
                f"data_path {self.data_path!r} names the same folder on different days, so its "
                "files would be read more than once. Put %Y%m%d in it."
            )

    def done_files(self, request: WindowRequest) -> list[str]:
        """Return the window's done-files, oldest first. Partitions may share one."""
        starts = partition_starts(request.begin, request.minutes, self.split_interval)
        return list(dict.fromkeys(start.strftime(self.data_donefile) for start in starts))


def read_settings(config: Mapping[str, Any]) -> DatasetSettings:
    _check_keys("the configuration", config, _REQUIRED, _OPTIONAL)
    given = {key: value for key, value in config.items() if value is not None}
    data_path = _template(given, "data_path").rstrip("/")
    if not data_path:
        raise SetupError("data_path is empty. Give a template such as 'logs/%Y%m%d/%H%M'.")
    dataset_type = given.get("dataset_type", _DATASET_TYPES[0])
    if dataset_type not in _DATASET_TYPES:
        raise unknown("dataset_type", dataset_type, _DATASET_TYPES)
    protocol, storage_options = _storage(given, data_path)
    load_thread = whole_number("load_thread", given.get("load_thread", 2), least=1)
    settings = DatasetSettings(
        data_path=data_path,
        data_donefile=_done_template(given, data_path, protocol),
        split_interval=_split_interval(given.get("split_interval")),
        filename_prefix=_text(given, "filename_prefix"),
        batch_size=whole_number("batch_size", given.get("batch_size"), least=1),
        load_thread=load_thread,
        preload_thread=whole_number(
            "preload_thread", given.get("preload_thread", load_thread), least=1
        ),
        slots=_slots(given.get("data_vars")),
        data_converter=_text(given, "data_converter").strip(),
        streams=dataset_type == "QueueDataset",
        protocol=protocol,
        storage_options=storage_options,
    )
    # Trying the template on one day finds most clashes before any window is asked for.
    minutes = max(MINUTES_A_DAY, 2 * settings.split_interval)
    settings.folders(WindowRequest(datetime(2000, 1, 1), minutes, 1, 0))
    return settings


def _check_keys(
    what: str, given: object, required: Collection[str], optional: Collection[str]
) -> None:
    if not isinstance(given, Mapping):
        raise SetupTypeError(
            f"{what} must be a dict with {', '.join(required)}, not a {type(given).__name__}."
        )
    for key in given:
        if key not in required and key not in optional:
            raise unknown(f"key of {what}", key, (*required, *optional))
    if missing := [key for key in required if key not in given]:
        raise SetupError(f"{what} lacks {', '.join(missing)}. It needs {', '.join(required)}.")


def _text(given: Mapping[str, Any], key: str) -> str:
    value = given.get(key, "")
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise SetupTypeError(f"{key} must be text, not a {type(value).__name__}.")
    if "\0" in text:
        raise SetupError(f"{key} must not hold a null character.")
    return text


def _template(given: Mapping[str, Any], key: str) -> str:
    # Hadoop writes a path on the default cluster as hdfs:/path, and fsspec as hdfs:///path.
    return re.sub(r"^hdfs:/(?!/)", "hdfs:///", _text(given, key))


def _protocol(path: str) -> str:
    protocol, separator, _ = path.partition("://")
    return protocol if separator else ""


def _done_template(given: Mapping[str, Any], data_path: str, protocol: str) -> str:
    template = _template(given, "data_donefile") or DEFAULT_DONE_FILE
    if _protocol(template) not in ("", protocol):
        raise SetupError(
            f"data_donefile {template!r} must be on the same storage as data_path ({protocol})."
        )
    return template if "/" in template else f"{data_path}/{template}"


def _split_interval(value: object) -> int:
    minutes = whole_number("split_interval", value, least=1)
    if minutes > MINUTES_A_DAY:
        raise SetupError(f"split_interval is in minutes, at most 1440 (one day), not {minutes}.")
    return minutes


def _slots(data_vars: object) -> dict[str, str]:
    form = (
        "data_vars must list the slots in the order of a line, "
        "such as [{'name': 'click', 'dtype': 'uint64'}]"
    )
    if isinstance(data_vars, str) or not isinstance(data_vars, Sequence):
        raise SetupTypeError(f"{form}, not {data_vars!r}.")
    if not data_vars:
        raise SetupError(f"{form}. It is empty.")
    slots: dict[str, str] = {}
    for index, slot in enumerate(data_vars):
        _check_keys(f"data_vars[{index}]", slot, ("name", "dtype"), ())
        name, dtype = slot["name"], slot["dtype"]
        if not isinstance(name, str):
            raise SetupTypeError(f"the name of data_vars[{index}] must be text, not {name!r}.")
        if not name:
            raise SetupError(f"the name of data_vars[{index}] is empty. Give each slot a name.")
        if name in slots:
            raise SetupError(f"data_vars names the slot {name!r} twice. Rename one of them.")
        if dtype not in _DTYPES:
            raise unknown(f"dtype for slot {name!r}", dtype, _DTYPES)
        slots[name] = dtype
    return slots


def _storage(given: Mapping[str, Any], data_path: str) -> tuple[str, dict[str, Any]]:
    """Return fsspec's name for the storage, and the options to open it with."""
    options = given.get("storage_options", {})
    if not isinstance(options, Mapping):
        raise SetupTypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
    fs_name, fs_ugi = _text(given, "fs_name"), _text(given, "fs_ugi")
    protocol = _protocol(data_path) or ("hdfs" if fs_name else "file")
    if (fs_name or fs_ugi) and protocol != "hdfs":
        raise SetupError(
            f"fs_name and fs_ugi are for HDFS, but data_path {data_path!r} is not there. "
            "Remove them, or start data_path with hdfs://."
        )
    return protocol, {**_hdfs_options(fs_name, fs_ugi), **options}


def _hdfs_options(fs_name: str, fs_ugi: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if fs_name:
        try:
            address = urlsplit(fs_name if "://" in fs_name else f"hdfs://{fs_name}")
            host, port = address.hostname, address.port
        except ValueError:
            host = None
        if not host or address.scheme != "hdfs":
            raise SetupError(f"fs_name must look like 'hdfs://host:port', not {fs_name!r}.")
        # `hostname` is in lower case, but Hadoop looks a name service up as it is written.
        written = address.netloc.rpartition("@")[2].removeprefix("[")
        options |= {"host": written[: len(host)], "port": port or 0}
    if fs_ugi:
        options |= {"user": fs_ugi.partition(",")[0], "extra_conf": {"hadoop.job.ugi": fs_ugi}}
    return options
