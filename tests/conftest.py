import os
import signal
import ssl
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def test_data():
    """The folder of public data files, which the repository does not hold."""
    folder = os.environ.get("AIONET_TEST_DATA")
    if not folder:
        pytest.skip("set AIONET_TEST_DATA to the folder of public test data")
    return Path(folder)


@pytest.fixture(scope="session")
def tls():
    """A certificate authority, and matching contexts for loopback."""
    authority = trustme.CA()
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost", "127.0.0.1", "::1").configure_cert(server)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client)
    return SimpleNamespace(authority=authority, server=server, client=client)


@pytest.fixture
def default_sighup():
    """Under nohup, the processes that a test starts would ignore SIGHUP too."""
    old = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, old)


def pytest_addoption(parser):
    parser.addoption("--no-shared-memory", action="store_true", help="send all through sockets")


@pytest.fixture(autouse=True, scope="session")
def _sockets_only(request):
    """One side's refusal is enough, so this also reaches peers in other processes."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--no-shared-memory"):
            patch.setattr("aionet._channels.sharing._wants", lambda *_: False)
        yield


def pytest_runtest_setup(item):
    if item.config.getoption("--no-shared-memory") and item.get_closest_marker("shares_memory"):
        pytest.skip("it is about shared memory")
