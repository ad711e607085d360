"""Cables of a limited rate, between network namespaces that this benchmark has made."""

import shutil
import socket
import subprocess

from bench.harness import NotMeasured


def require_own_network() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise NotMeasured("links are made only from a new network namespace")
    for command in ("tc", "nsenter"):
        if shutil.which(command) is None:
            raise NotMeasured(f"the command {command} is not installed")


def connect(pid: int, number: int, megabits: int) -> str:
    """Lay a cable to the namespace of process `pid`, and return the address of that end."""
    device, here, there = f"shard{number}", *(f"192.0.2.{4 * number + n}" for n in (1, 2))
    _run(f"ip link add name {device} type veth peer name {device} netns {pid}")
    for place, address in (("", here), (f"nsenter --target {pid} --net", there)):
        _run(f"{place} ip address add {address}/30 dev {device}")
        # Small enough for the bucket, which is kept small so that an idle link saves up little.
        _run(f"{place} ip link set dev {device} gso_max_size 8192 up")
        shaper = f"tbf rate {megabits}mbit burst 16kb limit 4mb"
        _run(f"{place} tc qdisc add dev {device} root {shaper}")
    return there


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise NotMeasured(f"`{command.strip()}` failed: {' '.join(done.stderr.split())}")
