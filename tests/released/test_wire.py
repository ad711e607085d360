"""A released peer and one from the working tree understand each other, whichever listens."""

import contextlib
import shutil

import numpy as np
import pytest

from rbcore.service import ReplayClient
from tests.proxy import CuttingProxy
from tests.released.processes import aionet, program, result_of, started
from tests.released.programs.talk import TOKEN
from tools.releases import WORKING_TREE

ANY_PORT = "tcp://127.0.0.1:0"
KINDS = ["async", "blocking"]


async def send_and_receive(sides, route, *options):
    client, server = sides
    async with (
        started(program(server, "transport", "receive")) as receiver,
        route(await receiver.hear()) as way,
    ):
        address = getattr(way, "address", way)
        sent = await result_of(program(client, "transport", "send", address, *options))
        received = await receiver.result()
    assert len(received) > 1500
    assert received == sent["messages"]
    assert sent["refused"]
    return sent


async def test_every_kind_of_value_arrives_unchanged_and_a_wrong_token_is_refused(sides):
    await send_and_receive(sides, contextlib.nullcontext, "tensors")


async def test_messages_arrive_once_and_in_order_across_cut_connections(sides):
    def proxy(address):
        return CuttingProxy(address, cuts=8, max_bytes=(300_000, 400))

    assert (await send_and_receive(sides, proxy))["reconnects"] > 0


async def play_operations(client, server, kind, *options):
    async with started(program(server, "replay_server", ANY_PORT, *options)) as serving:
        command = program(client, "replay_client", "operations", kind, await serving.hear())
        async with started(command) as calling:
            for cue in ("publish", "finish"):
                assert await calling.hear() == cue
                serving.tell(cue)
                assert await serving.hear() == cue
            seen = await calling.result()
        serving.tell("stop")
        await serving.output()
    return seen


@pytest.mark.parametrize("kind", KINDS)
async def test_every_replay_operation_gives_what_it_gave_within_the_release(old, sides, kind):
    seen = await play_operations(*sides, kind)
    assert seen == await play_operations(old, old, kind)

    assert seen["wrong token"] == "Refused"
    assert seen["use_rows"]["get"]["rows"]["n"]["values"] == [2, 3, -4, -5]
    assert seen["use_rows"]["errors"][:3] == ["KeyError", "SchemaError", "ValueError"]
    assert seen["use_steps"][0]["rows"]["reward"]["values"][:2] == [1, 27]
    limited = seen["use_limiters"]
    assert [*limited["queue"], limited["enough"]] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert (limited["too few"], limited["sizes"]) == ("TimeoutError", [38, 0, 0])
    assert seen["use_weights"][-1]["layer"]["w"]["values"] == [[0, 1, 2], [3, 4, 5]]
    assert (seen["polled"], seen["finished"]) == (2, "ServerFinished")


@pytest.mark.parametrize("kind", KINDS)
async def test_rows_are_stored_once_and_prefetched_across_cut_connections(sides, kind):
    client, server = sides
    async with (
        started(program(server, "replay_server", ANY_PORT)) as serving,
        CuttingProxy(await serving.hear(), cuts=6, max_bytes=(60_000, 2000)) as proxy,
    ):
        seen = await result_of(program(client, "replay_client", "stream", kind, proxy.address))
    assert sum(proxy.cuts) > 0
    assert seen["stored"] == list(range(10_000))
    assert seen["drawn"] == seen["ids"]
    assert len({tuple(batch) for batch in seen["drawn"]}) == 20


