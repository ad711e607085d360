"""Our contenders for rollouts run, and their check catches planted faults. No figure is judged."""

import numpy as np
import pytest

from bench.cases import rollouts
from bench.harness import Corrupt
from bench.rollouts.rows import Tally, tokens_of
from tests.bench.test_contenders import run_briefly


@pytest.mark.parametrize("contender", [rollouts.OURS, rollouts.JOURNALLED], ids=lambda c: c.name)
@pytest.mark.long
def test_contender_runs_intact(contender):
    outcome = run_briefly(contender)
    assert outcome.status == "ok", f"{outcome.failure}\n{outcome.log}"


def test_a_repeated_rollout_or_a_lost_token_is_corrupt_data():
    tally = Tally()
    numbers = np.array(tally.begin(0))
    tokens = list(map(tokens_of, numbers))
    assert tally.end([numbers], tokens) > 0
    with pytest.raises(Corrupt, match="once"):
        tally.end([numbers.clip(1)], tokens)
    with pytest.raises(Corrupt, match="other tokens"):
        tally.end([numbers], [*tokens[:-1], tokens[-1][:-1]])
