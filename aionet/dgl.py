"""The message that `protocol="dgl"` carries, to and from DGL's socket communicator."""

from dataclasses import dataclass, field
from typing import Any

__all__ = ["RPCMessage"]


@dataclass(eq=False)
class RPCMessage:
    """DGL's RPC message.

    Attributes:
        data: opaque bytes. DGL's request layer puts a pickle here, which aionet never opens.
        tensors: NumPy arrays, and torch tensors for bfloat16. Any CPU tensor may be sent.
    """

    service_id: int
    msg_seq: int
    client_id: int
    server_id: int
    data: bytes = b""
    tensors: list[Any] = field(default_factory=list)
    group_id: int = 0
