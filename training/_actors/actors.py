"""Keeps a number of actors running."""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable
from typing import Literal, NoReturn, Self, TypeVar

from aionet._internal import Tasks, get_logger, together
from training._actors.child import refuse_while_loading
from training._actors.engine import Engine, Failure
from training._actors.local import LocalEngine
from training._errors import RunFailed, SetupError, SetupTypeError, whole_number

_log = get_logger(__name__)
_T = TypeVar("_T")


class Actors:
    """Runs `act(index, *args)` in `count` processes, for as long as its `async with` lasts.

    Each process is a fresh interpreter with one compute thread, which imports the main script and
    `act`'s module. Leaving the block kills them and waits for them, and so does cancelling it.
    They die with this process too, however it ends.

    Args:
        act: a plain or an async function, defined at the top level of a module. An actor whose
            `act` returns has finished, and is not replaced.
        count: the number of actors, which may be 0. `index` counts from 0.
        args: further arguments of `act`. They are pickled now, and travel through a pipe, so a
            token among them shows neither in `ps` nor in the environment.
        restarts: how often each actor is replaced after it has raised or died. Every such
            failure is logged as a warning. The replacement gets the same `index` and `args`.
        name: messages and `ps` call the actors `<name>-<index>`.
        engine: "local" starts child processes. "ray" spreads them over the nodes of Ray, after
            your `ray.init`. `act` and `args` then travel through Ray, and the main script is not
            imported.

    Raises:
        SetupError: an argument is wrong, or `act` or `args` cannot be pickled.
        ImportError: Ray is asked for, and the extra `ray` is not installed.
        RuntimeError: Ray is asked for, and `ray.init` has not been called.

    Example::

        import asyncio
        from training import Actors

        async with Actors(print, 2, args=("is acting",)) as actors:  # each calls print(index, ...)
            await actors.supervise(asyncio.sleep(0.5))  # usually runner.run()
    """

    def __init__(
        self,
        act: Callable[..., object],
        count: int,
        *,
        args: tuple[object, ...] | list[object] = (),
        restarts: int = 3,
        name: str = "actor",
        engine: Literal["local", "ray"] = "local",
    ) -> None:
        refuse_while_loading()
        if not callable(act):
            raise SetupTypeError(
                f"act must be a function, not {type(act).__name__}. Pass it without calling it."
            )
        if not isinstance(args, tuple | list):
            raise SetupTypeError(
                f"args must be a tuple, not {type(args).__name__}. For one, write args=(value,)."
            )
        if not (isinstance(name, str) and name and name.isprintable()):
            raise SetupTypeError(f"name must be a printable string, not {name!r}.")
        self._names = [f"{name}-{i}" for i in range(whole_number("count", count, least=0))]
        self._restarts = whole_number("restarts", restarts, least=0)
        self._engine = _make_engine(engine, act, tuple(args))
        self._tasks = Tasks()
        self._left = list(self._names)  # those that have not failed for good
        self._error: Exception | None = None
        self._failed = asyncio.Event()
        self._supervisors = 0
        self._was_entered = self._is_open = False

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("these Actors have been started before. Make new ones.")
        self._was_entered = self._is_open = True
        for index, name in enumerate(self._names):
            self._tasks.spawn(self._keep(index, name))
        try:
            await asyncio.sleep(0)  # so that they start even if the block never awaits
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._is_open = False
        await self._tasks.close()

    async def supervise(self, awaitable: Awaitable[_T]) -> _T:
        """Await `awaitable`, and return its result or raise its error.

        If the actors fail first, it is cancelled and waited for. Cancelling this does the same,
        and leaves the actors running.

        Args:
            awaitable: the work that needs the actors, which is usually `runner.run()`.

        Raises:
            RunFailed: every actor has failed, with no restart left. It has the last traceback.
            SetupError: the actors cannot import `act`, or the main script has no guard.
            RuntimeError: it is called outside the `async with`.
        """
        if not inspect.isawaitable(awaitable):
            raise SetupTypeError(
                f"supervise needs an awaitable, not a {type(awaitable).__name__}. "
                "Call the function, as in supervise(runner.run())."
            )
        if not self._is_open:
            if asyncio.iscoroutine(awaitable):
                awaitable.close()
            raise RuntimeError("call supervise inside `async with Actors(...) as actors`.")
        self._supervisors += 1
        try:
            steps = [awaitable, self._raise_failure()]
            [result] = await together(steps, until=asyncio.FIRST_COMPLETED)
            return result
        finally:
            self._supervisors -= 1

    async def _raise_failure(self) -> NoReturn:
        await self._failed.wait()
        assert self._error is not None
        raise self._error

    async def _keep(self, index: int, name: str) -> None:
        for restart in itertools.count(1):
            failure = await self._engine.run(index, name)
            if failure is None or self._error is not None:
                return
            if failure.while_loading and restart == 1:  # the others will fare no better
                self._give_up(SetupError(_tell(name, failure, ".")))
                return
            if restart > self._restarts:
                self._lose(name, failure)
                return
            sequel = f"; it is replaced (restart {restart} of {self._restarts})."
            _log.warning(_tell(name, failure, sequel))

    def _lose(self, name: str, failure: Failure) -> None:
        self._left.remove(name)
        if self._left:
            _log.warning(_tell(name, failure, f"; the run goes on with {', '.join(self._left)}."))
        else:
            sequel = f", and none of {', '.join(self._names)} is left."
            self._give_up(RunFailed(_tell(name, failure, sequel)))

    def _give_up(self, error: Exception) -> None:
        self._error = error
        self._failed.set()
        if not self._supervisors:  # it may never be raised
            _log.warning(str(error))


class Team(Actors):
    """Actors with different roles, so that none can stand in for another."""

    def _lose(self, name: str, failure: Failure) -> None:
        self._give_up(RunFailed(_tell(name, failure, ", and the run cannot go on without it.")))


def _make_engine(kind: object, act: Callable[..., object], args: tuple[object, ...]) -> Engine:
    if not isinstance(kind, str) or kind not in ("local", "ray"):
        raise SetupError(f'engine must be "local" or "ray", not {kind!r}.')
    if kind == "local":
        return LocalEngine(act, args)
    from training._actors.on_ray import RayEngine  # local actors need none of rbcore

    return RayEngine(act, args)


def _tell(name: str, failure: Failure, sequel: str) -> str:
    return f"{name} {failure.what}{sequel}\n{failure.traceback}".rstrip()
