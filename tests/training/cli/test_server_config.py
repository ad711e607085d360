import re

import pytest

import rbcore
from rbcore.service import Queue
from tests.training.cli.command import ROOT
from training._cli.options import read_token
from training._cli.server_config import build_tables, read_config
from training._errors import InputError

[EXAMPLE], [ROLLOUTS_EXAMPLE], [QUEUE_EXAMPLE], [SHARD_EXAMPLE] = (
    re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    for page in ("howto/serve.md", "howto/rollouts.md", "howto/durable-queue.md", "scaling.md")
)
TABLE = "[tables.t]\ncapacity = 8\n"
ROLLOUTS = TABLE + 'buffer = "rollouts"\nschema = { version = "int64", reward = "float32" }\n'
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def tables_of(folder, text):
    path = folder / "server.toml"
    path.write_text(text)
    return build_tables(read_config(path), path)


def test_the_manuals_queue_and_shard_are_built(tmp_path):
    assert tables_of(tmp_path, QUEUE_EXAMPLE)["jobs"].limiter.lease == 600
    assert type(tables_of(tmp_path, SHARD_EXAMPLE)["replay"].buffer.sampler) is rbcore.Prioritized


def test_the_manuals_example_builds_the_tables_that_it_describes(tmp_path):
    replay, frames = tables_of(tmp_path, EXAMPLE).values()
    assert type(replay.buffer) is rbcore.ReplayBuffer
    assert replay.buffer.sampler.alpha == 0.7
    assert replay.buffer.schema == {"obs": ("float32", (17,)), "reward": ("float32", ())}
    assert repr(replay.limiter) == "SamplesPerInsert(8, min_size=1000, tolerance=8000)"
    assert (frames.buffer.capacity, frames.buffer.n_step, frames.buffer.frame_stack) == (1e5, 3, 4)
    assert frames.limiter.min_size == 5000


def test_a_file_of_the_first_release_keeps_its_meaning():
    path = ROOT / "tests" / "fixtures" / "settings-v1" / "server.toml"
    config = read_config(path)
    assert (config.address, config.snapshot_interval) == ("tcp://127.0.0.1:7001", 60)
    files = (config.snapshot_dir, config.tls_cert, config.tls_key)
    assert files == tuple(str(path.parent / name) for name in ("saved", "cert.pem", "key.pem"))
    assert (config.peer_timeout, config.queue_bytes, config.max_message_bytes) == (9, 2**20, 2**24)
    assert (config.accept_weights, config.max_weight_bytes) == (False, 2**24)
    rows, steps, queue, stack = build_tables(config, path).values()
    assert (rows.buffer.sampler.alpha, rows.buffer.max_uses) == (0.7, 3)
    assert rows.buffer.schema == {"obs": ("float32", (17,)), "reward": ("float32", ())}
    assert repr(rows.limiter) == "SamplesPerInsert(2, min_size=10, tolerance=40)"
    assert (steps.buffer.n_step, steps.buffer.gamma, steps.buffer.frame_stack) == (3, 0.9, 4)
    assert (type(steps.buffer.sampler), steps.limiter.min_size) == (rbcore.Uniform, 5)
    assert (type(queue.buffer.sampler), type(queue.limiter)) == (rbcore.Fifo, Queue)
    assert (type(stack.buffer.sampler), stack.buffer.capacity) == (rbcore.Lifo, 8)


def test_a_table_may_hold_any_data_compressed_and_on_disk(tmp_path):
    (tmp_path / "scratch").mkdir()
    keys = 'capacity_bytes = 9\ncompress = ["text"]\nstorage_dir = "scratch"\n'
    keys += 'schema = { tokens = ["int32", ["any"]], text = "str" }'
    buffer = tables_of(tmp_path, TABLE + keys)["t"].buffer
    buffer.extend({"tokens": [[1], [], [2]], "text": ["a", "bc", "def"]})
    assert buffer.get(buffer.ids())["text"] == ["bc", "def"]
    assert buffer._core.space.folder == str(tmp_path / "scratch")


def test_a_queue_gives_each_row_once_in_order(tmp_path):
    table = tables_of(tmp_path, TABLE + 'limiter = "queue"')["t"]
    table.buffer.extend({"x": [1, 2, 3]})
    assert list(table.buffer.sample(2)["x"]) == [1, 2]
    assert len(table) == 1


def test_a_queues_leases_have_a_time_limit_only_if_one_is_set(tmp_path):
    queue = TABLE + 'limiter = "queue"\n'
    assert tables_of(tmp_path, queue)["t"].limiter.lease is None
    assert tables_of(tmp_path, queue + "lease = 1.5")["t"].limiter.lease == 1.5


def test_a_queue_of_rollouts_takes_the_keywords_of_its_class(tmp_path):
    queue = tables_of(tmp_path, ROLLOUTS_EXAMPLE + "lease = 9")["rollouts"]
    assert (queue.buffer.capacity, queue.group_by, queue.group_size) == (4096, "prompt", 8)
    assert (queue.late, queue.weights, queue.max_lag) == (("reward",), "policy", 2)
    assert (queue.rows_per_version, queue.expire, queue.lease) == (128, 300, 9)
    plain = tables_of(tmp_path, ROLLOUTS)["t"]
    assert (plain.group_size, plain.max_lag) == (1, None)
    assert tables_of(tmp_path, f"accept_weights = true\n{ROLLOUTS}max_lag = 0")["t"].max_lag == 0


