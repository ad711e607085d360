"""`tcp://host:port` and `unix://path`."""

import asyncio
import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Any

Endpoint = tuple[socket.AddressFamily, Any]

_TCP = re.compile(r"tcp://(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
_FORMS = "tcp://host:port, tcp://[::1]:port or unix:///path/to/socket"


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        if not isinstance(text, str):
            raise TypeError(f"an address is a string of the form {_FORMS}, not {text!r}")
        if text.startswith("unix://") and text != "unix://" and "\0" not in text:
            return cls(path=text.removeprefix("unix://"))
        match = _TCP.fullmatch(text)
        if match and int(match["port"]) <= 65535:
            host = match["host"] or match["ipv6"]
            if _is_host_name(host) if match["host"] else is_numeric(host):
                return cls(host, int(match["port"]))
        hint = "; every interface is tcp://0.0.0.0:port" if text.startswith("tcp://*") else ""
        raise ValueError(f"the address {text!r} is not of the form {_FORMS}{hint}")

    def __str__(self) -> str:
        if self.path:
            return f"unix://{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"

    async def resolve(self) -> list[Endpoint]:
        """Raises OSError if the name is unknown. Cancelling it leaves nothing open."""
        if self.path:
            return [(socket.AF_UNIX, self.path)]
        if is_numeric(self.host):
            found = socket.getaddrinfo(
                self.host, self.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
            )
        else:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys((family, where) for family, _, _, _, where in found))


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_host_name(host: str) -> bool:
    try:
        host.encode("idna")
    except UnicodeError:
        return False
    return True
