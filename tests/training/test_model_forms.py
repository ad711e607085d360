"""Wrapped and sharded models, on two real ranks."""

import asyncio

import pytest

from tests.training import line, model_forms, plain, torchrun

pytestmark = pytest.mark.timeout(600)  # Whichever test comes first waits for the whole launch.


def relay(root, epochs):
    """On this one rank, make the updates that two make of their shards."""
    batches = [plain.joined(group) for group in model_forms.GROUPS]
    options = {"optimizer_of": model_forms.adam, "accumulate": 1, "epochs": epochs}
    return asyncio.run(model_forms.runner_of("plain", root / "relay", batches, **options).run())


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    relay(root := tmp_path_factory.mktemp("forms"), epochs=1)
    return torchrun.launch(model_forms, root)


@pytest.mark.parametrize("scenario", model_forms.SCENARIOS)
def test_on_two_ranks(launch, scenario):
    torchrun.assert_passed(launch, scenario)


def test_one_plain_rank_resumes_what_two_sharded_ones_saved(launch):
    assert line.load(launch / "relay/checkpoint_last.pth")["epoch"] == 2
    relay(launch, epochs=3)
    saved = line.load(launch / "relay/checkpoint_last.pth")["model_state_dict"]
    plain.assert_near(
        saved, plain.train(model_forms.GROUPS * 3, optimizer_of=model_forms.adam), 1e-5
    )
