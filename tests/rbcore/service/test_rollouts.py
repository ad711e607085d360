import asyncio
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import rbcore
from rbcore.service import BlockingReplayClient, ReplayClient, ReplayServer, RolloutQueue
from tests.rbcore.service.rig import LOOPBACK, Site, cancel, queue_of, served
from tests.waiting import until

SCHEMA = {"prompt": "int64", "version": "int64", "tokens": ("int32", (None,))}
SCHEMA |= {"reward": "float32", "ref": ("float32", (None,))}
GROUPS = {"group_by": "prompt", "group_size": 2, "expire": 600, "late": ["reward", "ref"]}
FIXTURE = Path(__file__).parents[2] / "fixtures" / "rollouts-v1"


def queue(size=8, **options):
    return RolloutQueue(size, schema=SCHEMA, **GROUPS | options)


def rows(*prompts, version=0):
    versions = np.broadcast_to(version, len(prompts))
    return {"prompt": prompts, "version": versions, "tokens": [[p] * (p % 5) for p in prompts]}


async def judge(client, count=99):
    for name in "reward", "ref":
        todo = await client.take("t", count, missing=name, timeout=10)
        values = todo["prompt"] if name == "reward" else list(todo["tokens"])
        await client.update("t", todo.ids, {name: values})


async def prompts_in(table):
    return [int(p) async for batch in table.scan() for p in batch["prompt"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"expire": None}, "needs expire"),
        ({"group_by": None}, "needs group_by"),
        ({"group_by": "reward"}, "integer or a str"),
        ({"group_size": 9}, "group_size"),
        ({"late": ["rewad"]}, "no field 'rewad'"),
        ({"late": "reward"}, "a list of fields"),
        ({"late": ["version"], "max_lag": 1}, "each row's version"),
        ({"expire": 0}, "above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        queue(**options)


async def test_a_bad_call_fails_alone():
    async with served(table := queue(max_lag=1)) as (_, client):
        await client.extend("t", rows(1, 1))
        ids = await client.ids("t")
        for call, cause in [
            (client.add("t", {"version": 0, "tokens": []}), "'prompt'"),
            (client.extend("t", rows(2) | {"reward": [1]}), "'reward' is late"),
            (client.sample("t", 2), "Use take"),
            (client.take("t", 3), "multiple of group_size"),
            (client.take("t", 10), "can never give"),
            (client.take("t", 2, missing="tokens"), "'tokens' is not late"),
            (client.take("t", 2, missing="ref", max_tokens=5), "max_tokens is for whole groups"),
            (client.update("t", ids, {"reward": [1, 2], "version": [0, 0]}), "not late"),
            (client.update("t", ids, {"reward": ["a", "b"]}), "'reward'"),
            (client.reserve("t", 2), "rows_per_version"),
            (table.extend(rows(3, 3, version=[0, 1])), "version 1.*Nothing was added"),
        ]:
            with pytest.raises(ValueError, match=cause):
                await call
        await judge(client)
        assert (await client.take("t", 2))["reward"].tolist() == [1, 1]
        assert len(table) == 2


async def test_a_plain_queue_refuses_what_only_rollouts_have():
    async with served(queue_of()) as (_, client):
        for call in (
            client.reserve("t", 1),
            client.take("t", 1, max_tokens=1),
            client.release("t", [], missing="reward"),
        ):
            with pytest.raises(ValueError, match="is for a RolloutQueue"):
                await call


async def test_a_row_from_the_future_is_rejected_alone_and_stays_so_after_a_crash(tmp_path):
    async with Site(tmp_path, lambda: {"t": queue(max_lag=1)}) as site:
        async with ReplayClient(site.address) as client:
            await site.server.publish("policy", 0)
            await client.extend("t", rows(1, 2, 1, version=[1, 2, 0]))
            with pytest.raises(ValueError, match=r"version 2, but the newest.*is 1"):
                await client.flush()
            await site.restart()
            await client.extend("t", rows(3))
        assert await prompts_in(site.table) == [1, 1, 3]


@pytest.mark.parametrize("how", ["crash", "stop"])
async def test_a_groups_rows_pass_those_that_wait_and_go_in_once(tmp_path, how):
    async with (
        Site(tmp_path, lambda: {"t": queue(4)}) as site,
        ReplayClient(site.address) as writer,
        ReplayClient(site.address) as learner,
    ):
        await writer.extend("t", rows(1, 2, 3, 4, 1, 3, 2, 4))
        await until(lambda: len(site.table) == 4)
        assert await prompts_in(site.table) == [1, 2, 1, 2]
        await site.table.flush()
        await site.restart(how)
        taken = []
        for _ in range(2):
            await judge(learner)
            batch = await learner.take("t", 4, timeout=10)
            await learner.ack("t", batch.ids)
            taken += batch["prompt"].tolist()
        await writer.flush()
        assert (taken, site.table.rows_inserted) == ([1, 1, 2, 2, 3, 3, 4, 4], 8)


async def test_a_local_writer_gets_each_rows_own_id_when_some_pass():
    table = queue(2, late=[])
    columns = rows(1, 2, 1, 2) | {"reward": [0, 1, 2, 3], "ref": [[]] * 4}
    writing = asyncio.create_task(table.extend(columns))
    await table.ack((await table.take(2)).ids)
    batch, ids = await table.take(2), await writing
    assert (batch.ids.tolist(), batch["reward"].tolist()) == (ids[[1, 3]].tolist(), [1, 3])


async def test_two_judges_work_on_one_row_and_a_lost_ones_rows_go_back():
    async with served(queue()) as (server, client):
        await client.extend("t", rows(1, 1))
        async with ReplayClient(server.address) as other:
            first = await other.take("t", 9, missing="reward", timeout=10)
            second = await client.take("t", 9, missing="ref")
            assert first.ids.tolist() == second.ids.tolist()
            assert list(first) == ["prompt", "version", "tokens"]
            with pytest.raises(TimeoutError, match="2 rows wait for the late field 'reward'"):
                await client.take("t", 1, missing="reward", timeout=0)
        await client.release("t", second.ids, missing="ref")
        await judge(client)
        await client.update("t", first.ids, {"reward": [9, 9]})
        assert (await client.take("t", 2))["reward"].tolist() == [1, 1]


async def test_a_judges_lease_runs_out():
    table = queue(lease=0.02)
    await table.extend(rows(1))
    first = await table.take(1, missing="ref")
    assert (await table.take(1, missing="ref", timeout=10)).ids == first.ids


async def test_an_incomplete_group_expires_with_a_warning_and_frees_its_room(caplog):
    table = queue(2, expire=0.05)
    await table.extend(rows(1))
    with caplog.at_level(logging.WARNING):
        await table.extend(rows(2), timeout=10)
    assert (table.rows_expired, await prompts_in(table)) == (1, [2])
    assert "incomplete after 0.05 s" in caplog.text


async def test_a_time_out_says_what_is_missing():
    async with served(queue(max_lag=0, rows_per_version=2)) as (server, client):

        async def reason(call):
            with pytest.raises(TimeoutError) as caught:
                await call
            return str(caught.value)

        assert "waits for more rows" in await reason(client.take("t", 2, timeout=0))
        await client.extend("t", rows(1))
        assert "wait for 1 more rows" in await reason(client.take("t", 2, timeout=0))
        await client.extend("t", rows(1))
        assert "fresh weights" in await reason(client.reserve("t", 2, timeout=0))
        await judge(client)
        await server.publish("policy", 0)
        assert "2 were dropped for want of fresh" in await reason(client.take("t", 2, timeout=0))


async def test_reservations_follow_the_versions_the_learner_and_the_clients():
    table = queue(16, max_lag=1, rows_per_version=2)

    async def is_granted(client, count):
        try:
            await client.reserve("t", count, timeout=0)
        except TimeoutError:
            return False
        return True

    async with served(table) as (server, client):
        async with ReplayClient(server.address) as other:
            assert [await is_granted(other, n) for n in (3, 2, 1)] == [True, False, True]
        await client.reserve("t", 4, timeout=10)
        await client.extend("t", rows(1, 1, 2, 2))
        await judge(client)
        assert server.status()["tables"]["t"]["rows_reserved"] == 0
        await client.ack("t", (await client.take("t", 2)).ids)
        assert not await is_granted(client, 2)  # They would be two versions old at their turn.
        await server.publish("policy", 0)
        assert [await is_granted(client, 2) for _ in range(2)] == [True, False]

        hungry = asyncio.create_task(table.take(6))
        await client.reserve("t", 2, timeout=10)
        assert not await is_granted(client, 2)
        await cancel(hungry)


async def test_a_group_that_comes_row_by_row_lets_no_more_be_reserved():
    table = queue(max_lag=0, rows_per_version=2)
    hungry = asyncio.create_task(table.take(2))
    await table.reserve(2)
    await table.extend(rows(1))
    with pytest.raises(TimeoutError):
        await table.reserve(2, timeout=0.02)
    await cancel(hungry)


async def test_a_reservation_lapses():
    table = queue(max_lag=0, rows_per_version=2, expire=0.02)
    await table.reserve(2)
    await table.reserve(2, timeout=10)


async def test_a_blocking_client_has_every_role_and_keys_may_be_text():
    schema = {"prompt": str, "version": "int64", "tokens": ("int8", (3,)), "note": str}
    options = GROUPS | {"late": ["note"], "max_lag": 0, "rows_per_version": 4}

    def work(address):
        with BlockingReplayClient(address) as client:
            client.reserve("t", 4)
            for prompt in "abba":
                client.add("t", {"prompt": prompt, "version": 0, "tokens": [1, 2, 3]})
            client.release("t", client.take("t", 1, missing="note").ids, missing="note")
            todo = client.take("t", 9, missing="note")
            client.update("t", todo.ids, {"note": list("wxyz")})
            return client.take("t", 4, max_tokens=11)["note"]

    async with ReplayServer(LOOPBACK, {"t": RolloutQueue(4, schema=schema, **options)}) as server:
        assert await asyncio.to_thread(work, server.address) == ["w", "z"]


async def half_done(client):
    await client.extend("t", rows(1, 2, 1, 3, 3))
    await judge(client, 3)
    await client.take("t", 1, missing="reward")


async def check_half_done(table):
    assert (await table.take(2, timeout=10))["ref"].padded().tolist() == [[1], [1]]
    await table.extend(rows(2))
    assert (await table.take(9, missing="ref"))["prompt"].tolist() == [3, 3, 2]


@pytest.mark.parametrize("journal", [False, True])
async def test_a_restart_keeps_groups_and_late_values(tmp_path, journal):
    async with (
        Site(tmp_path, lambda: {"t": queue()}, journal=journal) as site,
        ReplayClient(site.address) as client,
    ):
        await half_done(client)
        await site.restart("stop")
        await check_half_done(site.table)
        # Only with a journal does the judge keep its lease.
        assert len((await site.table.take(9, missing="reward")).ids) == 3 - journal


async def test_the_first_version_of_the_format_is_restored(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "saved")
    async with Site(tmp_path, lambda: {"t": queue()}) as site:
        await check_half_done(site.table)
        assert await prompts_in(site.table) == [1, 2, 1, 3, 3, 2]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: queue(group_size=4), "group_size"),
        (lambda: queue(late=["ref"]), "late"),
        (lambda: queue_of(8), "of a RolloutQueue"),
    ],
)
async def test_a_snapshot_is_refused_by_another_kind_of_queue(tmp_path, other, cause):
    async with served(queue(), {"snapshot_dir": tmp_path}) as (_, client):
        await half_done(client)
    with pytest.raises(rbcore.SnapshotError, match=cause):
        await ReplayServer(LOOPBACK, {"t": other()}, snapshot_dir=tmp_path).__aenter__()
