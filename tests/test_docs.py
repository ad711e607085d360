"""The Python examples in the manual run. Another test runs each "```python notest" block."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_as_one_program(page, tmp_path):
    (tmp_path / "example.py").write_text("\n\n".join(examples(page)))
    result = subprocess.run(
        [sys.executable, "-W", "error", "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?://)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_guarantee_names_a_test_that_exists():
    page = (ROOT / "docs/topics/guarantees.md").read_text()
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    rows = [line for line in page.splitlines() if line.startswith("| ") and "| Test |" not in line]
    assert [row for row in rows if not re.search(r"`test_\w+` \|$", row)] == []
    assert [name for name in re.findall(r"`(test_\w+)`", page) if f"def {name}(" not in code] == []


def test_a_snippet_that_its_page_does_not_run_names_the_test_that_does():
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    unrun = [
        f"{page.name}: {line}"
        for page in PAGES
        for before, line in re.findall(r"(.*)\n```python .*\n(.*)", page.read_text())
        if not (name := re.fullmatch(r"<!-- run by (test_\w+) -->", before))
        or f"def {name[1]}(" not in code
    ]
    assert unrun == []


def test_the_table_of_formats_lists_every_fixture_and_no_other():
    rows = re.findall(r"^\|.*?\|.*?\|(.*?)\|", (ROOT / "docs/topics/formats.md").read_text(), re.M)
    folder = ROOT / "tests/fixtures"
    listed = [set(folder.glob(pattern)) for pattern in re.findall("`(.*?)`", "".join(rows))]
    assert all(listed)
    assert {path.name for path in set(folder.iterdir()).difference(*listed)} == {"surface.txt"}
