import pytest

from bench import slot_parsing
from bench.harness import Corrupt


@pytest.mark.parametrize("reader", ["training", "Python split"])
def test_a_round_passes_and_then_fails_on_one_wrong_id(reader, monkeypatch):
    with slot_parsing.parse(reader, 20, 2**64, 4) as run_round:
        assert run_round(0) > 0

    multislot = slot_parsing.multislot
    monkeypatch.setattr(slot_parsing, "multislot", lambda rows: b"1 7" + multislot(rows)[3:])
    with slot_parsing.parse(reader, 20, 2**64, 4) as run_round, pytest.raises(Corrupt):
        run_round(0)
