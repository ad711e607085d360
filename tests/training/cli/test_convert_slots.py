import json
import subprocess

import numpy as np
import pytest

from tests.training.cli.command import AIONET, environment
from training.sources.timesplit._slots import MAX_LINE_BYTES, SlotParser


def convert(text, *arguments, **variables):
    command = [AIONET, "convert-slots", *arguments]
    return subprocess.run(
        command, input=text, capture_output=True, env=environment(**variables), timeout=120
    )


@pytest.mark.parametrize(
    ("file", "argument", "names"),
    [
        (
            "criteo_sample.txt",
            "click,1-26,dense_feature",
            ["click", *range(1, 27), "dense_feature"],
        ),
        ("slot_dnn_demo.txt", "1-301", range(1, 302)),
    ],
)
def test_the_samples_give_their_expected_values(test_data, file, argument, names):
    expected = json.loads((test_data / "slots/expected.json").read_text())["files"][file]
    raw = (test_data / "slots" / file).read_bytes()
    done = convert(raw, "--slots", argument, "--form", expected["token_order"])
    assert done.returncode == 0
    assert (b"no line has" in done.stderr) == (expected["slots"] < len(names))
    parser = SlotParser({str(n): "float" if n == "dense_feature" else "uint64" for n in names})
    parser.feed(done.stdout)
    parser.finish()
    batch = parser.take()

    # Neither sample has an id of 0, so each 0 in a sparse slot is padding.
    label = expected["label_slot"]
    sparse = {
        n: s.values[s.values > 0] for n, s in batch.items() if n not in (label, "dense_feature")
    }
    counts = {name: len(sparse.get(name, slot.values)) for name, slot in batch.items()}
    ids = np.concatenate(list(sparse.values()))
    figures = {
        "rows": batch.rows,
        "label_sum": int(batch[label].values.sum()),
        "slots": sum(map(bool, counts.values())),
        "ids": len(ids),
        "distinct_ids": len(np.unique(ids)),
        "smallest_id": int(ids.min()),
        "largest_id": int(ids.max()),
        "ids_at_least_2_63": int((ids >= 2**63).sum()),
        "most_values_in_one_slot_of_a_row": max(np.diff(s.offsets).max() for s in batch.values()),
        "slots_missing_from_some_row": sum(
            0 < len(v) < len(batch[n].values) for n, v in sparse.items()
        ),
        "values_per_slot": {name: count for name, count in counts.items() if count},
    }
    if "dense_feature" in batch:
        dense = batch["dense_feature"].values.astype(np.float64)
        figures["dense_sum"] = pytest.approx(dense.sum(), rel=1e-7)
        figures["dense_max"] = pytest.approx(dense.max(), rel=1e-7)
    about_the_file = {"bytes", "sha256", "token_order", "label_slot"}
    assert figures == {key: expected[key] for key in expected.keys() - about_the_file}


@pytest.mark.parametrize(
    ("form", "line"),
    [
        ("slot:value", b"y:1 x:0.5 2:9 skipped:4 x:0.5 1:18446744073709551615 x:0.25 2:8\n"),
        ("value:slot", b"1:y 0.5:x 9:2 4:skipped 0.5:x 18446744073709551615:1 0.25:x 8:2\n"),
    ],
)
def test_values_keep_their_order_and_an_absent_slot_is_padded(form, line):
    done = convert(line, "--slots", "y,1-3,x", "--form", form)
    assert done.stdout == b"1 1 1 18446744073709551615 2 9 8 1 0 3 0.5 0.5 0.25\n"


@pytest.mark.parametrize(
    ("slots", "status", "message"),
    [
        ("clik,f1", 2, "no line has the slot 'clik', but 'click' was skipped"),
        ("Click,f1", 2, "no line has the slot 'Click', but 'click' was skipped"),
        ("label,f1", 0, "warning: no line has the slot 'label', so"),
        ("click,f10", 0, "warning: no line has the slot 'f10', so"),
        ("click,1-13", 0, "'10', '11' or 2 others, so"),
    ],
)
def test_a_slot_that_no_line_has_is_named(slots, status, message):
    done = convert(b"click:1 f1:2\nclick:0 f1:3 1:4 100:5\n", "--slots", slots)
    assert done.returncode == status
    assert message in done.stderr.decode()


@pytest.mark.parametrize("text", [b"", b"\n", b"a:1\nb:2\n"])
def test_nothing_is_said_of_an_empty_file_or_of_a_slot_that_some_line_has(text):
    done = convert(text, "--slots", "a,b")
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_untidy_file_converts_line_for_line():
    done = convert(b"\xef\xbb\xbfa:1\tb:2\r\n \r\n b:3  a:4", "--slots", "a,b")
    assert (done.returncode, done.stdout) == (0, b"1 1 1 2\n\n1 4 1 3\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"a:1 b", "'b' is not slot:value"),
        (b"a:1 b:", "'b:' is not slot:value"),
        (b"a:1 :2", "':2' is not slot:value"),
        (b"a:1b:2", "'a:1b:2' is not slot:value"),
        (b"1:a 2:b", "Check --form"),
        pytest.param(b"a:" + b"1" * (MAX_LINE_BYTES - 1), "limit of 1,048,576", id="long"),
    ],
)
def test_a_bad_line_is_refused_by_number(line, cause):
    done = convert(b"a:1\n\n" + line + b"\na:2\n", "--slots", "a,b")
    assert (done.returncode, done.stdout) == (2, b"1 1 1 0\n\n")
    assert done.stderr.startswith(b"aionet: line 3: ")
    assert cause in done.stderr.decode()


@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        ("a,,b", "not a slot's name"),
        ("1-3,2", "2 times"),
        ("5-1", "must rise"),
        ("1-999999999", "at most"),
    ],
)
def test_a_bad_list_of_slots_is_refused(slots, cause):
    done = convert(b"", "--slots", slots)
    assert done.returncode == 2
    assert cause in done.stderr.decode()


def test_it_starts_without_heavy_imports():
    done = convert(b"a:1", "--slots", "a", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "training._cli.convert_slots" in imported
    assert not imported & {"torch", "numpy", "fsspec"}


def test_rows_that_end_in_carriage_returns_are_not_joined_into_one():
    run = convert(b"a:1 b:2\ra:3 b:4\r", "--slots", "a,b")
    assert (run.returncode, run.stdout) == (2, b"")
    assert b"line 1: a carriage return" in run.stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_a_log_in_utf_16_is_said_not_to_be_utf_8(encoding):
    done = convert("click:1 1:5\r\nclick:0 1:6\r\n".encode(encoding), "--slots", "click,1")
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"not UTF-8 text" in done.stderr
