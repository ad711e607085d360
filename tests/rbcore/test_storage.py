"""Variable fields, `capacity_bytes`, `compress` and `storage_dir`: their limits and bad input."""

import os
import pickle
import subprocess
import sys
import threading
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest

import rbcore
from rbcore import Ragged, SchemaError
from tests.rbcore.test_snapshots import dump, step

SCHEMA = {"tokens": ("int32", (None,)), "text": str}
IN_TMPFS = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']


def run(code, *args, prefix=()):
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr


def spoiled(offsets):
    column = Ragged(np.arange(3), [0, 1, 3])
    object.__setattr__(column, "offsets", np.array(offsets))
    return column


@pytest.mark.parametrize(
    ("tokens", "text", "cause"),
    [
        ([[1], [0] * 300], ["", ""], "row 1 has 1,200 bytes.*'tokens'.*capacity_bytes"),
        ([[1], [2]], ["", "\ud800"], "'text' has text that UTF-8 cannot encode"),
        ([[1], [2]], ["", b"a"], "'text' holds str, not bytes"),
        ([[1], [2]], ["", None], "'text' holds str, not NoneType"),
        ([[1], [2]], "ab", "'text' is a str, but its column must be a list"),
        ([[1], [2.5]], ["", ""], "'tokens'.*2.5"),
        ([[1], [[2]]], ["", ""], r"'tokens' has shape \(1, 1\)"),
        ([[1], [2], [3]], ["", ""], "rows"),
        *[
            (spoiled(offsets), ["", ""], "'tokens' has offsets that do not fit")
            for offsets in ([0, 1, 4], [1, 1, 3], [0, 4, 3], [0, -1, 3], [0.0, 1.0, 3.0])
        ],
    ],
)
def test_a_bad_value_is_refused_by_name_and_nothing_is_added(tokens, text, cause):
    buffer = rbcore.ReplayBuffer(9, schema=SCHEMA, capacity_bytes=1000, seed=0)
    buffer.add({"tokens": [1, 2], "text": "kept"})
    before = dump(buffer)
    with pytest.raises(SchemaError, match=cause):
        buffer.extend({"tokens": tokens, "text": text})
    with pytest.raises(SchemaError, match=cause):
        buffer.update([0, 0], {"tokens": tokens, "text": text})
    assert dump(buffer) == before


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"schema": {"x": ("int8", (2, None))}}, SchemaError, "Only the first axis"),
        ({"schema": SCHEMA, "compress": ["token"]}, SchemaError, "token"),
        ({"compress": "obs"}, TypeError, r"a list of fields, such as \['obs'\]"),
        ({"capacity_bytes": 0}, ValueError, "capacity_bytes"),
        (
            {"storage_dir": "/no/such"},
            FileNotFoundError,
            "storage_dir '/no/such': there is no such",
        ),
        ({"storage_dir": __file__}, NotADirectoryError, "cannot use storage_dir .* Name a folder"),
        (
            {"schema": {"x": ("int8", (99,))}, "compress": ["x"], "capacity_bytes": 50},
            SchemaError,
            "'x'.*capacity_bytes",
        ),
    ],
)
def test_bad_options_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        rbcore.ReplayBuffer(9, **options)


def test_only_the_extra_fields_of_steps_may_vary():
    with pytest.raises(SchemaError, match="'obs'"):
        rbcore.TransitionBuffer(9, schema={"obs": ("int8", (None,)), "action": "int8"})


def test_text_infers_its_field_and_another_length_shows_the_schema():
    buffer = rbcore.ReplayBuffer(9)
    buffer.add({"tokens": np.int32([1, 2]), "text": "a", "png": b"\0"})
    with pytest.raises(SchemaError, match="If its length varies") as caught:
        buffer.add({"tokens": np.int32([1]), "text": "", "png": b""})
    advised = rbcore.ReplayBuffer(9, schema=eval(str(caught.value).split("schema=")[1]))
    advised.extend({"tokens": [[1, 2], [1]], "text": ["a", ""], "png": [b"\0", b""]})
    batch = advised.get([1, 0])
    assert batch["tokens"].padded(fill=-1).tolist() == [[1, -1], [1, 2]]
    assert (batch["text"], batch["png"]) == (["", "a"], [b"", b"\0"])


def test_a_vector_reward_is_summed_by_element():
    schema = {"obs": ("float32", (1,)), "action": "int64", "reward": ("float32", (2,))}
    buffer = rbcore.TransitionBuffer(9, n_step=2, gamma=0.5, schema=schema)
    for n in range(3):
        buffer.add(step(n, n + 1) | {"obs": [n], "next_obs": [n + 1], "reward": [n, 10]})
    for each in buffer, pickle.loads(pickle.dumps(buffer)):
        assert each.get([0, 1, 2])["reward"].tolist() == [[0.5, 15], [2, 15], [2, 10]]
        assert next(each.scan())["reward"].tolist() == [[0, 10], [1, 10], [2, 10]]


def test_updates_take_the_ids_of_windows_and_pass_over_padding():
    buffer = rbcore.ReplayBuffer(9, sampler=rbcore.Prioritized(), seed=0)
    buffer.extend({"episode": [1, 1], "state": [0.0, 0.0]})
    batch = buffer.sample_windows(1, length=2, by="episode", burn_in=1)
    assert batch.ids.tolist() == [[-1, 0, 1]]
    buffer.update(batch.ids, {"state": [[7.0, 8.0, 9.0]]})
    buffer.update_priorities(batch.ids, [[np.nan, 2, 3]])
    assert buffer.get([0, 1])["state"].tolist() == [8, 9]
    assert buffer.priorities([0, 1]).tolist() == pytest.approx([2, 3])
    assert buffer.stale_updates == 0


