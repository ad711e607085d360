"""The journal's contenders run, and their checks catch planted faults. No figure is judged."""

from dataclasses import replace

import numpy as np
import pytest

from bench.cases import journal, pipeline
from bench.harness import Corrupt
from bench.journal.rows import ROW, Source, checked_numbers, require_each_once
from tests.bench.test_contenders import run_briefly

RATES = [
    pytest.param(contender, id=f"{case.name}: {contender.name}")
    for case in journal.CASES[:4]
    for contender in case.contenders
]


@pytest.mark.parametrize(
    "contender",
    [
        *RATES,
        pytest.param(pipeline.crowd(8), id="a crowd of clients"),
        pytest.param(journal.saving(10_000, journal=True), id="save with a journal"),
        pytest.param(journal.saving(10_000, journal=False), id="save without one"),
        pytest.param(journal.restart(10_000, saved=False), id="restart from the journal"),
        pytest.param(journal.restart(10_000, saved=True), id="restart from a snapshot"),
    ],
)
@pytest.mark.long
def test_contender_runs_intact(contender):
    outcome = run_briefly(contender)
    if outcome.status == "not measured":
        pytest.skip(str(outcome.failure))
    assert outcome.status == "ok", f"{outcome.failure}\n{outcome.log}"


def test_missing_server_is_not_measured_and_says_how_to_get_it():
    peer = journal.queue(journal.PEER, "takes", {"width": 256})
    options = {"command": "no-such-server", "blocking": True}
    program = replace(peer.program, params={**peer.program.params, "options": options})
    outcome = run_briefly(replace(peer, program=program))
    assert outcome.status == "not measured"
    if "no-such-server" not in str(outcome.failure):
        pytest.skip(str(outcome.failure))
    assert "conda-forge valkey-server" in str(outcome.failure)


def test_rows_have_170_bytes():
    assert sum(column.nbytes for column in Source().fresh(1).values()) == ROW.itemsize == 170


@pytest.mark.parametrize("field", ROW.names)
def test_field_taken_from_the_next_row_is_corrupt_data(field):
    batch = Source(10_000).fresh(256)
    assert checked_numbers(batch).tolist() == list(range(10_000, 10_256))
    with pytest.raises(Corrupt, match="not what was added"):
        checked_numbers({**batch, field: Source(10_001).fresh(256)[field]})


@pytest.mark.parametrize("numbers", [[4, 5], [4, 5, 5], [4, 5, 6, 6], [3, 4, 5]])
def test_lost_repeated_and_old_rows_are_corrupt_data(numbers):
    require_each_once(np.array([6, 4, 5]), 4, 7)
    with pytest.raises(Corrupt, match="each come back once"):
        require_each_once(np.array(numbers), 4, 7)
