"""DGL's socket communicator, at both ends. Bytes travel as `data`, and an array as a tensor."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

from bench.transport.libraries import Receiving, Sending, nothing_to_flush
from bench.transport.payloads import Array, Payload

os.environ["DGLBACKEND"] = "pytorch"  # without it, importing DGL writes to the home folder
rpc = import_module("dgl.distributed.rpc")

HOST = "127.0.0.1"
QUEUE_BYTES = 64 << 20
CONNECT_TRIES = 10


@asynccontextmanager
async def sender(address: int, payload: Payload) -> AsyncIterator[Sending]:
    with ExitStack() as stack:

        @cache
        def connect() -> None:
            """Wait for the first messages, because only then does the receiver listen."""
            rpc.create_sender(QUEUE_BYTES, "socket")
            rpc.connect_receiver(HOST, address, 0)
            if not rpc.connect_receiver_finalize(CONNECT_TRIES):
                raise ConnectionError(f"DGL could not connect to port {address}")
            stack.callback(rpc.finalize_sender)

        async def send_data(messages: list[Any]) -> None:
            connect()
            for message in messages:
                rpc.send_rpc_message(rpc.RPCMessage(0, 0, 0, 0, bytearray(message), []), 0)

        async def send_tensors(messages: list[Any]) -> None:
            connect()
            for message in messages:
                tensors = [torch.from_numpy(message)]
                rpc.send_rpc_message(rpc.RPCMessage(0, 0, 0, 0, bytearray(), tensors), 0)

        yield send_tensors if isinstance(payload, Array) else send_data, nothing_to_flush


@asynccontextmanager
async def receiver(payload: Payload) -> AsyncIterator[Receiving]:
    with socket.create_server((HOST, 0)) as probe:  # DGL cannot tell which port it was given
        port = probe.getsockname()[1]
    with ExitStack() as stack:

        @cache
        def accept() -> None:
            rpc.create_receiver(QUEUE_BYTES, "socket")
            rpc.wait_for_senders(HOST, port, 1)
            stack.callback(rpc.finalize_receiver)

        async def receive_data(count: int) -> list[Any]:
            accept()
            return [rpc.recv_rpc_message().data for _ in range(count)]

        async def receive_tensors(count: int) -> list[Any]:
            accept()
            return [rpc.recv_rpc_message().tensors[0].numpy() for _ in range(count)]

        yield port, receive_tensors if isinstance(payload, Array) else receive_data
