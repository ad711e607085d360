import os
from pathlib import Path

import pytest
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
