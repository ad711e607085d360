import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from training import MAE, RMSE, ComponentRMSE, ErrorRecorder, Mean, SetupError, WeightedTotal


def figures(metrics, *steps):
    tally = ErrorRecorder(metrics)._tally()
    for outputs in steps:
        tally.update(None, outputs)
    return tally.figures()


@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    width=st.sampled_from([(), (1,), (3,), (2, 3)]),
    seed=st.integers(0, 1000),
)
def test_uneven_batches_and_merged_tallies_give_the_figures_of_the_whole_set(sizes, width, seed):
    rng = np.random.default_rng(seed)
    pred, target = rng.normal(size=(2, sum(sizes), *width))
    target[1:][rng.random(target[1:].shape) < 0.2] = np.nan
    recorder = ErrorRecorder(
        [*(kind("E", "p", "t") for kind in (RMSE, ComponentRMSE, MAE)), Mean("Loss", "loss")]
    )
    tallies = [recorder._tally(), recorder._tally()]
    for index, rows in enumerate(np.split(np.arange(len(pred)), np.cumsum(sizes)[:-1])):
        p = torch.tensor(pred[rows], requires_grad=True)
        outputs = {"p": p, "t": target[rows], "loss": p.square().mean()}
        tallies[index % 2].update(({"x": p}, "label"), outputs)
    tallies[0].merge(tallies[1])

    vectors = (pred - target).reshape(-1, width[-1] if width else 1).tolist()
    squares = [sum(c * c for c in v) for v in vectors if not any(map(math.isnan, v))]
    parts = [c for v in vectors for c in v if not math.isnan(c)]
    assert tallies[0].figures() == pytest.approx(
        {
            "E_RMSE": math.sqrt(sum(squares) / len(squares)),
            "E_ComponentRMSE": math.sqrt(sum(c * c for c in parts) / len(parts)),
            "E_MAE": sum(map(abs, parts)) / len(parts),
            "Loss": np.mean(pred**2),
        },
        rel=1e-12,
    )


def test_weighted_total_sums_the_scaled_figures():
    metrics = [
        MAE("E", "p", "t", unit="meV", scale=1000),
        Mean("Loss", "loss"),
        WeightedTotal("Total", {"E_MAE": 0.5, "Loss": 2}),
    ]
    assert figures(metrics, {"p": [1.0], "t": [0.5], "loss": 3})["Total"] == 256


def test_a_metric_without_labels_is_empty_and_so_is_its_total():
    metrics = [RMSE("E", "p", "t"), WeightedTotal("Total", {"E_RMSE": 1})]
    assert figures(metrics, {"p": [1.0], "t": [math.nan]}) == {"E_RMSE": None, "Total": None}


def test_a_nan_prediction_is_not_mistaken_for_a_missing_label():
    assert math.isnan(figures([MAE("E", "p", "t")], {"p": [math.nan, 1], "t": [0, 1]})["E_MAE"])


def test_the_rows_output_weighs_a_scalar():
    steps = {"v": 1.0, "rows": 3}, {"v": 5.0, "rows": torch.tensor(1)}
    assert figures([Mean("V", "v")], *steps) == {"V": 2.0}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float16])
def test_narrow_types_neither_wrap_nor_overflow(dtype):
    outputs = {"p": torch.zeros(1000, dtype=dtype), "t": torch.full((1000,), 200, dtype=dtype)}
    assert figures([RMSE("E", "p", "t"), Mean("T", "t")], outputs) == {"E_RMSE": 200, "T": 200}


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(SetupError, match=r"'p' has shape \(4, 1\), but 't' has \(4,\)"):
        figures([RMSE("E", "p", "t")], {"p": torch.zeros(4, 1), "t": torch.zeros(4)})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([Mean("A", "a"), Mean("A", "b")], "two metrics are called 'A'"),
        ([Mean("A", "a"), WeightedTotal("T", {"B": 1})], "'B'. Choose from: 'A'"),
        (["RMSE"], "is not a metric"),
    ],
)
def test_a_recorder_refuses_metrics_that_do_not_fit(metrics, message):
    with pytest.raises(SetupError, match=message):
        ErrorRecorder(metrics)
