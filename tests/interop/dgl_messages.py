"""The messages that both processes make from one seed, and their comparison."""

from typing import NamedTuple

import numpy as np
import torch

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [getattr(torch, name) for name in [*INTEGERS, "half", "float", "double", "bfloat16"]]
IDS = ("service_id", "msg_seq", "client_id", "server_id", "group_id")


class Message(NamedTuple):
    """In the order of both libraries' `RPCMessage`."""

    service_id: int
    msg_seq: int
    client_id: int
    server_id: int
    data: bytes
    tensors: list
    group_id: int


def make_messages():
    random = np.random.default_rng(0)

    def tensor(dtype, *shape):
        """Any bit pattern, NaNs included."""
        result = torch.zeros(shape, dtype=dtype)
        if result.numel():
            raw = result.view(torch.uint8).numpy()
            raw[...] = random.integers(256, size=raw.shape, dtype=np.uint8)
        return result

    contents = [(b"", []), (b"only\0data", []), (random.bytes(3 << 20), [])]
    for dtype in DTYPES:
        contents += [
            (b"", [tensor(dtype, 1)]),
            (b"empty", [tensor(dtype, 0)]),
            (b"mixed", [tensor(dtype, 2, 3, 5), tensor(dtype, 0, 3), tensor(dtype, 7)]),
            (b"large", [tensor(dtype, 1025, 257)]),
        ]
    contents += [
        (b"bool", [torch.from_numpy(random.random((4, 9)) < 0.5)]),
        (b"every type", [tensor(dtype, 3) for dtype in DTYPES]),
        (b"many", [tensor(torch.int16, 1 + n % 7) for n in range(1000)]),
        (b"32 MiB", [tensor(torch.float32, 8 << 20)]),
    ]
    contents += [(random.bytes(n % 50), [tensor(torch.int64, 1 + n % 5)]) for n in range(1000)]
    return [
        Message(901231 + n, (1 << 40) + n, n % 7, n % 5, data, tensors, n % 3)
        for n, (data, tensors) in enumerate(contents)
    ]


def readable_by_dgl(messages):
    """DGL sends an empty bfloat16 tensor, but its `RPCMessage.tensors` raises on one."""
    return [
        message._replace(
            tensors=[t for t in message.tensors if t.numel() or t.dtype != torch.bfloat16]
        )
        for message in messages
    ]


def differences(number, received, sent):
    """Return a line for each part of `received` that is not what was sent."""
    wrong = [name for name in (*IDS, "data") if getattr(received, name) != getattr(sent, name)]
    tensors = received.tensors
    if len(tensors) != len(sent.tensors):
        wrong.append("the number of tensors")
    else:
        wrong += [
            f"tensor {index} ({expected.dtype}, {tuple(expected.shape)})"
            for index, (got, expected) in enumerate(zip(tensors, sent.tensors, strict=True))
            if not _is_same(torch.as_tensor(got), expected)
        ]
    return [f"message {number}: {part} differs" for part in wrong]


def _is_same(got, sent):
    if sent.dtype == torch.bool:  # both libraries send it as uint8
        sent = sent.to(torch.uint8)
    if (got.dtype, got.shape) != (sent.dtype, sent.shape):
        return False
    return not sent.numel() or torch.equal(got.view(torch.uint8), sent.view(torch.uint8))
