"""The message that `protocol="dgl"` carries, to and from DGL's socket communicator."""

from dataclasses import dataclass, field
from typing import Any

__all__ = ["RPCMessage"]


@dataclass(eq=False)
class RPCMessage:
    """DGL's RPC message.

    Making one checks nothing: `send` raises if it does not fit DGL's frame.

    Args:
        service_id: the kind of request, by the number that DGL registered for it.
        msg_seq: the request's sequence number, which its response repeats.
        client_id, server_id: the ranks of the client and the server.
        data: opaque bytes. DGL's request layer puts a pickle here, which aionet never opens.
        tensors: up to 65,536 arrays or CPU tensors. They arrive as NumPy arrays, and bfloat16
            as a tensor.
        group_id: the client's group.
    """

    service_id: int
    msg_seq: int
    client_id: int
    server_id: int
    data: bytes = b""
    tensors: list[Any] = field(default_factory=list)
    group_id: int = 0