async def play_restart(client, first_server, second_server, kind):
    """A client stays while one server saves and stops, and another takes its place."""
    shutil.rmtree("saved", ignore_errors=True)
    async with started(program(first_server, "replay_server", ANY_PORT, "saved")) as first:
        address = await first.hear()
        async with started(program(client, "replay_client", "restart", kind, address)) as calling:
            assert await calling.hear() == "restart"
            first.tell("stop")
            await first.output()
            async with started(program(second_server, "replay_server", address, "saved")) as second:
                await second.hear()
                calling.tell("go on")
                return await calling.result()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_client_goes_on_when_a_server_restarts_from_an_old_snapshot(old, sides, kind):
    client, server = sides
    seen = await play_restart(client, old, server, kind)
    assert seen == await play_restart(old, old, old, kind)
    assert seen["after"] == seen["before"]
    assert seen["after"]["rows"]["size"] == 38
    assert seen["numbers"] == [-5, -4, 0, 2, 3, *range(8, 40)]  # Row 1 has a priority of zero.
    assert seen["earlier ids"] == "KeyError"
    assert seen["queue"] == [9, 10]


async def test_the_status_command_reads_a_server_that_the_serve_command_started(sides, tmp_path):
    client, server = sides
    (tmp_path / "token").write_text("secret\n")
    (tmp_path / "server.toml").write_text(
        f'address = "{ANY_PORT}"\n[tables.replay]\ncapacity = 12\nsampler = "prioritized"\n'
    )
    async with started(aionet(server, "serve", "server.toml", "--token-file=token")) as serving:
        address = (await serving.hear())["address"]
        async with started(aionet(client, "status", address, "--token-file=token")) as asking:
            rows = [line.split()[:3] for line in (await asking.output()).splitlines()]
    assert ["replay", "0", "12"] in rows


async def test_a_learner_trains_from_a_queue(old, sides):
    client, server = sides
    newer_use = ["checkpoint"] if server is old else []
    async with (
        started(program(server, "replay_server", ANY_PORT)) as serving,
        started(program(client, "queue_learner", await serving.hear(), *newer_use)) as learner,
    ):
        assert await learner.hear() == {"seen": list(range(8)), "left": 2}
        if newer_use:
            assert "server of this release" in await learner.hear()


async def play_go(client, server):
    shutil.rmtree("games", ignore_errors=True)
    async with (
        started(program(server, "selfplay", "learn")) as learner,
        started(program(client, "selfplay", "play", await learner.hear())) as worker,
    ):
        seen = await worker.hear(), await learner.hear()
        for running in (worker, learner):
            running.tell("stop")
            await running.output()
    return seen


async def test_a_self_play_worker_gets_the_models_and_its_games_become_batches(old, sides):
    models, passes = await play_go(*sides)
    assert models == [[0, 5, [0, 0]], [1, 5, [1, 1]]]
    assert [each["positions"] for each in passes] == [6, 13]
    assert (models, passes) == await play_go(old, old)


async def test_leases_from_a_released_server_are_refused_with_the_fix(old):
    async with (
        started(program(old, "replay_server", ANY_PORT)) as serving,
        ReplayClient(await serving.hear(), token=TOKEN) as client,
    ):
        await client.extend("queue", {"n": [0, 1]})
        for call in (client.take("queue", 1), client.ack("queue", [0])):
            with pytest.raises(ValueError, match="Upgrade the server"):
                await call
        assert (await client.sample("queue", 2))["n"].tolist() == [0, 1]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_released_client_sees_no_difference_in_a_server_with_a_journal(old, kind):
    seen = await play_operations(old, WORKING_TREE, kind, "saved", "journal")
    assert seen == await play_operations(old, old, kind)


async def test_a_released_server_fills_into_and_refuses_weights_with_the_fix(old):
    async with (
        started(program(old, "replay_server", ANY_PORT)) as serving,
        ReplayClient(await serving.hear(), token=TOKEN) as client,
    ):
        own = np.zeros((2, 3), np.float32)
        _, weights = await client.latest("policy", into={"layer": {"w": own}, "round": 0})
        assert (own.tolist(), weights["round"]) == ([[0, 1, 2], [3, 4, 5]], 1)
        with pytest.raises(ValueError, match=r"too old to take weights.*Upgrade the server"):
            await client.publish("policy", weights)
