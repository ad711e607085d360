"""Wrapped and sharded models, on two real ranks."""

import pytest

from tests.training import model_forms, torchrun

pytestmark = pytest.mark.timeout(600)  # Whichever test comes first waits for the whole launch.


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return torchrun.launch(model_forms, tmp_path_factory.mktemp("forms"))


@pytest.mark.parametrize("scenario", model_forms.SCENARIOS)
def test_on_two_ranks(launch, scenario):
    torchrun.assert_passed(launch, scenario)
