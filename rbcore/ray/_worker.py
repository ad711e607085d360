"""One process under Ray, for a shard or an actor. Every call to Ray from the driver is here.

Ray's own restarts are not used: they repeat the constructor's arguments on any node, and a shard
learns its node and its port only from its first start.
"""

import asyncio
import contextlib
import functools
import importlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from aionet._internal import get_logger, on_thread, to_the_end

_log = get_logger(__name__)
_T = TypeVar("_T")

_END_SECONDS = 30.0  # Ray gives a stopped process five before it sends SIGKILL
_POLL_SECONDS = 0.005
_PLACE_SECONDS = 30.0
_PLACE_PAUSE_SECONDS = 0.1
_creating = threading.Lock()  # the first use of a class also sends it to the cluster


class WorkerLost(RuntimeError):
    """The process has died, or could not start."""


class NodeLost(WorkerLost):
    """The node that it is pinned to has left the cluster, and Ray never uses its id again."""


class Place(NamedTuple):
    node: str
    ip: str
    pid: int
    mark: str | None


class Resident:
    """The base of the object that lives in a worker."""

    def place(self) -> Place:
        ip = load_ray().util.get_node_ip_address()
        return Place(this_node(), ip, os.getpid(), _mark(os.getpid()))


class Worker:
    """A process with one `resident` in it, on `node`, or else on the one whose `turn` it is.

    Entering waits until it runs, and leaving kills it. On this host, that waits for its end too.
    """

    place: Place

    def __init__(
        self,
        resident: type[Resident],
        name: str,
        turn: int,
        *,
        node: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._ray = load_ray()
        self._resident: type = resident
        self._name, self._turn, self._node = name, turn, node
        self._options = {
            "num_cpus": 0,  # or those beyond the cluster's count would wait for ever
            "max_restarts": 0,
            "runtime_env": {"env_vars": dict(environment)} if environment else None,
        }
        self._handle: Any = None

    async def __aenter__(self) -> Self:
        try:
            self.place = await self._start()
        except BaseException:
            await to_the_end(self._kill())
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await to_the_end(self._end())

    async def call(self, method: str, *args: object) -> Any:
        """Call a method of the resident, and raise what it does, or `WorkerLost`."""
        errors = self._ray.exceptions
        remote = getattr(self._handle, method)
        answer = await self._ask(lambda: remote.options(name=self._name).remote(*args))
        try:
            return await answer
        except errors.RayTaskError as error:
            error.cause.add_note(f"In {self._name}:\n{error}".rstrip())
            raise error.cause from None
        except errors.ActorUnschedulableError as error:
            raise NodeLost(str(error)) from None
        except errors.RayError as error:
            raise WorkerLost(str(error)) from None

    async def _ask(self, request: Callable[[], _T]) -> _T:
        if not self._ray.is_initialized():  # the request would start a new Ray
            raise WorkerLost("Ray has been shut down. Leave the block before ray.shutdown().")
        return await on_thread(request)  # it may wait for Ray's head node

    async def _start(self) -> Place:
        """Ray refuses a live node too, until every other node has heard of it."""
        deadline = time.monotonic() + _PLACE_SECONDS
        while True:
            node = self._node or await self._ask(lambda: _node_in_turn(self._turn))
            await self._ask(functools.partial(self._create, node))
            try:
                place: Place = await self.call("place")
                return place
            except NodeLost as error:
                if self._node and all(n["NodeID"] != node for n in await self._ask(_live_nodes)):
                    raise
                if time.monotonic() > deadline:
                    raise WorkerLost(str(error)) from None
            await asyncio.sleep(_PLACE_PAUSE_SECONDS)

    def _create(self, node: str) -> None:
        # A soft choice may put a shard on another node than its files.
        where = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
        with _creating:
            remote = _remote_class(self._resident)
            self._handle = remote.options(scheduling_strategy=where, **self._options).remote()

    async def _kill(self) -> None:
        if self._handle is not None:
            with contextlib.suppress(WorkerLost):
                await self._ask(lambda: self._ray.kill(self._handle))

    async def _end(self) -> None:
        await self._kill()
        pid, mark = self.place.pid, self.place.mark
        try:
            async with asyncio.timeout(_END_SECONDS):
                while mark is not None and _mark(pid) == mark:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            _log.warning("Ray has not ended a process", process=self._name, pid=pid)


def load_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise ImportError(
            f"running on Ray needs the 'ray' extra ({error}). Run: pip install 'ray==2.61.0'",
            name="ray",
        ) from error


def require_ray() -> None:
    """Raise unless the user has started Ray, which would otherwise start itself."""
    if not load_ray().is_initialized():
        raise RuntimeError("Ray is not running in this process. Call ray.init() first.")


def this_node() -> str:
    return str(load_ray().get_runtime_context().get_node_id())


def pack(value: object) -> bytes:
    """Pickle as Ray does, which sends the functions of the main script by value."""
    return bytes(load_ray().cloudpickle.dumps(value))


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in load_ray().nodes() if node["Alive"]]


def _node_in_turn(turn: int) -> str:
    """Ray's "SPREAD" may put on one node all the processes that reserve nothing."""
    alive = _live_nodes()
    working = [node for node in alive if node["Resources"].get("CPU")] or alive
    ordered = sorted((node["NodeManagerAddress"], node["NodeID"]) for node in working)
    return str(ordered[turn % len(ordered)][1])


@functools.cache
def _remote_class(resident: type) -> Any:
    return load_ray().remote(resident)


def _mark(pid: int) -> str | None:
    """Return what tells this process from any with the same id, later or on another host."""
    try:
        started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{int(started)}"
    except (OSError, IndexError):
        return None
