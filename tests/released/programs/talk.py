"""How a script talks to its test: JSON goes out, and single words come in."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Mapping

import numpy as np

TOKEN = "a shared secret"


def plain(value):
    """Return `value` in a form that JSON holds, with its types, dtypes and shapes."""
    if isinstance(value, np.ndarray | np.generic):
        small = value.size <= 256 and value.dtype.kind in "biuf"
        values = value.tolist() if small else hashlib.sha256(value.tobytes()).hexdigest()
        return {"dtype": str(value.dtype), "shape": np.shape(value), "values": values}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": plain(list(value))}
    if isinstance(value, bytes | bytearray):
        return {type(value).__name__: hashlib.sha256(value).hexdigest()}
    if type(value).__name__ == "Tensor":
        return {"tensor": str(value.dtype), "values": value.tolist()}
    return value


def plain_batch(batch, first_id=0):
    ids = np.where(batch.ids < 0, -1, batch.ids - first_id)
    return plain({"rows": dict(batch), "ids": ids, "weights": batch.weights, "mask": batch.mask})


def say(value):
    print(json.dumps(value), flush=True)


async def hear():
    return (await asyncio.to_thread(sys.stdin.readline)).strip()
