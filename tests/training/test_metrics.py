import math
import tomllib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from training import (
    MAE,
    RMSE,
    ComponentRMSE,
    ErrorRecorder,
    Mean,
    Metric,
    SetupError,
    WeightedTotal,
)


def figures(metrics, *steps):
    measurements = ErrorRecorder(metrics)._measurements()
    for outputs in steps:
        measurements.add(measurements.measure(None, outputs))
    return measurements.figures()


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
    passes = [recorder._measurements(), recorder._measurements()]
    for index, rows in enumerate(np.split(np.arange(len(pred)), np.cumsum(sizes)[:-1])):
        p = torch.tensor(pred[rows], requires_grad=True)
        outputs = {"p": p, "t": target[rows], "loss": p.square().mean()}
        passes[index % 2].add(passes[0].measure(({"x": p}, "label"), outputs))

    vectors = (pred - target).reshape(-1, width[-1] if width else 1).tolist()
    squares = [sum(c * c for c in v) for v in vectors if not any(map(math.isnan, v))]
    parts = [c for v in vectors for c in v if not math.isnan(c)]
    assert passes[0].figures([measurements.pack() for measurements in passes]) == pytest.approx(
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


class Accuracy(Metric):
    def measure(self, outputs, rows):
        return (outputs["score"].round() == outputs["label"]).sum(), rows

    def value(self, merged):
        return merged[0] / merged[1]


class AUC(Metric):
    merges = 0

    def measure(self, outputs, rows):
        return torch.stack([outputs["score"], outputs["label"]], dim=1)

    def merge(self, parts):
        self.merges += 1
        return np.concatenate(parts)

    def value(self, merged):
        ranks = rankdata(merged[:, 0])[merged[:, 1] == 1]
        return (ranks.mean() - (len(ranks) + 1) / 2) / (len(merged) - len(ranks))


@pytest.mark.parametrize("shares", [(1,), (0.9, 0.1), (0.5, 0, 0.5)])
def test_own_metrics_are_exact_over_uneven_steps_and_ranks(shares):
    rng = np.random.default_rng(0)
    score, label = rng.random(900).round(2), rng.integers(2, size=900).astype(float)
    recorder = ErrorRecorder([AUC("AUC"), Accuracy("Accuracy", unit="%", scale=100)])
    passes = [recorder._measurements() for _ in shares]
    for rows in np.array_split(np.arange(900), 400):
        outputs = {"score": torch.tensor(score[rows], requires_grad=True)}
        outputs["label"] = torch.tensor(label[rows])
        passes[rng.choice(len(shares), p=shares)].add(passes[0].measure(None, outputs))
    gaps = score[label == 1][:, None] - score[label == 0]
    expected = {
        "AUC": np.mean((gaps > 0) + (gaps == 0) / 2),
        "Accuracy": 100 * np.mean(score.round() == label),
    }
    packs = [measurements.pack() for measurements in passes]
    for measurements in passes:
        assert measurements.figures(packs) == pytest.approx(expected, rel=1e-12)


def test_an_own_metric_that_saw_no_step_is_empty():
    assert figures([AUC("AUC"), Accuracy("A")]) == {"AUC": None, "A": None}


def test_a_metric_that_keeps_every_row_is_not_merged_over_and_over():
    metric, outputs = AUC("AUC"), {"score": torch.tensor([0.0, 1]), "label": torch.tensor([0.0, 1])}
    assert figures([metric], *[outputs] * 4000) == {"AUC": 1}
    assert metric.merges < 8


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda outputs: outputs["scores"], "no step output called 'scores'. Choose from: 'score'"),
        (lambda outputs: outputs["score"], r"shapes \[\(1,\), \(2,\)\].*override merge"),
        (lambda outputs: None, "returned None"),
    ],
)
def test_mistakes_in_an_own_metric_are_named(measure, message):
    class Mistaken(Accuracy):
        def measure(self, outputs, rows):
            return measure(outputs)

    with pytest.raises(SetupError, match=message):
        figures([Mistaken("M")], {"score": torch.ones(2)}, {"score": torch.ones(1)})


def test_built_in_metrics_can_be_named_in_toml():
    settings = tomllib.loads("""
        metrics = [
            { kind = "RMSE", name = "F", prediction = "p", target = "t", unit = "mN", scale = 10 },
            { kind = "ComponentRMSE", name = "F", prediction = "p", target = "t" },
            { kind = "MAE", name = "F", prediction = "p", target = "t" },
            { kind = "Mean", name = "Loss", key = "loss" },
            { kind = "WeightedTotal", name = "Total", weights = { F_RMSE = 0.5, Loss = 2 } },
        ]
    """)
    assert figures(settings["metrics"], {"p": [[3, 4]], "t": [[0, 0]], "loss": 1}) == {
        "F_RMSE": 50,
        "F_ComponentRMSE": math.sqrt(12.5),
        "F_MAE": 3.5,
        "Loss": 1,
        "Total": 27,
    }


MEAN = {"kind": "Mean", "name": "L", "key": "loss"}


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([MEAN | {"kind": "rmse"}], "no kind of metric called 'rmse'. Choose from: 'Mean', 'RMSE'"),
        ([{"name": "L"}], "needs a .kind.. Choose from: 'Mean'"),
        ([MEAN | {"units": "eV"}], "called 'units'. Choose from: 'name', 'key', 'unit', 'scale'"),
        ([{"kind": "Mean", "name": "L"}], "lacks 'key'"),
        ([MEAN | {"key": ["loss"]}], "key must be a string"),
        ([MEAN | {"unit": 3}], "unit must be a string"),
        ([MEAN | {"scale": "1e3"}], "scale must be a finite number"),
        ([MEAN | {"scale": math.nan}], "scale must be a finite number"),
        ([{"kind": "WeightedTotal", "name": "T", "weights": ["L"]}], "has no weights"),
        ([{"kind": "WeightedTotal", "name": "T", "weights": {"L": "x"}}], "weight of 'L' must"),
        (MEAN, "must be a list"),
    ],
)
def test_settings_that_name_no_metric_are_refused_with_the_choices(metrics, message):
    with pytest.raises(SetupError, match=message):
        ErrorRecorder(metrics)
