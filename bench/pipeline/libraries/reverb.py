"""Reverb, with an item for each row, since only items can be sampled.

It has no call that makes an item for each row of a chunk, so an actor walks through its chunks.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any

from bench.pipeline.isolation import require_isolation
from bench.pipeline.libraries import TABLE
from bench.replay.rows import Columns

require_isolation()  # before TensorFlow is even imported
reverb = import_module("reverb")
tf = import_module("tensorflow")

PREFETCH = 2  # as ours


@asynccontextmanager
async def server(example: Columns, capacity: int) -> AsyncIterator[object]:
    table = reverb.Table(
        TABLE,
        sampler=reverb.selectors.Uniform(),
        remover=reverb.selectors.Fifo(),
        max_size=capacity,
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={name: tf.TensorSpec(v.shape, v.dtype) for name, v in example.items()},
    )
    serving = reverb.Server([table])
    try:
        yield (
            f"localhost:{serving.port}",
            lambda: table.info.rate_limiter_info.insert_stats.completed,
        )
    finally:
        serving.stop()


def _rows(columns: Columns) -> list[Columns]:
    """Keep NumPy's scalars, because Reverb would take Python's floats for float64."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@asynccontextmanager
async def writer(
    address: str, example: Columns, width: int, in_flight: int = 256
) -> AsyncIterator[object]:
    # This writer makes its items in C++, which a trajectory writer leaves to Python.
    structured = reverb.structured_writer
    step = structured.create_reference_step(dict.fromkeys(example))
    config = structured.create_config({name: step[name][-1] for name in example}, TABLE)
    stream = reverb.Client(address).structured_writer([config])

    async def write(rows: Sequence[Columns]) -> None:
        for row in rows:
            stream.append(row)
        stream.flush(block_until_num_items=in_flight)

    async def flush() -> None:
        stream.flush()

    yield _rows, write, flush


@asynccontextmanager
async def sampler(address: str, size: int, streams: int = 1) -> AsyncIterator[object]:
    def connect(_: object = None) -> Any:
        return reverb.TrajectoryDataset.from_table_signature(
            address, TABLE, max_in_flight_samples_per_worker=2 * size
        ).batch(size)

    dataset = connect()
    if streams > 1:
        dataset = tf.data.Dataset.range(streams).interleave(
            connect, streams, num_parallel_calls=streams, deterministic=False
        )
    # Otherwise tf.data adds a prefetch that grows without bound, and the audit sees stale rows.
    batches = dataset.prefetch(PREFETCH).as_numpy_iterator()

    async def sample() -> Any:
        return next(batches).data

    yield sample
