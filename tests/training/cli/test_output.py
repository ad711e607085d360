import pytest

from training._cli.output import in_command_terms


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Name one with table=.", "Name one with --table."),
        ("refused cause='Pass table=' peer='a'", "refused cause='Pass --table' peer='a'"),
        ("table restored table='jobs' rows=3", "table restored table='jobs' rows=3"),
    ],
)
def test_advice_names_options_and_a_logs_fields_stay(text, shown):
    assert in_command_terms(text) == shown
