"""Network namespaces joined by a cable or a switch, and processes to run in them."""

import asyncio
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

_DEVICE = "cable"
_NOBODYS_MAC = "02:00:00:00:00:ff"


@dataclass(frozen=True)
class Host:
    namespace: str
    ip: str
    mac: str

    def run(self, *command):
        """Run a short command here, and return its output."""
        return _ip("netns", "exec", self.namespace, *command)

    @asynccontextmanager
    async def python(self, *arguments):
        """Yield a Python process here, with piped input and output. Leaving the block kills it."""
        process = await asyncio.create_subprocess_exec(
            *("ip", "netns", "exec", self.namespace, sys.executable, *arguments),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            process.stdin.close()
            await process.communicate()


@dataclass(frozen=True)
class Network:
    server: Host
    client: Host

    def cut(self):
        """Lose every packet, both ways, with no error for its sender.

        Frames still leave, but for a hardware address that nobody has. Taking the link down would
        give local errors, and not every kernel has a packet filter or netem.
        """
        _address_frames(self.server, self.client.ip, _NOBODYS_MAC)
        _address_frames(self.client, self.server.ip, _NOBODYS_MAC)

    def heal(self):
        _address_frames(self.server, self.client.ip, self.client.mac)
        _address_frames(self.client, self.server.ip, self.server.mac)


def require_namespaces():
    """Skip the test unless this process can make network namespaces."""
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need the `ip` command, from iproute2")
    try:
        with _namespace():
            pass
    except OSError as error:
        pytest.skip(f"network namespaces need root, with CAP_SYS_ADMIN: {error}")


@contextmanager
def two_hosts():
    """Yield a new `Network`, which reaches nothing else. Call `require_namespaces` first."""
    with ExitStack() as stack:
        server, client = _hosts(stack, 2)
        _cable(server, client.namespace, _DEVICE)
        _bring_up(server, client)
        network = Network(server, client)
        network.heal()
        yield network


@contextmanager
def lone_host():
    """Yield a `Host` that has only `lo`. Leaving kills whatever still runs there."""
    with _namespace() as name:
        _ip("-n", name, "link", "set", "dev", "lo", "up")
        try:
            yield Host(name, "127.0.0.1", "00:00:00:00:00:00")
        finally:
            for pid in _ip("netns", "pids", name).split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)


@contextmanager
def switched_hosts(count):
    """Yield new hosts, which reach each other and nothing else. Call `require_namespaces` first."""
    with ExitStack() as stack:
        hosts, switch = _hosts(stack, count), stack.enter_context(_namespace())
        _ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            _cable(host, switch, f"port{number}")
            _ip("-n", switch, "link", "set", "dev", f"port{number}", "master", "switch", "up")
        _bring_up(*hosts)
        yield hosts


def _hosts(stack, count):
    return [
        Host(stack.enter_context(_namespace()), f"192.0.2.{n}", f"02:00:00:00:00:{n:02x}")
        for n in range(1, count + 1)
    ]


def _cable(host, namespace, device):
    _ip(
        *("-n", host.namespace, "link", "add", "name", _DEVICE, "type", "veth"),
        *("peer", "name", device, "netns", namespace),
    )


def _bring_up(*hosts):
    for host in hosts:
        _ip("-n", host.namespace, "address", "add", f"{host.ip}/24", "dev", _DEVICE)
        _ip("-n", host.namespace, "link", "set", "dev", _DEVICE, "address", host.mac, "up")
        _ip("-n", host.namespace, "link", "set", "dev", "lo", "up")


@contextmanager
def _namespace():
    name = f"aionet-test-{secrets.token_hex(6)}"
    _ip("netns", "add", name)
    try:
        yield name
    finally:
        _ip("netns", "delete", name)


def _address_frames(host, ip, mac):
    entry = (ip, "lladdr", mac, "dev", _DEVICE, "nud", "permanent")
    _ip("-n", host.namespace, "neighbour", "replace", *entry)


def _ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise OSError(f"`ip {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout
