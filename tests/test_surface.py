"""What users may rely on changes only on purpose. `tests/surface.py` makes the list."""

from pathlib import Path

from tests.surface import surface

LISTED = (Path(__file__).parent / "fixtures/surface.txt").read_text().splitlines()


def test_nothing_that_was_released_has_gone_or_changed():
    # A line may change only by gaining a keyword argument that has a default.
    assert sorted(set(LISTED) - set(surface())) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(set(surface()) - set(LISTED)) == []
