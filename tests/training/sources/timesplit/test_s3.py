import asyncio
import gc
import gzip
import json
import os
import socket
import subprocess
import sys
import uuid

import boto3
import pytest
import tomli_w
import torch

import training
from tests.training.cli.command import aionet, result_line, sets
from tests.training.sources.timesplit.logs import (
    KINDS,
    dataset,
    ids_of,
    lines,
    params,
    read,
    reading_threads,
)
from tests.waiting import PATIENCE, until
from training.sources.timesplit import DataError, OnlineTraining

SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""

# It leaves each partition half-written until it is told to go on.
WRITER = """
import json, sys, boto3
client = boto3.client("s3", **json.loads(sys.argv[1]))
def put(index, name, ids):
    body = "".join(f"1 {number} 2 0.5 1.5\\n" for number in ids).encode()
    client.put_object(Bucket=sys.argv[2], Key=f"20260101/00{5 * index:02}/{name}", Body=body)
for index in range(4):
    put(index, "part-0", range(10 * index, 10 * index + 5))
    print("half", flush=True)
    sys.stdin.readline()
    put(index, "part-1", range(10 * index + 5, 10 * index + 10))
    put(index, "to.hadoop.done", [])
"""


@pytest.fixture(scope="module", autouse=True)
def only_test_credentials(tmp_path_factory):
    absent = str(tmp_path_factory.mktemp("aws") / "absent")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", absent)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", absent)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        yield


@pytest.fixture(scope="module")
def endpoint(only_test_credentials):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def options(endpoint):
    return {"endpoint_url": endpoint, "key": "test", "secret": "test"}


class Bucket:
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.root = f"s3://{self.name}"
        self.options = options(endpoint)
        self.login = {
            "endpoint_url": endpoint,
            "aws_access_key_id": "test",
            "aws_secret_access_key": "test",
        }
        self.client = boto3.client("s3", **self.login)
        self.client.create_bucket(Bucket=self.name)

    def put(self, files):
        for name, body in ({"to.hadoop.done": b""} | files).items():
            self.client.put_object(Bucket=self.name, Key=f"20260101/0000/{name}", Body=body)


@pytest.fixture
def bucket(endpoint):
    bucket = Bucket(endpoint)
    yield bucket
    bucket.client.close()


async def test_a_trainer_reads_each_partition_once_while_another_process_writes(bucket):
    seen = []

    def step(model, batch):
        if model.training:
            seen.extend(batch["id"].values.tolist())
        loss = model(torch.from_numpy(batch["dense"].values).view(-1, 2)).square().mean()
        return {"loss": loss, "rows": batch.rows}

    model = torch.nn.Linear(2, 1)
    trainer = training.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.01), step)
    recorder = training.ErrorRecorder([training.Mean("Loss", "loss")])
    command = [sys.executable, "-c", WRITER, json.dumps(bucket.login), bucket.name]
    logs = dataset(bucket.root, storage_options=bucket.options)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        async with logs, OnlineTraining(logs, "20260101", 5, timeout=PATIENCE) as online:
            run = asyncio.create_task(online.runner(trainer, recorder, epochs=4).run())
            for index in range(4):
                assert await asyncio.to_thread(writer.stdout.readline) == b"half\n"
                await until(lambda rows=10 * index: len(seen) >= rows or run.done())
                begin = f"2026010100{5 * index:02}"
                assert len(await logs.get_file_list(begin, 5)) == 1
                assert not await logs.check_ready(begin, 5)
                assert seen == list(range(10 * index))
                os.write(writer.stdin.fileno(), b"\n")
            await run
    assert writer.returncode == 0
    assert seen == list(range(40))


@pytest.mark.parametrize("kind", KINDS)
async def test_large_packed_empty_and_oddly_named_objects_are_read(bucket, kind):
    files = {"": b"", "a": lines(range(300_000)), "b c+[1]*.gz": gzip.compress(lines([300_000]))}
    bucket.put(files | {"empty": b"", "_SUCCESS": b"x"})
    settings = {"storage_options": bucket.options, "dataset_type": kind, "batch_size": 8192}
    assert await read(bucket.root, **settings) == list(range(300_001))


def test_the_clicks_recipe_reads_with_options_that_it_does_not_store(bucket, tmp_path):
    bucket.put({"part": lines([0, 1])})
    (tmp_path / "s3.toml").write_text(tomli_w.dumps(bucket.options | {"secret": "hush-hush"}))
    logs = sets(data_path=f"{bucket.root}/%Y%m%d/%H%M", storage_options_file="s3.toml")
    logs += sets(slots='["click", "dense"]', float_slots='["dense"]', split_interval=5)
    logs += sets(begin_time=20260101, score_from=20260101, windows=1, buckets=8)
    done = aionet("train", "clicks", "--run-dir", "run", *logs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert result_line(done.stdout)["rows_scored"] == 2
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("run/*.*"))
    assert b"s3.toml" in stored
    assert b"hush-hush" not in stored


async def test_a_cut_object_is_named_by_its_address(bucket):
    bucket.put({"part.gz": gzip.compress(lines(range(99)))[:-9]})
    with pytest.raises(DataError, match=f"{bucket.root}/20260101/0000/part.gz"):
        await read(bucket.root, storage_options=bucket.options)


async def test_an_object_replaced_while_it_streams_is_refused(bucket):
    bucket.put({"part": lines([1]) * 400_000})
    settings = {"storage_options": bucket.options, "dataset_type": "QueueDataset"}
    async with dataset(bucket.root, batch_size=8192, **settings) as logs:
        batches = aiter(await logs.load_dataset(params()))
        await anext(batches)
        bucket.put({"part": lines([2]) * 400_000})
        with pytest.raises(OSError, match=r"0000/part: .*changed while it was read"):
            await ids_of(batches)


async def test_dropping_a_dataset_with_an_idle_connection_is_no_error(caplog):
    # Like S3, and unlike moto, this server keeps a connection open after it has answered.
    async def answer(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    writers = []
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        kept = options(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        try:
            assert await dataset("s3://logs", storage_options=kept).check_ready("20260101", 5)
            await asyncio.sleep(0)
            gc.collect()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        finally:
            for writer in writers:
                writer.close()
    assert not caplog.records


async def test_a_server_that_never_answers_does_not_hold_up_cancelling():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.setblocking(False)
        slow = options(f"http://127.0.0.1:{silent.getsockname()[1]}")
        slow["config_kwargs"] = {"read_timeout": 10 * PATIENCE}  # so only cancelling ends it
        logs = dataset("s3://logs", storage_options=slow)
        waiting = asyncio.create_task(logs.load_dataset(params()))
        connection, _ = await asyncio.get_running_loop().sock_accept(silent)
        with connection:
            waiting.cancel()
            await asyncio.wait([waiting], timeout=PATIENCE)
            assert waiting.cancelled()
            assert not reading_threads()


async def test_an_outage_is_an_error_not_a_missing_done_file():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        down = options(f"http://127.0.0.1:{refusing.getsockname()[1]}")
        down["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        with pytest.raises(OSError, match=r"s3://logs/20260101/0000/to\.hadoop\.done"):
            await dataset("s3://logs", storage_options=down).check_ready("20260101", 5)
