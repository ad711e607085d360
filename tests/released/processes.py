"""Starting a build's processes, and reading the lines of JSON that they print."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path
from subprocess import PIPE

from tests.waiting import PATIENCE

PROGRAMS = Path(__file__).with_name("programs")


def program(build, name, *arguments):
    """The command that runs a script of `programs/` on a build."""
    return [build.python, PROGRAMS / f"{name}.py", *arguments]


def aionet(build, *arguments, **settings):
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    return [build.programs / "aionet", *arguments, *sets]


class Running:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def errors(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    async def line(self):
        line = await asyncio.wait_for(self.process.stdout.readline(), PATIENCE)
        assert line, "the process ended early"
        return line.decode()

    async def hear(self):
        return json.loads(await self.line())

    def tell(self, word):
        self.process.stdin.write(f"{word}\n".encode())

    async def output(self, status=0):
        """Wait for the end, and return what has not been read yet."""
        text = await self.process.stdout.read()
        assert await self.process.wait() == status
        return text.decode()

    async def result(self, status=0):
        return json.loads((await self.output(status)).splitlines()[-1])


@contextlib.asynccontextmanager
async def started(command):
    command = [str(word) for word in command]
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=log, limit=1 << 24, process_group=0
        )
        running = Running(process, log)
        try:
            yield running
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            await process.communicate()
            print("$", *command, f"\n{running.errors[-4000:]}")  # shown if the test fails


async def output_of(command):
    async with started(command) as running:
        return await running.output()


async def result_of(command, status=0):
    async with started(command) as running:
        return await running.result(status)
