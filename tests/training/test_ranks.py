"""Two real ranks under torchrun. One launch runs all the scenarios, as it takes seconds."""

import collections
from pathlib import Path

import numpy as np
import pytest
import torch

import training
from tests.training import line, on_two_ranks, torchrun
from training._ranks.codec import decode, encode

pytestmark = pytest.mark.timeout(600)  # Whichever test comes first waits for the whole launch.


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return torchrun.launch(on_two_ranks, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", on_two_ranks.SCENARIOS)
def test_on_two_ranks(launch, scenario):
    torchrun.assert_passed(launch, scenario)


async def test_one_rank_can_resume_a_run_of_two(launch):
    folder = launch / "the_users_group_and_ddp_wrapper_are_used_and_kept"
    result = await line.make_runner(epochs=3, run_dir=folder, resume=True).run()
    assert [row["epoch"] for row in result.history] == [1, 2, 3]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**80, -0.0, float("inf"), "\ud800", b"", b"\0a", 1 + 2j, ["list"]],
        {1: (2, {3}), (4, "a"): torch.Size([5]), "kinds": [torch.int8, torch.device("cpu")]},
        collections.Counter({3: 1}),
        [
            np.float64(0.1),
            np.str_("a"),
            np.arange(6, dtype=">i2").reshape(2, 3).T,
            np.empty((0, 2)),
        ],
        [torch.tensor(True), torch.eye(3, dtype=torch.bfloat16)[:, 1], torch.empty(0, 3)],
        torch.nn.BatchNorm1d(2).state_dict(),
    ],
)
def test_state_crosses_between_ranks_unchanged(value):
    arrived = decode(encode(value))
    assert repr(arrived) == repr(value)
    assert getattr(arrived, "_metadata", None) == getattr(value, "_metadata", None)


def test_an_object_that_would_need_a_pickle_is_refused():
    with pytest.raises(training.SetupError, match="cannot exchange a PosixPath"):
        encode({"where": Path()})
