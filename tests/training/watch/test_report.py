import json
import math
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.training.cli.command import aionet, result_line
from training._errors import SetupError
from training._report import write_report
from training._report.chart import chart

FIXTURE = Path(__file__).parents[2] / "fixtures" / "report-v1"
CURVE = (FIXTURE / "lc.csv").read_text()
HEADER, *ROWS = CURVE.splitlines(keepends=True)
HOSTILE = '</pre></title><script src="x">&amp;'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "run")


def points(svg):
    return [(float(x), float(y)) for x, y in re.findall(r'[" ]([-\d.]+),([-\d.]+)', svg)]


def test_the_command_reports_a_stored_run_without_torch(folder):
    done = aionet("report", "run", cwd=folder.parent, PYTHONPROFILEIMPORTTIME="1")
    assert result_line(done.stdout) == {
        "report": "run/report.html",
        "epochs": 3,
        "best_epoch": 2,
        "best_value": 0.75,
        "failures": 0,
    }
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "training._report" in imported
    assert "torch" not in imported
    assert "Energy_RMSE (eV)" in Page(folder).text


def test_the_command_refuses_a_folder_without_a_run(tmp_path):
    done = aionet("report", ".", cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "holds no run" in done.stderr


def test_text_from_the_run_stays_text(tmp_path):
    folder = tmp_path / "<script>"
    folder.mkdir()
    (folder / "lc.csv").write_text("epoch,<script>_<script>\n1,2\n")
    layout = {"loaders": ["<script>"], "units": {"<script>": HOSTILE}, "best": ["<script>"] * 2}
    (folder / "columns.json").write_text(json.dumps({"format": 1, "maximize": True, **layout}))
    (folder / "config.toml").write_text(f"'{HOSTILE}' = '{HOSTILE}'")
    failure = dict.fromkeys(["epoch", "loader", "error", "message"], HOSTILE)
    (folder / "errors.jsonl").write_text(json.dumps({**failure, "traceback": "\x1b[2J\ud800"}))
    write_report(folder)
    page = Page(folder)
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert page.text.count(HOSTILE) == 8
    assert r"\x1b[2J\ud800" in page.text


@pytest.mark.parametrize(
    "data",
    [
        CURVE.replace("\n", "\r\n").encode("utf-8-sig"),
        CURVE.replace(",", "\t").encode("utf-16"),
        CURVE.replace(",", ";").replace(".", ",").encode(),
        CURVE.replace(",", " , ").encode(),
        CURVE.replace("\n", ",,\n\n").encode(),
        CURVE.replace(",\n", ",N/A\n").encode(),
        CURVE.title().replace("_", " ").encode(),
        CURVE.replace("\n", ",checked\n").encode(),
        CURVE.rstrip().encode(),
        f"Résumé,,\n\n{CURVE}Total,,3.6,2.25\n".encode("cp1252"),
        "".join([HEADER, *reversed(ROWS)]).encode(),
        (CURVE + "4,0.0").encode(),
    ],
    ids=range(12),
)
def test_a_curve_that_was_saved_again_reads_the_same(folder, data):
    (folder / "lc.csv").write_bytes(data)
    run = write_report(folder)
    assert run.epochs == [1, 2, 3]
    assert repr([panel.series for panel in run.panels]) == repr(
        [{"train": [2.5, 1.125, math.nan], "valid": [None, 0.75, 1.5]}, {"": [1e-3, 1e-3, 5e-4]}]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ('epoch,a\n1,"1,234"\n', "line 2: the ',' in '1,234' may mark decimals or"),
        ("epoch;a\n1;0,5\n2;1.234\n", "line 3: the '.' in '1.234' may mark decimals or"),
        ("epoch,a\n1,2\n2,#DIV/0!\n", "line 3: '#DIV/0!' is not a plain number"),
        ("epoch,a\n1,2\n1,3\n", "line 3: epoch 1 comes a second time"),
        ("epoch,a\n1,0,5\n", "line 2: there are 3 cells"),
        ("epoch,a\n1.5,2\n", "line 2: epoch '1.5' is not a whole number"),
        ("epoch,a,a\n1,2,3\n", "'a' twice"),
    ],
)
def test_a_doubtful_curve_is_refused_with_its_cause(folder, text, cause):
    (folder / "lc.csv").write_text(text)
    with pytest.raises(SetupError, match=re.escape(cause)):
        write_report(folder)
    assert not (folder / "report.html").exists()


def test_damage_to_the_other_files_is_noted_on_the_page(folder):
    (folder / "columns.json").write_text('{"format": 2}')
    (folder / "config.toml").write_text("a = ")
    records = [json.dumps({"message": f"<{number}>"}) for number in range(150)]
    (folder / "errors.jsonl").write_text("\n".join([*records, '{"cut']))
    assert write_report(folder).failure_count == 150
    text = Page(folder).text
    for part in ["columns.json cannot", "config.toml cannot", "Line 151", "<49>", "<100>"]:
        assert part in text
    assert "<50>" not in text
    assert "valid_Energy_RMSE" in text


def test_a_long_curve_stays_small_and_keeps_its_spike():
    values = [1.0] * 100_000
    values[54_321] = 9.0
    svg = chart(list(range(1, 100_001)), [values], None)
    line = points(re.search(r"<polyline[^>]*>", svg)[0])
    assert len(svg) < 20_000
    assert [y for _, y in line].count(min(y for _, y in line)) == 1


def test_nan_breaks_a_line_and_an_empty_cell_does_not():
    epochs = [1, 2, 3, 4, 5]
    assert chart(epochs, [[1, 2, None, 3, 4]], None).count("<polyline") == 1
    assert chart(epochs, [[1, 2, math.nan, 3, 4]], None).count("<polyline") == 2
    assert chart([1], [[5.0]], 1).count("<circle") == 1


@given(st.lists(st.none() | st.floats(), min_size=1, max_size=6))
def test_any_values_are_drawn_inside_the_chart(values):
    svg = chart(list(range(len(values))), [values], 0)
    assert all(0 <= float(y) <= 270 for y in re.findall(r' c?y="([^"]*)"', svg))
    finite = [value for value in values if value is not None and math.isfinite(value)]
    assert svg.count("<circle") == len(finite)
