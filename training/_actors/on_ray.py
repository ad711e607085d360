"""Runs an actor in a process of Ray's."""

import pickle
import signal
import traceback
from collections.abc import Callable

from rbcore._internal import Resident, Worker, WorkerLost, pack, require_ray
from training._actors.child import flush_output, perform
from training._actors.engine import ONE_THREAD, Failure, pack_call


class RayEngine:
    def __init__(self, act: Callable[..., object], args: tuple[object, ...]) -> None:
        require_ray()
        self._call = pack_call(act, args, pack)

    async def run(self, index: int, name: str) -> Failure | None:
        what = "could not be started"
        try:
            async with Worker(Actor, name, index, environment=ONE_THREAD) as worker:
                what = "died"
                failure: Failure | None = await worker.call("run", self._call, index)
                return failure
        except WorkerLost as error:
            return Failure(what, str(error))


class Actor(Resident):
    def run(self, call: bytes, index: int) -> Failure | None:
        # Ray's handler raises SystemExit, which could pass for the end of `act`.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            act, args = pickle.loads(call)
        except BaseException:
            return Failure(
                "cannot start: it could not import `act` or one of `args`. Install their modules "
                "on every node, or send them with Ray's runtime_env",
                traceback.format_exc(),
                while_loading=True,
            )
        failure = perform(act, index, args)
        flush_output()
        return None if failure is None else Failure(*failure)
