import errno
import io
import os
import signal
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

import rbcore
from rbcore import SnapshotError, _snapshot
from tests.rbcore.test_snapshot_fixtures import example_aged, example_heap
from tests.rbcore.test_snapshots import (
    drawn,
    dump,
    example_rows,
    example_steps,
    like_example_steps,
    parse,
    seal,
    split,
    step,
)

each_kind = pytest.mark.parametrize("example", [example_rows, example_steps, example_heap])


@each_kind
def test_the_file_is_framed_as_documented(example):
    assert seal(*split(dump(example()))) == dump(example())


def test_a_long_payload_is_cut_into_chunks_as_documented():
    buffer = rbcore.ReplayBuffer(9)
    buffer.extend({"x": np.ones((9, 1_000_000), np.uint8)})
    file = io.BytesIO(dump(buffer))
    covered = file.read(20)
    size = int.from_bytes(covered[12:], "little")
    for length in 0, 4 << 20, 4 << 20, size - (8 << 20):
        covered += file.read(length)
        assert file.read(4) == struct.pack("<I", zlib.crc32(covered))
    assert file.read() == b""


@each_kind
def test_a_file_cut_at_any_length_is_refused(example):
    data = dump(example())
    for length in range(len(data)):
        with pytest.raises(SnapshotError, match="cut short"):
            parse(data[:length])


@each_kind
def test_any_flipped_bit_is_refused(example):
    data = dump(example())
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(
            SnapshotError, match="fail their checksum" if bit >= 64 else "not start"
        ):
            parse(damaged)


def test_damage_in_a_late_chunk_leaves_an_existing_buffer_as_it_was():
    saved, buffer = rbcore.ReplayBuffer(9), rbcore.ReplayBuffer(9)
    saved.extend({"x": np.ones((9, 1_000_000), np.uint8)})
    data = bytearray(dump(saved))
    data[-10] ^= 1
    for into in None, buffer:
        with pytest.raises(SnapshotError, match="checksum"):
            parse(data, into=into)
    assert (len(buffer), buffer.schema) == (0, None)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "it is cut short"),
        (lambda data: data[:-1], "it is cut short"),
        (lambda data: data + b"xy", "it is invalid: 2 bytes follow its end"),
        (lambda data: data[:-5] + b"?" + data[-4:], "it is damaged"),
        (lambda data: b"PK" + data, "it does not start as a snapshot does"),
        (lambda data: seal(*split(data), version=4), "it has format version 4.*Upgrade"),
        (lambda data: seal({"kind": "trees"}, b""), "it is invalid: no buffer is of the kind"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, spoil, cause):
    path = tmp_path / "bad.rb"
    path.write_bytes(spoil(dump(example_steps())))
    message = rf"^cannot load the snapshot '.*bad\.rb': {cause}"
    with pytest.raises(SnapshotError, match=message):
        rbcore.load(path)
    with path.open("rb") as file, pytest.raises(SnapshotError, match=message):
        _snapshot.read(file, into=like_example_steps(), alone=True)


def test_a_sampler_from_a_newer_release_is_refused():
    header, body = split(dump(example_rows()))
    header["settings"]["sampler"] = {"name": "Reservoir"}
    with pytest.raises(SnapshotError, match="snapshot: this release has no sampler 'Reservoir'"):
        parse(seal(header, body))


def test_absurd_sizes_are_refused():
    header, body = split(dump(example_steps()))
    with pytest.raises(SnapshotError, match="cut short"):
        parse(seal(header, body, size=2**63))
    header["settings"]["capacity"] = 2**31 - 1
    counts = dict.fromkeys(["filled", "head", "stored", "next_id"], 2**30)
    with pytest.raises(SnapshotError, match=r"announces [\d,]{14} bytes"):
        parse(seal(header | counts, body))


def test_a_capacity_that_cannot_be_allocated_is_refused_with_its_size():
    schema = {"x": ("uint8", (10**9,))}
    with pytest.raises(MemoryError, match="1,000,000,000,000,000,000 bytes"):
        rbcore.ReplayBuffer(10**9, schema=schema)
    header, body = split(dump(rbcore.ReplayBuffer(1, schema={"x": "uint8"})))
    header["settings"]["capacity"] = 10**9
    with pytest.raises(MemoryError, match=r"snapshot.* 1,000,000,000,000,000,000 bytes"):
        parse(seal(header | {"schema": schema}, body))


def refuse_or_survive(data):
    """Return whether a file was refused. If not, its buffer must still work."""
    try:
        buffer = parse(data)
    except SnapshotError as error:
        return "cannot load the snapshot" in str(error) or pytest.fail(str(error))
    for n in range(8):
        batch = drawn(buffer, 2)
        assert batch is None or np.isfinite(batch["weights"]).all()
        if isinstance(buffer, rbcore.TransitionBuffer):
            buffer.add(step(3 + n, 4 + n))
    assert dump(parse(dump(buffer))) == dump(buffer)
    return False