def test_paths_count_from_the_files_folder(tmp_path):
    (tmp_path / "server.toml").write_text('snapshot_dir = "saved"\n' + TABLE)
    assert read_config(tmp_path / "server.toml").snapshot_dir == str(tmp_path / "saved")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding):
    (tmp_path / "plain.toml").write_text(EXAMPLE)
    (tmp_path / "other.toml").write_text(EXAMPLE, encoding, newline="\r\n")
    assert read_config(tmp_path / "other.toml") == read_config(tmp_path / "plain.toml")
    (tmp_path / "token").write_text("sesame \n\n", encoding, newline="\r\n")
    assert read_token(tmp_path / "token") == "sesame"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table to serve"),
        ("metrics_port = 65536\n" + TABLE, "metrics_port must be at most 65535"),
        ('metrics_host = "127.0.0.1"\n' + TABLE, "no effect without metrics_port"),
        ('metrics_port = 0\nmetrics_host = ""\n' + TABLE, "metrics_host must be an IP address"),
        ("[table.t]", "'table'. Did you mean 'tables'"),
        ("adress = 1\n" + TABLE, "'adress'. Did you mean 'address'"),
        ("[tables.t]\ncapactiy = 8", "'tables.t.capactiy'. Did you mean 'capacity'"),
        ("[tables]\ncapacity = 8", "Begin each with [tables.NAME]"),
        ("[[tables]]\ncapacity = 8", "Begin each with [tables.NAME]"),
        ("capacity = 8", "Put it under [tables.NAME]"),
        (TABLE + 'snapshot_dir = "s"', "tables.t.snapshot_dir is the server's setting"),
        ("[tables.t]", "capacity is missing"),
        ("[tables.t]\ncapacity = 0", "tables.t.capacity must be at least 1"),
        ("[tables.t]\ncapacity = '1M'", "tables.t.capacity must be a whole number, not '1M'"),
        (TABLE + 'sampler = "priority"', 'tables.t.sampler must be "uniform" or "prioritized"'),
        (TABLE + "alpha = 0.5", 'alpha has no effect here. Set sampler = "prioritized"'),
        (TABLE + 'limiter = "queue"\nmax_uses = 2', "Leave sampler and max_uses out"),
        (TABLE + "n_step = 3", 'Set buffer = "transitions"'),
        (TABLE + 'limiter = "samples_per_insert"', "ratio is missing"),
        (TABLE + "min_size = 9", "[tables.t]"),
        (TABLE + "schema = 3", "tables.t.schema must be a section"),
        (TABLE + 'schema.obs = "flot32"', "'flot32' for field 'obs'"),
        ("snapshot_interval = 5\n" + TABLE, "no effect without snapshot_dir"),
        ("journal = true\n" + TABLE, "journal needs snapshot_dir"),
        ('journal = "false"\n' + TABLE, "journal must be true or false"),
        (TABLE + "journal = true", "tables.t.journal is the server's setting"),
        (TABLE + "lease = 5", 'lease has no effect here. Set limiter = "queue"'),
        (TABLE + 'limiter = "queue"\nlease = 0', "tables.t.lease must be"),
        (TABLE + "max_lag = 0", 'max_lag has no effect here. Set buffer = "rollouts"'),
        (TABLE + 'buffer = "rollouts"', "schema is missing"),
        (ROLLOUTS + 'limiter = "min_size"', 'limiter has no effect with buffer = "rollouts"'),
        (ROLLOUTS + 'compress = ["reward"]', "compress has no effect with"),
        (ROLLOUTS + "max_lag = 0", "Set accept_weights = true"),
        (ROLLOUTS + 'late = "reward"', "tables.t.late must be a list"),
        (ROLLOUTS + 'late = ["rewards"]', "'rewards'"),
        (ROLLOUTS + 'group_by = "version"\ngroup_size = 2', "expire"),
        ('snapshot_dir = ""\n' + TABLE, "snapshot_dir must be a path"),
        ('token = "sesame"\n' + TABLE, "Set AIONET_TOKEN"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tables_of(tmp_path, text)


@pytest.mark.parametrize("text", ["", " \n", "secret\nsecret", "secret" * 200])
def test_an_unusable_token_is_refused_without_being_shown(monkeypatch, text):
    monkeypatch.setenv("AIONET_TOKEN", text)
    with pytest.raises(InputError, match="AIONET_TOKEN") as caught:
        read_token(None)
    assert "secret\n" not in str(caught.value)
    assert "secretsecret" not in str(caught.value)


def test_a_token_file_overrides_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("AIONET_TOKEN", "old")
    (tmp_path / "token").write_text("new\n")
    assert read_token(tmp_path / "token") == "new"
