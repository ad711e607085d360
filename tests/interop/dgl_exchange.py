"""Exchange messages with a real DGL process, in both directions, and compare every bit.

Run `python -m tests.interop.dgl_exchange`. The exit status is 0 only if nothing differs.
"""

import asyncio
import os
import socket
import sys
from pathlib import Path

import psutil
import torch

import aionet
from aionet.dgl import RPCMessage
from tests.interop.dgl_messages import differences, make_messages, readable_by_dgl

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
HOST = "127.0.0.1"
TIMEOUT_SECONDS = 90


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def socket_problems(pid):
    """DGL must hold a listener and a connection each way, all on loopback, and nothing else."""
    sockets = psutil.Process(pid).net_connections("inet")
    ends = [end for each in sockets for end in (each.laddr, each.raddr) if end]
    problems = [f"DGL uses the address {end.ip}:{end.port}" for end in ends if end.ip != HOST]
    if len(sockets) != 3:
        problems.append(f"DGL holds {len(sockets)} sockets, not 3: {sockets}")
    return problems


async def send_all(port, messages):
    async with aionet.Sender(f"tcp://{HOST}:{port}", protocol="dgl", connect_timeout=60) as sender:
        for number, message in enumerate(messages):
            # Arrays and tensors, copied and lent, all take turns.
            tensors = [
                tensor if number % 3 == 0 or tensor.dtype == torch.bfloat16 else tensor.numpy()
                for tensor in message.tensors
            ]
            await sender.send(RPCMessage(*message._replace(tensors=tensors)), copy=number % 5 < 3)


async def exchange(peer, port, receiver, messages):
    await send_all(port, readable_by_dgl(messages))
    problems = []
    for number, sent in enumerate(messages):
        received = (await receiver.recv()).data
        problems += [f"DGL to aionet: {line}" for line in differences(number, received, sent)]
    problems += socket_problems(peer.pid)
    peer.stdin.close()
    problems += ["DGL to aionet: a message too many" async for _ in receiver]
    return problems


async def require_success(peer):
    if status := await peer.wait():
        raise RuntimeError(f"the DGL process ended with status {status}; its output is above")


async def run(messages):
    async with aionet.Receiver(f"tcp://{HOST}:0", senders=1, protocol="dgl") as receiver:
        port = free_port()
        peer = await asyncio.create_subprocess_exec(
            *(PEERS_PYTHON, "-m", "tests.interop.dgl_peer"),
            *(str(port), receiver.address.rpartition(":")[2]),
            cwd=ROOT,
            env=os.environ | {"DGLBACKEND": "pytorch"},
            stdin=asyncio.subprocess.PIPE,
        )
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), asyncio.TaskGroup() as tasks:
                tasks.create_task(require_success(peer))
                return await exchange(peer, port, receiver, messages)
        finally:
            if peer.returncode is None:
                peer.kill()
                await peer.wait()


def main():
    if not PEERS_PYTHON.exists():
        sys.exit("There is no .venv-peers. Run `make -C bench peers` to install DGL there.")
    messages = make_messages()
    if problems := asyncio.run(run(messages)):
        sys.exit("\n".join(problems))
    print(f"{len(messages):,} messages arrived intact in each direction.")
    print(f"DGL listened and connected on {HOST} only.")


if __name__ == "__main__":
    main()