@each_kind
def test_no_header_value_gets_past_the_checks(example):
    header, body = split(dump(example()))
    values = [None, -1, 0, 1, 2**31, 2**64, 0.5, float("nan"), "x", [], [0] * 4, {}]
    for entries in header, header["settings"], header["settings"]["sampler"]:
        for key, original in list(entries.items()):
            refusals = 0
            for entries[key] in values:
                refusals += refuse_or_survive(seal(header, body))
            entries[key] = original
            assert refusals or key == "inferred"


@each_kind
def test_no_wrong_index_with_a_true_checksum_reaches_compiled_code(example):
    header, body = split(dump(example()))
    refusals = sum(
        refuse_or_survive(seal(header, body[:at] + bytes([value]) + body[at + 1 :]))
        for at in range(len(body))
        for value in (0, 1, 3, 255)
    )
    assert refusals > 50


@pytest.mark.parametrize(
    ("ahead", "fault"), [(6, "not there"), (3, "lead to the same one"), (0, "miscounted")]
)
def test_a_bad_link_is_refused_with_its_cause(ahead, fault):
    header, body = split(dump(example_steps()))
    body[6 + 6 * 11] = ahead  # after the statuses and the records
    buffer = like_example_steps()
    with pytest.raises(SnapshotError, match=fault):
        parse(seal(header, body), into=buffer)
    assert len(buffer) == 0


@pytest.mark.parametrize(
    ("stream", "digest", "fault"),
    [(4095, 0, "no digest"), (4095, -(2**63), "no digest")]
    + [(stream, -1, "listed twice") for stream in (0, 4096, 4098)],
)
def test_a_bad_aged_stream_is_refused_with_its_cause(stream, digest, fault):
    header, body = split(dump(example_aged()))
    body[-16:] = struct.pack("<qq", stream, digest)
    with pytest.raises(SnapshotError, match=fault):
        parse(seal(header, body, version=2))


SAVE_TOO_MUCH = """
import resource, signal, sys
import numpy as np, rbcore
buffer = rbcore.ReplayBuffer(10)
buffer.extend({"x": np.zeros((10, 100_000))})
if sys.argv[2] == "kill":
    import os
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))
buffer.save(sys.argv[1])
"""


def save_too_much(path, ending):
    command = [sys.executable, "-B", "-c", SAVE_TOO_MUCH, path, ending]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_running_out_of_room_keeps_the_previous_snapshot(tmp_path):
    example_rows().save(tmp_path / "b")
    assert "Nothing was saved" in save_too_much(tmp_path / "b", "raise").stderr
    assert os.listdir(tmp_path) == ["b"]
    assert dump(rbcore.load(tmp_path / "b")) == dump(example_rows())


def test_a_disk_that_is_found_full_at_the_sync_keeps_the_previous_snapshot(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    example_rows().save(tmp_path / "b")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        example_steps().save(tmp_path / "b")
    assert os.listdir(tmp_path) == ["b"]
    assert dump(rbcore.load(tmp_path / "b")) == dump(example_rows())


def test_killed_saves_keep_the_previous_snapshot_and_leave_no_pile(tmp_path):
    example_rows().save(tmp_path / "b")
    for _ in range(2):
        assert save_too_much(tmp_path / "b", "kill").returncode == -signal.SIGKILL
        assert sorted(os.listdir(tmp_path)) == [".b.partial", "b"]
        assert dump(rbcore.load(tmp_path / "b")) == dump(example_rows())
    example_steps().save(tmp_path / "b")
    assert os.listdir(tmp_path) == ["b"]
    assert dump(rbcore.load(tmp_path / "b")) == dump(example_steps())


def test_saving_keeps_a_link_and_the_files_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    example_rows().save(tmp_path / "link")
    assert len(rbcore.load(tmp_path / "real")) == 4
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_saving_into_a_missing_folder_names_that_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"there is no folder '.*/absent'\. Create it"):
        example_rows().save(tmp_path / "absent" / "b")
    assert os.listdir(tmp_path) == []


def test_a_folder_or_metadata_that_is_not_plain_is_refused(tmp_path):
    with pytest.raises(OSError, match="not a regular file"):
        example_rows().save(tmp_path)
    with pytest.raises(TypeError, match="JSON"):
        _snapshot.save(example_rows(), tmp_path / "b", metadata={"x": object()})
    assert os.listdir(tmp_path) == []


def test_a_snapshot_that_compresses_no_field_of_its_own_is_refused():
    header, body = split(dump(example_rows()))
    with pytest.raises(SnapshotError, match=r"cannot load.*'nothing'"):
        parse(seal(header | {"storage": {"compress": [["nothing"]]}}, body))
