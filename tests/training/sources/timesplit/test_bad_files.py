import gzip
import os
import tracemalloc

import pytest

from tests.training.sources.timesplit.logs import KINDS, dataset, ids_of, lines, params, read, write
from tests.waiting import until
from training.sources.timesplit import DataError

CLEAN = lines([1, 2, 3])
PACKED = gzip.compress(lines(range(40)), mtime=0)

both_kinds = pytest.mark.parametrize("kind", KINDS)


@both_kinds
@pytest.mark.parametrize(
    "line", [b"1 7", b"1 7 3 0.5 1.5", b"1 7 1 0.5 1.5", b"1 18446744073709551616 1 0.5", b"\xff"]
)
async def test_a_bad_line_names_its_file_and_line(tmp_path, kind, line):
    folder = write(tmp_path, "0000", {"part-0": CLEAN, "part-1": CLEAN + line + b"\n" + CLEAN})
    with pytest.raises(DataError, match="0000/part-1, line 4") as caught:
        await read(tmp_path, dataset_type=kind)
    assert caught.value.path == str(folder / "part-1")


@both_kinds
async def test_a_gz_cut_at_any_byte_is_refused(tmp_path, kind):
    for size in range(len(PACKED)):
        write(tmp_path, "0000", {"part.gz": PACKED[:size]})
        with pytest.raises(DataError, match=r"part\.gz is cut short"):
            await read(tmp_path, dataset_type=kind)


@pytest.mark.parametrize("converter", [None, "cat", "head -n 1"])
@pytest.mark.parametrize("damage", ["cut", "checksum", "plain"])
async def test_a_damaged_gz_is_refused_whatever_reads_it(tmp_path, converter, damage):
    packed = gzip.compress(CLEAN * 50_000)
    damaged = {"cut": packed[:-20], "checksum": packed[:-8] + bytes(8), "plain": CLEAN}[damage]
    write(tmp_path, "0000", {"part.gz": damaged})
    with pytest.raises(DataError, match=r"part\.gz is cut short, damaged or not gzip"):
        await read(tmp_path, data_converter=converter)


async def test_every_member_of_a_gz_is_read(tmp_path):
    write(tmp_path, "0000", {"a.GZ": gzip.compress(CLEAN) * 2, "b.gz": gzip.compress(b"")})
    assert await read(tmp_path) == [1, 2, 3, 1, 2, 3]


@both_kinds
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cat; echo out of $((1 + 1)) >&2; exit 3", "exited with status 3: out of 2"),
        ("printf '1 5 2'; echo broke$((1)) >&2; exit 1", "status 1: broke1"),
        ("no-such-converter", "status 127: .*not found"),
        ("false | cat", "status 1, and gave no message"),
        ("cat; kill -9 $$", "killed by signal 9"),
        ("yes noise | head -n 100000 >&2; echo last$((1)) >&2; exit 1", "noise\nlast1$"),
        ("echo nonsense", "in the output of data_converter, line 1"),
    ],
)
async def test_a_failing_converter_names_the_file_and_its_own_error(
    tmp_path, kind, command, message
):
    write(tmp_path, "0000", {"part-0": CLEAN * 10_000})
    with pytest.raises(DataError, match=f"(?s)0000/part-0.*{message}") as caught:
        await read(tmp_path, dataset_type=kind, data_converter=command, batch_size=4096)
    assert len(str(caught.value)) < 5000


