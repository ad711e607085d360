"""Keeps our sockets out of forked children.

A child that held a copy, as data loaders' and vector environments' workers would, keeps the
connection or the port open after its parent is killed, and the peer would wait for ever.
"""

import os
import socket
import weakref

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_children(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    return sock


def _close_copies() -> None:
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_copies)
