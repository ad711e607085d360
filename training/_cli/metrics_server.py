"""Offers the metrics over HTTP, on threads, so that no scraper can hold up the tables."""

import asyncio
import contextlib
import ipaddress
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import make_wsgi_app
from prometheus_client.core import CollectorRegistry, Metric

from aionet._internal import get_logger, on_thread
from training._cli.metrics import Status, metrics_of

# Connections take descriptors, which clients and snapshots need too.
_MAX_CONNECTIONS = 16
_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.1

log = get_logger(__name__)


class _Handler(WSGIRequestHandler):
    timeout = _PATIENCE_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not news."""


class MetricsServer(ThreadingMixIn, WSGIServer):
    """It holds its port from the start, and answers within `serving`.

    The library's `start_http_server` neither bounds its connections nor closes them.
    """

    def __init__(self, host: str, port: int) -> None:
        address = ipaddress.ip_address(host)
        self.address_family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        self._connections: set[socket.socket] = set()
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise OSError(
                f"cannot offer metrics on port {port} of {host}: {error.strerror}. "
                "Change metrics_port or metrics_host."
            ) from None
        shown = f"[{host}]" if address.version == 6 else host
        self.url = f"http://{shown}:{self.server_port}/metrics"
        if not address.is_loopback:
            log.warning("metrics need no token: anybody who reaches them may read", url=self.url)

    @contextlib.asynccontextmanager
    async def serving(self, status: Callable[[], Status]) -> AsyncIterator[None]:
        """Answer each scrape from `status`, which is called on this loop."""
        registry = CollectorRegistry()
        registry.register(_Collector(status))
        self.set_app(make_wsgi_app(registry))
        thread = threading.Thread(
            target=self.serve_forever, args=[_POLL_SECONDS], name="aionet-metrics"
        )
        thread.start()
        try:
            yield
        finally:
            await on_thread(self._close)  # A scrape in flight needs the loop.
            thread.join()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # `WSGIServer` would also ask DNS for the host's name.
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= _MAX_CONNECTIONS

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper has gone, or said nothing. Errors in the metrics are reported elsewhere."""

    def _close(self) -> None:
        self.shutdown()
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


class _Collector:
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        async def look() -> Status:
            return self._status()

        return metrics_of(asyncio.run_coroutine_threadsafe(look(), self._loop).result())
