"""The contenders for weights run, and their check catches a planted fault. No figure is judged."""

import pytest

from bench.cases import weights
from bench.harness import Corrupt
from bench.weights.model import check, checksum, state_of
from tests.bench.test_contenders import run_briefly

SIZE = 1 << 20


@pytest.mark.parametrize(
    "contender",
    [
        weights.ours("one host", "one_host", size=SIZE, actors=1, figure="time"),
        weights.ours("difference", "bytes_sent", size=SIZE, change="step", holds_last=True),
    ],
    ids=lambda contender: contender.name,
)
@pytest.mark.long
def test_contender_runs_intact(contender):
    outcome = run_briefly(contender)
    assert outcome.status == "ok", f"{outcome.failure}\n{outcome.log}"


def test_a_model_with_one_other_value_is_corrupt_data(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    state = state_of(SIZE, is_random=True)
    before = checksum(state)
    check(state, [before])
    state["layer.7"][3] += 1
    with pytest.raises(Corrupt, match="differs"):
        check(state, [checksum(state), before])
