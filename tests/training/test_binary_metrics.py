import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.training.test_metrics import figures
from training import AUC, ErrorRecorder, LogLoss, SetupError

_SCORES = st.sampled_from([0.25, 0.5, 0.75]) | st.floats(1e-9, 1 - 1e-9)
_BATCHES = st.lists(st.lists(st.tuples(_SCORES, st.sampled_from([0, 1, math.nan]))), max_size=4)


def auc_by_pairs(rows):
    ones, zeros = ([score for score, label in rows if label == kind] for kind in (1, 0))
    wins = [(one > zero) + (one == zero) / 2 for one in ones for zero in zeros]
    return sum(wins) / len(wins) if wins else None


def log_loss_by_rows(rows):
    losses = [-math.log(p if label else 1 - p) for p, label in rows if not math.isnan(label)]
    return sum(losses) / len(losses) if losses else None


@given(ranks=st.lists(_BATCHES, min_size=1, max_size=3))
def test_any_split_into_ranks_and_batches_gives_the_figures_of_the_whole_set(ranks):
    recorder = ErrorRecorder(
        [
            {"kind": "AUC", "name": "P", "prediction": "p", "target": "y"},
            {"kind": "LogLoss", "name": "P", "prediction": "p", "target": "y"},
            {"kind": "LogLoss", "name": "Z", "prediction": "z", "target": "y", "logits": True},
        ]
    )
    packs = []
    for batches in ranks:
        measurements = recorder._measurements()
        for batch in batches:
            p, y = torch.tensor(batch, dtype=torch.float64).reshape(-1, 2).T
            measurements.add(measurements.measure(None, {"p": p, "y": y, "z": p.logit()}))
        packs.append(measurements.pack())
    rows = [row for batches in ranks for batch in batches for row in batch]
    loss = pytest.approx(log_loss_by_rows(rows))
    expected = {"P_AUC": auc_by_pairs(rows), "P_LogLoss": loss, "Z_LogLoss": loss}
    assert measurements.figures(packs) == expected


def test_auc_stays_exact_when_a_long_pass_is_merged_on_the_way():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(400, 2, 1)).round(1), rng.integers(2, size=(400, 2, 1))
    steps = [{"p": p, "y": y} for p, y in zip(scores, labels, strict=True)]
    rows = list(zip(scores.ravel().tolist(), labels.ravel().tolist(), strict=True))
    assert figures([AUC("C", "p", "y")], *steps) == {"C_AUC": auc_by_pairs(rows)}


@pytest.mark.parametrize(
    ("metric", "p", "y", "expected"),
    [
        (AUC("C", "p", "y"), [0.1, 0.9], [1, 1], None),
        (AUC("C", "p", "y"), [-math.inf, math.inf], [False, True], 1.0),
        (AUC("C", "p", "y"), [0.1, math.nan], [0, 1], math.nan),
        (LogLoss("C", "p", "y"), [0.0, 1.0], [0, 1], 0.0),
        (LogLoss("C", "p", "y"), [0.0], [1], math.inf),
        (LogLoss("C", "p", "y"), [math.nan], [1], math.nan),
        (LogLoss("C", "p", "y", logits=True), [-1000.0], [1], 1000.0),
    ],
)
def test_extreme_predictions_are_not_smoothed_over(metric, p, y, expected):
    assert figures([metric], {"p": p, "y": y})[metric.name] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("kind", [AUC, LogLoss])
def test_a_label_other_than_0_or_1_is_refused(kind):
    with pytest.raises(SetupError, match=r"'y' holds -1\. Give 0 or 1"):
        figures([kind("C", "p", "y")], {"p": [0.5, 0.5], "y": [1, -1]})


def test_log_odds_given_as_probabilities_are_refused():
    with pytest.raises(SetupError, match=r"holds 2\.5.*logits=True"):
        figures([LogLoss("C", "p", "y")], {"p": [2.5], "y": [1]})
