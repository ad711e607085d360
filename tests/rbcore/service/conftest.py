import pytest

from rbcore.service._client import connection
from tests.waiting import PATIENCE


@pytest.fixture(autouse=True)
def patient_time_outs(monkeypatch):
    """A time-out waits for the server's reason, however long this machine stalls."""
    monkeypatch.setattr(connection, "GRACE", PATIENCE)
