"""Rows that are packed straight into shared memory, and a client that changes them afterwards."""

import numpy as np
import pytest

import rbcore
from rbcore.service import ReplayClient, ReplayServer, Table
from rbcore.service._client.lane import Lane
from rbcore.service._server.table_port import TablePort
from tests.aionet.test_shared_memory import is_in_segment

pytestmark = pytest.mark.shares_memory


def steps(count):
    frames = np.arange(count + 1, dtype=np.int64)[:, None].repeat(4, axis=1)
    ends = np.zeros(count, bool)
    columns = {"obs": frames[:-1], "next_obs": frames[1:], "action": np.arange(count)}
    return columns | {"reward": np.ones(count, np.float32), "terminated": ends, "truncated": ends}


@pytest.mark.parametrize("journal", [False, True])
async def test_the_server_reads_only_values_from_where_the_client_packed_them(
    tmp_path, journal, monkeypatch
):
    packed, offered, add_chunk, offer = [], [], Lane.add_chunk, TablePort._offer

    def spy(seen, method):
        return lambda *given: seen.append(given[-1]) or method(*given)

    monkeypatch.setattr(Lane, "add_chunk", spy(packed, add_chunk))
    monkeypatch.setattr(TablePort, "_offer", spy(offered, offer))
    table = Table(rbcore.TransitionBuffer(10_000))
    options = {"snapshot_dir": tmp_path, "journal": journal}
    async with (
        ReplayServer("tcp://127.0.0.1:0", {"t": table}, **options) as server,
        ReplayClient(server.address) as client,
    ):
        await client.extend("t", steps(4096))
        await client.flush()
        ours, theirs = packed[0][-1], offered[0][-1]
        assert is_in_segment(ours)
        assert list(map(is_in_segment, offered[0])) == [False] * 4 + [not journal]
        ours[0, 0] = 99
        assert (theirs[0, 0] == 99) == (not journal)
        batch = await client.sample("t", 4096, replace=False)
    assert sorted(batch["obs"][:, 0]) == list(range(4096))