async def test_the_warning_of_a_converter_that_succeeds_is_logged(tmp_path, caplog):
    folder = write(tmp_path, "0000", {"part-0": CLEAN})
    assert await read(tmp_path, data_converter="cat; echo careful >&2") == [1, 2, 3]
    warnings = [record.fields for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == [{"file": str(folder / "part-0"), "said": "careful"}]


async def test_a_converter_gets_the_unpacked_file_on_standard_input(tmp_path):
    write(tmp_path, "0000", {"raw.gz": gzip.compress(b"4\n5\n")})
    assert await read(tmp_path, data_converter="sed 's/.*/1 & 1 0.5/'") == [4, 5]


@pytest.mark.parametrize("converter", [None, "cat"])
async def test_odd_file_names_are_only_names(tmp_path, monkeypatch, converter):
    monkeypatch.chdir(tmp_path)
    names = ["a b", "$(touch ran)", "x;touch ran", "`touch ran`", "it's", "-n", "*", "[0]", "a\nb"]
    names += ["日志", "%Y", "a::b", "q?x#y", "back\\slash", "end ", os.fsdecode(b"\xff")]
    write("odd [logs]", "0000", {name: [index] for index, name in enumerate(sorted(names))})
    assert await read("odd [logs]", data_converter=converter) == list(range(len(names)))
    assert not list(tmp_path.rglob("ran"))


@both_kinds
async def test_untidy_text_reads_like_a_clean_file(tmp_path, kind):
    untidy = b"\xef\xbb\xbf" + CLEAN.replace(b" ", b"\t").replace(b"\n", b"\r\n\r\n").rstrip()
    write(tmp_path, "0000", {"a": untidy, "b.gz": gzip.compress(untidy), "c": CLEAN[:-1]})
    assert await read(tmp_path, dataset_type=kind) == [1, 2, 3] * 3


@both_kinds
@pytest.mark.parametrize("converter", [None, "cat"])
async def test_an_endless_line_is_refused_without_filling_the_memory(tmp_path, kind, converter):
    write(tmp_path, "0000", {"part.gz": gzip.compress(b"1 " * (1 << 20)) * 500})
    assert await dataset(tmp_path).check_ready("20260101", 5)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"part\.gz.*line 1"):
            await read(tmp_path, dataset_type=kind, data_converter=converter)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_preloaded", [False, True])
async def test_a_damaged_window_is_not_kept_and_loads_once_mended(tmp_path, is_preloaded):
    write(tmp_path, "0000", {"part-0": [1], "part-1": b"1 2 2\n", "part-2": b"x\n"})
    async with dataset(tmp_path, load_thread=3) as logs:
        if is_preloaded:
            assert await logs.preload_dataset(params())
        for _ in range(2):
            with pytest.raises(DataError, match="part-1"):
                await logs.load_dataset(params())
        write(tmp_path, "0000", {"part-1": [2], "part-2": [3]})
        assert await ids_of(await logs.load_dataset(params())) == [1, 2, 3]


@pytest.mark.parametrize("preloads_again", [False, True])
async def test_a_failed_preload_is_forgotten(tmp_path, caplog, preloads_again):
    write(tmp_path, "0000", {"part-0": b"x\n"})
    async with dataset(tmp_path) as logs:
        assert await logs.preload_dataset(params())
        await until(lambda: "a window could not be loaded" in caplog.text)
        write(tmp_path, "0000", {"part-0": [1]})
        if preloads_again:
            assert await logs.preload_dataset(params())
        assert await ids_of(await logs.load_dataset(params())) == [1]


async def test_a_file_that_vanishes_is_named(tmp_path):
    folder = write(tmp_path, "0000", {"part-0": [1], "part-1": [2]})
    window = await dataset(tmp_path, dataset_type="QueueDataset").load_dataset(params())
    (folder / "part-1").unlink()
    with pytest.raises(FileNotFoundError, match="0000/part-1"):
        await ids_of(window)


async def test_a_broken_link_is_not_passed_over(tmp_path):
    (write(tmp_path, "0000", {"part-0": [1]}) / "part-1").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match="0000/part-1"):
        await read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
async def test_a_wide_encoding_is_named_and_a_converter_can_mend_it(tmp_path, encoding):
    write(tmp_path, "0000", {"part": CLEAN.decode().replace("\n", "\r\n").encode(encoding)})
    with pytest.raises(DataError, match="part, line 1: it is not UTF-8 text"):
        await read(tmp_path)
    command = f"iconv -f {encoding.replace('-le', 'le').replace('-be', 'be')} -t utf-8"
    assert await read(tmp_path, data_converter=command) == [1, 2, 3]


async def test_gzip_under_a_plain_name_is_named(tmp_path):
    write(tmp_path, "0000", {"part": PACKED})
    with pytest.raises(DataError, match="looks like gzip"):
        await read(tmp_path)
