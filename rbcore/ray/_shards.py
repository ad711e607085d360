"""Several replay servers with the same tables, for the length of a block."""

import asyncio
import ipaddress
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from ssl import SSLContext
from typing import Any, Self

from aionet._internal import Address, Tasks, check_count, to_the_end, together
from rbcore.ray._keeper import Keeper
from rbcore.ray._worker import pack, require_ray, this_node
from rbcore.service._server.server import ReplayServer
from rbcore.service._table.table import Table

_MOST_SHARDS = 256


class Shards:
    """Runs `count` replay servers in Ray's processes, for as long as its `async with` lasts.

    Call `ray.init` first, and give `addresses` to clients. Rows never pass through Ray. A shard
    that dies is logged as a warning, and comes back on the same node at the same address.

    Entering returns once all listen. It raises what `make_tables` or a `ReplayServer` does, or
    `RuntimeError` if a process dies first. Leaving has each take its last snapshot, even when
    cancelled, and ends the processes. If one could not, a normal exit raises `OSError`.

    Args:
        make_tables: returns the dict of tables. Each shard calls it, at each start.
        count: the number of shards, up to 256.
        host: where they listen. With "0.0.0.0" or "::", they take Ray's nodes in turn. Any
            other host is one of this node, and they all run here. Beyond loopback it needs `token`.
        snapshot_dir: shard `i` keeps its files in the folder `shard-<i>` of this one, on its node.
        **options: the other keywords of `ReplayServer`, such as `journal` and `token`. A context
            cannot be pickled, so `ssl` is a function that returns one.

    Raises:
        TypeError, ValueError: an argument is wrong, or cannot be pickled.
        ImportError: the extra `ray` is not installed.
        RuntimeError: `ray.init` has not been called.
    """

    def __init__(
        self,
        make_tables: Callable[[], Mapping[str, Table]],
        count: int,
        *,
        host: str = "127.0.0.1",
        snapshot_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if not callable(make_tables):
            raise TypeError(
                f"make_tables must be a function that returns the tables, not a "
                f"{type(make_tables).__name__}. Pass it without calling it."
            )
        count = check_count("count", count, most=_MOST_SHARDS)
        is_spread = _check_host(host, options.get("token"))
        root = None if snapshot_dir is None else Path(snapshot_dir).absolute()
        _check_options(root, options)
        if root is not None and (root / f"shard-{count}").exists():
            raise ValueError(
                f"{str(root)!r} holds more than {count} shards, and the rows of the others would "
                f"be left out. Raise count, or move shard-{count} and any later ones away."
            )
        require_ray()
        try:
            recipe = pack((make_tables, options))
        except Exception as error:
            raise TypeError(
                f"make_tables and the options must be pickled to reach a shard, and cannot be: "
                f"{error}. Make the tables, and all that they need, inside make_tables."
            ) from error
        node = None if is_spread else this_node()
        self._keepers = [Keeper(index, recipe, host, node, root) for index in range(count)]
        self._tasks = Tasks()
        self._was_entered = False

    @property
    def addresses(self) -> list[str]:
        """The list for clients, in the order of the shards. It never changes."""
        if not all(keeper.address for keeper in self._keepers):
            raise RuntimeError("these Shards have no addresses yet. Ask inside their `async with`.")
        return [keeper.address for keeper in self._keepers]

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("these Shards have been started before. Make new ones.")
        self._was_entered = True
        try:
            starts = [keeper.start() for keeper in self._keepers]
            await together(starts, until=asyncio.FIRST_EXCEPTION)
        except BaseException:
            await to_the_end(self._close(failing=True))
            raise
        for keeper in self._keepers:
            self._tasks.spawn(keeper.keep())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await to_the_end(self._close(failing=kind is not None))

    async def _close(self, failing: bool) -> None:
        await self._tasks.close()
        try:
            await together(keeper.close() for keeper in self._keepers)
        except OSError:
            if not failing:  # else it is in the log, and must not hide the block's own error
                raise


def _check_host(host: object, token: object) -> bool:
    """Return whether it means every interface."""
    if not isinstance(host, str):
        raise TypeError(f"host must be a string, not {type(host).__name__}.")
    try:
        Address.parse(str(Address(host)))
    except ValueError:
        raise ValueError(
            f'host must be a name or an IP address with no port, such as "0.0.0.0", not {host!r}.'
        ) from None
    try:
        ip = ipaddress.ip_address(host)
        is_loopback, is_every = ip.is_loopback, ip.is_unspecified
    except ValueError:
        is_loopback, is_every = host == "localhost", False
    if not is_loopback and token is None:
        raise ValueError(f"anybody who reaches {host} could use these shards. Pass token= too.")
    return is_every


def _check_options(root: Path | None, options: Mapping[str, Any]) -> None:
    ssl = options.get("ssl")
    if ssl is not None and not callable(ssl):
        why = ", which cannot be pickled" if isinstance(ssl, SSLContext) else ""
        raise TypeError(
            f"ssl must be a function that makes the context in each shard, not a "
            f"{type(ssl).__name__}{why}."
        )
    # A server that is never entered has only checked its arguments.
    others = {key: value for key, value in options.items() if key != "ssl"}
    ReplayServer("tcp://127.0.0.1:0", {}, snapshot_dir=root, **others)
