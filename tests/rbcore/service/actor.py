"""An actor process: writes numbered rows, and prints what it saw."""

import asyncio
import itertools
import json
import sys

import numpy as np

import aionet
import rbcore.service


async def main(address, number, rows):
    # One that writes for ever ends by losing its server, and need not wait long for another.
    options = {} if rows else {"peer_timeout": 0.1}
    async with rbcore.service.ReplayClient(address, name=f"actor-{number}", **options) as client:
        version, weights = await client.latest("policy")
        for n in range(rows) if rows else itertools.count():
            await client.add("t", {"actor": number, "n": n, "obs": np.full(4, n, np.float32)})
    seen = {"version": version, "w": weights["w"].tolist(), "torch": "torch" in sys.modules}
    print(json.dumps(seen))


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
    except aionet.PeerLost:
        sys.exit(3)
