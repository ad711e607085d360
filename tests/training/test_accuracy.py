import math

import numpy as np
import pytest
import torch

from tests.training.test_metrics import figures
from training import Accuracy, SetupError

METRIC = {"kind": "Accuracy", "name": "Top", "prediction": "p", "target": "y"}


@pytest.mark.parametrize("shape", [(), (5,)])
def test_uneven_batches_give_the_share_of_all_labelled_rows(shape):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(60, *shape, 4)), rng.integers(4, size=(60, *shape)) * 1.0
    labels[rng.random(labels.shape) < 0.3] = np.nan
    steps = [
        {"p": torch.tensor(p, requires_grad=True), "y": torch.tensor(y)}
        for p, y in zip(np.split(scores, [1, 1, 40]), np.split(labels, [1, 1, 40]), strict=True)
    ]
    expected = (scores.argmax(-1) == labels).sum() / np.isfinite(labels).sum()
    assert figures([METRIC], *steps) == {"Top_Accuracy": expected}


@pytest.mark.parametrize(
    ("p", "y", "expected"),
    [
        (torch.eye(2, dtype=torch.bfloat16), torch.tensor([0, 0]), 50),
        ([[1, 1], [1, 1], [1, 1], [1, 1]], [0, 0, 0, 1], 75),
        ([0.2, 0.8], 1, 100),
        ([[0, 1]], [math.nan], None),
        ([[math.nan, 1]], [0], math.nan),
        ([[math.nan, 1], [1, 0]], [math.nan, 0], 100),
    ],
)
def test_ties_and_missing_values(p, y, expected):
    figure = figures([Accuracy("Top", "p", "y", scale=100)], {"p": p, "y": y})["Top_Accuracy"]
    assert figure == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("p", "y", "message"),
    [
        ([[0, 1]], [-1], r"'y' holds -1\. Give a class from 0 to 1, or NaN"),
        ([[0, 1]], [2], "holds 2"),
        ([[0, 1]], [0.5], "holds 0.5"),
        ([[0, 1]], [[0, 1]], r"has shape \(1, 2\), and 'y' has \(1, 2\)"),
        ([0, 1], [0, 1], "along the last axis"),
        ([[0.3], [0.9]], [0, 1], "two or more classes"),
    ],
)
def test_outputs_that_are_not_scores_and_classes_are_refused(p, y, message):
    with pytest.raises(SetupError, match=message):
        figures([METRIC], {"p": p, "y": y})
