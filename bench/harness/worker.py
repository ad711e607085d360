"""The child's end of `Process`: one line of JSON in for each call, and one out."""

import asyncio
import importlib
import inspect
import json
import os
import pkgutil
import sys
import traceback
from contextlib import AbstractAsyncContextManager, AbstractContextManager, closing
from importlib import metadata
from typing import Any

from bench.harness.failures import Crashed, Failure, NotMeasured


class Parent:
    """The pipes to the parent, moved aside so that a library's `print` cannot reach them."""

    def __init__(self) -> None:
        self.requests = os.fdopen(os.dup(0), "rb")
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def reply(self, value: object, status: str = "ok") -> None:
        print(json.dumps([status, value], default=float), file=self._replies, flush=True)

    def report(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Failure):
            self.reply(str(error), error.status)
        else:
            traceback.print_exc()
            self.reply(f"{type(error).__name__}: {error}", Crashed.status)


def installed_version(distribution: str) -> str:
    # Not an import: a peer that is installed and fails to load has crashed, and is not missing.
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise NotMeasured(f"{distribution} is not installed") from None


def call(served: object, request: bytes) -> Any:
    method, arguments = json.loads(request)
    return getattr(served, method)(**arguments)


def serve(parent: Parent, context: AbstractContextManager[object], greeting: object) -> None:
    with context as served:
        parent.reply(greeting)
        for request in parent.requests:
            parent.reply(call(served, request))


async def serve_async(
    parent: Parent, context: AbstractAsyncContextManager[object], greeting: object
) -> None:
    """Serve with the loop running between calls, as it would in a user's program."""
    requests = asyncio.StreamReader()
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(requests), parent.requests
    )
    with closing(pipe):
        async with context as served:
            parent.reply(greeting)
            async for request in requests:
                value = call(served, request)
                parent.reply(await value if inspect.isawaitable(value) else value)


def main() -> None:
    parent = Parent()
    entry, params, requires, loop = json.loads(sys.argv[1])
    try:
        versions = {name: installed_version(name) for name in requires}
        context = pkgutil.resolve_name(entry)(**params)
        if isinstance(context, AbstractAsyncContextManager):
            importlib.import_module(loop).run(serve_async(parent, context, versions))
        else:
            serve(parent, context, versions)
    except Exception as error:
        parent.report(error)
    else:
        parent.reply(None)


if __name__ == "__main__":
    main()
