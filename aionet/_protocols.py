"""What `protocol=` may be."""

from aionet._channels.dialer import Dialer
from aionet._channels.listener import Listener
from aionet._dgl.session import DglDialer, DglListener
from aionet._settings import ChannelSettings

STREAM_SERVICE = "stream"

_ENDS = {"aionet": (Dialer, Listener), "dgl": (DglDialer, DglListener)}


def ends_of(protocol: str, settings: ChannelSettings) -> tuple[type[Dialer], type[Listener]]:
    if protocol not in _ENDS:
        raise ValueError(f"protocol must be one of {list(_ENDS)}, not {protocol!r}")
    if protocol == "dgl" and settings.token is not None:
        raise ValueError("protocol='dgl' has no handshake that could carry token=; leave it out")
    return _ENDS[protocol]
