"""TransferQueue with its simple storage. It runs on Ray, and so only where Ray may."""

import asyncio
import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from bench.pipeline.isolation import started_ray
from bench.rollouts.rows import BATCH, GROUP, Tally, groups_of, ready_groups

PARTITION, FIELDS = "rollouts", ["number", "prompt", "tokens"]
POLL_SECONDS = 0.005


class Generator:
    def __init__(self, in_flight: int) -> None:
        library = importlib.import_module("transfer_queue")
        library.init()
        self._client, self._in_flight = library.get_client(), in_flight
        self._ready = [
            torch.nested.nested_tensor_from_jagged(torch.tensor(values), torch.tensor(offsets))
            for values, offsets in ready_groups()
        ]

    def put(self, rows: range) -> None:
        tensor_dict = importlib.import_module("tensordict").TensorDict
        groups = (tensor_dict(group, batch_size=GROUP) for group in groups_of(rows, self._ready))

        async def put_some() -> None:
            for group in groups:
                await self._client.async_put(group, partition_id=PARTITION)

        async def put_all() -> None:
            await asyncio.gather(*(put_some() for _ in range(self._in_flight)))

        asyncio.run(put_all())


@contextmanager
def rate(in_flight: int, units: int) -> Iterator[Callable[[float], float]]:
    # The controller and each storage unit reserve one of Ray's processors.
    with started_ray(1 << 27, cpus=units + 1) as ray:
        library = importlib.import_module("transfer_queue")
        settings = {
            "controller": {"polling_mode": True},  # or an early `get_meta` sleeps for 5 s
            "backend": {"SimpleStorage": {"num_data_storage_units": units}},
        }
        library.init(importlib.import_module("omegaconf").OmegaConf.create(settings))
        client, tally = library.get_client(), Tally()
        generator = ray.remote(num_cpus=0)(Generator).remote(in_flight)
        ray.get(generator.put.remote(range(0)))

        def run_round(seconds: float) -> float:
            rows, numbers = tally.begin(seconds), []
            putting = generator.put.remote(rows)
            for _ in rows[::BATCH]:
                while not (meta := client.get_meta(FIELDS, BATCH, PARTITION, task_name="learn")):
                    time.sleep(POLL_SECONDS)
                batch = client.get_data(meta)
                numbers.append(batch["number"].numpy().copy())
                client.clear_samples(meta)
            figure = tally.end(numbers, batch["tokens"])
            ray.get(putting)
            return figure

        try:
            yield run_round
        finally:
            library.close()
