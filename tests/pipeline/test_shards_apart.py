"""Shards on two hosts serve clients on a third, with a token and TLS.

Run as a module, this file is the clients. It prints what they saw as a line of JSON.
"""

import asyncio
import json
import ssl
import sys
from contextlib import AsyncExitStack
from functools import partial

import numpy as np
import trustme

import aionet
from rbcore.service import ReplayClient
from tests.namespaces import require_namespaces, switched_hosts
from tests.training.cli.command import AIONET
from tests.waiting import PATIENCE

TOKEN = "sesame"
ROWS = (100, 300)
CONFIG = """\
address = "tcp://0.0.0.0:7000"
accept_weights = true
tls_cert = "{ip}.pem"
[tables.replay]
capacity = 1000
sampler = "prioritized"
alpha = 1.0
"""


async def test_shards_on_two_hosts_serve_a_third_with_a_token_and_tls(tmp_path):
    require_namespaces()
    authority, trusted, token = trustme.CA(), tmp_path / "ca.pem", tmp_path / "token"
    authority.cert_pem.write_to_path(trusted)
    token.write_text(TOKEN)
    with switched_hosts(3) as (*servers, client):
        addresses = [f"tcp://{host.ip}:7000" for host in servers]
        async with asyncio.timeout(3 * PATIENCE), AsyncExitStack() as stack:
            shards = []
            for host in servers:
                pem = authority.issue_cert(host.ip).private_key_and_cert_chain_pem
                pem.write_to_path(tmp_path / f"{host.ip}.pem")
                (config := tmp_path / f"{host.ip}.toml").write_text(CONFIG.format(ip=host.ip))
                serve = host.python(AIONET, "serve", config, "--token-file", token)
                shards.append(await stack.enter_async_context(serve))
            for shard in shards:
                assert await shard.stdout.readline()
            seen = await printed(client, "-m", __name__, trusted, *addresses)
            options = ("--json", "--token-file", token, "--tls-ca", trusted)
            status = await printed(client, AIONET, "status", *addresses, *options)
    assert seen == {
        "drawn": list(range(sum(ROWS))),
        "drawn after the update": [0, sum(ROWS) - 1],
        "weights": [1, [1.0, 2.0]],
        "refused": ["wrong token", "no token", "no TLS", "unknown authority"],
    }
    assert status["tables"]["replay"]["size"] == sum(ROWS)
    assert sorted(shard["tables"]["replay"]["size"] for shard in status["shards"]) == list(ROWS)


async def printed(host, *arguments):
    async with host.python(*arguments) as process:
        output = await process.stdout.read()
        assert await process.wait() == 0
    return json.loads(output)


async def clients(trusted, *addresses):
    context = ssl.create_default_context(cafile=trusted)
    connect = partial(ReplayClient, list(addresses), token=TOKEN, ssl=context)
    seen = {"refused": []}
    async with connect() as first, connect() as second, connect(prefetch=0) as learner:
        for writer, numbers in zip(
            (first, second), np.split(np.arange(sum(ROWS)), ROWS[:1]), strict=True
        ):
            await writer.extend("replay", {"number": numbers})
            await writer.flush()
        batch = await learner.sample("replay", 20_000)
        seen["drawn"] = np.unique(batch["number"]).tolist()
        at_an_end = np.isin(batch["number"], [0, sum(ROWS) - 1])
        await learner.update_priorities("replay", batch.ids, np.where(at_an_end, 1e15, 1))
        batch = await learner.sample("replay", 100)
        seen["drawn after the update"] = np.unique(batch["number"]).tolist()
        await learner.publish("policy", np.array([1.0, 2.0]))
        version, weights = await second.latest("policy")
        seen["weights"] = [version, weights.tolist()]
    for name, options in {
        "wrong token": {"token": "barley"},
        "no token": {"token": None},
        "no TLS": {"ssl": None},
        "unknown authority": {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
    }.items():
        try:
            async with connect(**options):
                pass
        except aionet.Refused:
            seen["refused"].append(name)
    print(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(clients(*sys.argv[1:]))