def test_a_masked_element_is_refused():
    buffer = rbcore.ReplayBuffer(9)
    buffer.add({"x": np.ma.array([1, 2], mask=False)})
    for value in (masked := np.ma.array([1, -9999], mask=[0, 1])), [1, np.ma.masked]:
        with pytest.raises(SchemaError, match="'x' has masked elements"):
            buffer.add({"x": value})
    with pytest.raises(SchemaError, match="'x' has masked elements"):
        buffer.extend({"x": [masked]})
    assert len(buffer) == 1


def test_a_clock_that_float32_rounds_warns_once_and_shows_the_schema():
    buffer = rbcore.ReplayBuffer(9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(3):
            buffer.add({"at": 1.8e9 + 57.5 + n, "small": 0.1})
        rbcore.ReplayBuffer(9).add({"exact": 2.0**30})
    [warning] = caught
    assert "schema={'at': ('float64', ()), 'small': ('float32', ())}" in str(warning.message)


def test_a_space_gives_its_dtype_shape_and_nesting():
    spaces = gym.spaces
    space = spaces.Dict(at=spaces.Box(0, 1, (4,)), move=spaces.Discrete(3), say=spaces.Text(5))
    buffer = rbcore.ReplayBuffer(9, schema={"obs": space})
    buffer.add({"obs": (obs := space.sample())})
    got = buffer.get([0])["obs"]
    np.testing.assert_array_equal(got["at"], obs["at"][None], strict=True)
    assert (got["move"].tolist(), got["say"]) == ([obs["move"]], [obs["say"]])


def test_a_save_holds_one_moment_while_values_come_and_go(tmp_path):
    buffer = rbcore.ReplayBuffer(3000, schema=SCHEMA, compress=["text"], capacity_bytes=6 << 20)

    def add(n):
        buffer.add({"tokens": np.full(n % 2000, n), "text": str(n) * 99})

    def write():
        while not done.is_set():
            add(buffer._core.next_id)

    for n in range(3000):
        add(n)
    done, writer = threading.Event(), threading.Thread(target=write)
    writer.start()
    try:
        for name in "abc":
            buffer.save(tmp_path / name)
            time.sleep(0.01)
    finally:
        done.set()
        writer.join()
    for name in "abc":
        [batch] = rbcore.load(tmp_path / name).scan()
        assert batch["text"] == [str(n) * 99 for n in batch.ids]
        assert (batch["tokens"].values == np.repeat(batch.ids, batch.ids % 2000)).all()


UNDER_A_CAP = """
import resource, sys
import numpy as np, rbcore, zstandard.backend_cffi

private = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) << 10
cap = private + (24 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
rows = 4 * cap // 65536 + 1
noise = np.random.default_rng(0).integers(0, 256, 65536, np.uint8)


def fill(shape, **options):
    buffer = rbcore.ReplayBuffer(rows, schema={"x": ("uint8", shape)}, **options)
    for n in range(rows):
        buffer.add({"x": noise * np.uint8(n % 256 | 1) + np.uint8(n % 251)})
    for _ in range(20):
        batch = buffer.sample(16)
        for n, x in zip(batch.ids.tolist(), batch["x"]):
            assert (x == noise * np.uint8(n % 256 | 1) + np.uint8(n % 251)).all()
    assert len(buffer) == rows


for shape in (65536,), (None,):
    fill(shape, storage_dir=sys.argv[1])
try:
    fill((65536,))
except MemoryError:
    sys.exit()
sys.exit("the cap does not bind")
"""


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="it maps terabytes")
def test_a_buffer_four_times_a_cap_on_private_memory_fills_and_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    run(UNDER_A_CAP, tmp_path)
    assert not list(tmp_path.iterdir())


ON_A_FULL_DISK = """
import errno, sys
import numpy as np, pytest, rbcore

with pytest.raises(OSError, match="storage_dir") as caught:
    rbcore.ReplayBuffer(99, schema={"x": ("uint8", (1 << 20,))}, storage_dir=sys.argv[1])
assert caught.value.errno == errno.ENOSPC

buffer = rbcore.ReplayBuffer(999, schema={"x": bytes}, storage_dir=sys.argv[1])
with pytest.raises(OSError, match="storage_dir"):
    for n in range(999):
        buffer.extend({"x": [bytes([n % 256]) * 50_000] * 3})
assert len(buffer) == 3 * n > 60
assert buffer.get(buffer.ids())["x"] == [bytes([i // 3]) * 50_000 for i in range(3 * n)]
buffer.delete(buffer.ids()[:60])
assert buffer.add({"x": bytes(50_000)}) == 3 * n
"""


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    prefix = [*IN_TMPFS, str(tmp_path)]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("no small disk can be mounted here")
    run(ON_A_FULL_DISK, tmp_path, prefix=prefix)


FORKED = """
import os, sys
import pytest, rbcore

buffer = rbcore.ReplayBuffer(2, storage_dir=sys.argv[1])
buffer.add({"x": 1})
if not os.fork():
    for call in lambda: buffer.extend({"x": [7, 7]}), lambda: buffer.sample(1):
        with pytest.raises(RuntimeError, match="storage_dir"):
            call()
    os._exit(0)
assert os.wait()[1] == 0
assert buffer.get([0])["x"] == 1
"""


def test_a_forked_child_cannot_touch_its_parents_files(tmp_path):
    run(FORKED, tmp_path)


def test_importing_rbcore_loads_no_large_library():
    run(
        "import sys, rbcore; rbcore.ReplayBuffer(1).add({'x': 'a'}); rbcore.to_parquet; "
        "assert not {'torch', 'pyarrow', 'pandas', 'gymnasium'} & set(sys.modules)"
    )
