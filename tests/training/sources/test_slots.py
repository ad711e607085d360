import pickle
import random
import subprocess
import sys
import threading
import time
import tracemalloc
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.training.sources.slot_oracle import expected, parsed, rows_of
from tests.waiting import PATIENCE
from training.sources.timesplit._parser import SlotFormatError
from training.sources.timesplit._slots import Batcher, SlotParser, concatenate

SLOTS = {"ids": "uint64", "dense": "float"}
FLOATS = {"dense": "float"}

VALUES = {
    "uint64": st.one_of(
        st.integers(0, 2**64 - 1).map(str), st.integers(0, 99).map("{:025}".format)
    ),
    "float": st.builds(
        format,
        st.floats(-3e38, 3e38) | st.floats(-2, 2),
        st.sampled_from(["", "+.3f", ".18E", ".30f"]),
    ),
}
PIECES = st.lists(st.integers(1, 100), min_size=1, max_size=4)


@st.composite
def files(draw):
    dtypes = draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=3))
    text = draw(st.sampled_from(["", "\ufeff", " "]))
    for _ in range(draw(st.integers(0, 6))):
        gap, tokens = draw(st.sampled_from([" ", "\t", "  \t"])), []
        for dtype in dtypes:
            values = draw(
                st.lists(VALUES[dtype], min_size=1, max_size=draw(st.sampled_from([1, 12])))
            )
            tokens += [str(len(values)), *values]
        text += gap.join(tokens) + draw(st.sampled_from(["\n", "\r\n", " \n\n\t"]))
    text = text.rstrip() if draw(st.booleans()) else text
    return text.encode(), {str(number): dtype for number, dtype in enumerate(dtypes)}


def block(text, slots=SLOTS, **options):
    parser = SlotParser(slots, **options)
    parser.feed(text)
    parser.finish()
    return parser.take()


def test_a_slot_has_typed_values_and_an_offset_more_than_its_rows():
    batch = block(b"2 18446744073709551615 7 1 0.25\n1 9223372036854775809 2 -1 1e3\n")
    ids, dense = batch["ids"], batch["dense"]
    assert (ids.values.dtype, dense.values.dtype) == (np.uint64, np.float32)
    assert (ids.values.tolist(), ids.offsets.tolist()) == ([2**64 - 1, 7, 2**63 + 1], [0, 2, 3])
    assert (dense.values.tolist(), dense.offsets.tolist()) == ([0.25, -1, 1000], [0, 1, 3])
    assert ids.values.flags.writeable  # torch warns about arrays that are not


@settings(max_examples=200)
@given(files(), PIECES)
def test_valid_files_agree_with_the_oracle_at_any_split(file, pieces):
    rows = expected(*file)
    assert isinstance(rows, list)
    assert parsed(*file) == parsed(*file, pieces=pieces) == rows


@settings(max_examples=300)
@given(files(), PIECES, st.integers(1, 600), st.data())
def test_damaged_files_agree_with_the_oracle_at_any_split(file, pieces, limit, data):
    text, slots = file
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.lists(st.sampled_from(b"0129 .-+eE\n\r\0:/_\xb9\xff"), max_size=3))
    text = text[:start] + bytes(damage) + text[start + data.draw(st.integers(0, 3)) :]
    assert parsed(text, slots, limit, pieces) == expected(text, slots, limit)


def test_floats_halfway_between_two_float32s_round_as_python_does():
    rng = random.Random(0)
    tokens = ["16777217", "16777219.0", "-0", "1e-999", "0e999", "3.4028235677973362e38"]
    tokens += ["0." + "0" * 400 + "1e401", "1" + "0" * 400 + "e-400", "1e-" + "9" * 30, "5.", ".5"]
    patterns = [0, 1, 0x7FFFFF, *(rng.randrange(0x7F7FFFFF) for _ in range(2000))]
    with localcontext(prec=200):
        for bits in patterns:
            low, high = np.array([bits, bits + 1], np.uint32).view(np.float32).tolist()
            half = (Decimal(low) + Decimal(high)) / 2
            tokens += [f"{half:.{digits}e}" for digits in (8, 14, 15, 16, 18, 25, 150)]
    text = "".join(f"1 {token}\n" for token in tokens).encode()
    rows = expected(text, FLOATS)
    assert len(rows) == len(tokens)
    assert parsed(text, FLOATS) == rows


@pytest.mark.parametrize(
    ("line", "slot", "cause"),
    [
        (b"1 5", "dense", "ends before this slot"),
        (b"1 5 3 0.5 0.5", "dense", "as many values as its count"),
        (b"18446744073709551615 5", "ids", "as many values as its count"),
        (b"0 1 0.5", "ids", "'0' is not a count"),
        (b"-1 1 0.5", "ids", "'-1' is not a count"),
        (b"2 5 1 0.5", "dense", "'0.5' is not a count"),
        (b"1 5 1 0.5 7", None, "goes on with '7'"),
        (b"1 5 1 0.5\r1 5 1 0.5", None, "a bare CR"),
        (b"1 18446744073709551616 1 0", "ids", "'18446744073709551616' does not fit in 64 bits"),
        (b"1 " + b"9" * 99 + b" 1 0", "ids", "9'... does not fit"),
        (b"1 -5 1 0", "ids", "'-5' is not an id"),
        (b"1 5.0 1 0", "ids", "'5.0' is not an id"),
        (b"1 \x1b\xff 1 0", "ids", "'\\x1b\ufffd' is not an id"),
        (b"1 5 1 3.4028236e38", "dense", "too large for a float32"),
        *[
            (b"1 5 1 " + token.encode(), "dense", f"{token!r} is not a finite decimal")
            for token in ("nan", "-inf", "0,5", "1e", ".", "-", "1_0", "0x1p3", "1.2.3")
        ],
    ],
)
def test_a_bad_line_is_refused_with_its_number_slot_and_cause(line, slot, cause):
    with pytest.raises(SlotFormatError) as caught:
        block(b"1 5 1 0.5\n\n" + line)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.line, error.slot) == (3, slot)
    assert str(error).startswith(f"line 3, slot {slot!r}: " if slot else "line 3: ")
    assert cause in str(error)


def test_no_rows_can_be_taken_after_an_error():
    parser = SlotParser(SLOTS)
    for call in (lambda: parser.feed(b"1 5 1 0\n1 5\n"), parser.finish, parser.take):
        with pytest.raises(SlotFormatError, match="line 2"):
            call()


@pytest.mark.parametrize("pieces", [[1], [100]])
def test_the_limit_counts_neither_the_mark_nor_the_line_ending(pieces):
    text = b"\xef\xbb\xbf1 5 1 0\r\n"
    assert parsed(text, SLOTS, 7, pieces) == [[[5], [0]]]
    assert parsed(text, SLOTS, 6, pieces) == (1, None)


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_endless_line_is_refused_without_filling_the_memory():
    text = b"1 " * 10_000_000

    def refuse():
        with pytest.raises(SlotFormatError, match="limit of 1,048,576 bytes"):
            block(text)

    assert 1 << 20 < peak_memory(refuse) < 3 << 20


def test_ten_times_the_text_takes_no_more_memory_when_rows_are_taken():
    text = b"2 5 6 1 0.5\n" * 20_000

    def stream(pieces):
        parser = SlotParser(SLOTS)
        for _ in range(pieces):
            parser.feed(text)
            assert parser.take().rows == 20_000

    assert peak_memory(lambda: stream(30)) < 1.05 * peak_memory(lambda: stream(3))


def test_another_thread_runs_during_a_feed_but_cannot_use_the_parser():
    parser, blank, refusals = SlotParser(SLOTS), b"\n" * 1_000_000, []
    deadline = time.monotonic() + PATIENCE

    def feed_until_refused():
        try:
            while not refusals and time.monotonic() < deadline:
                parser.feed(blank)
        except RuntimeError as error:
            refusals.append(str(error))

    thread = threading.Thread(target=feed_until_refused)
    thread.start()
    feed_until_refused()
    thread.join()
    assert refusals == ["the parser is in use in another thread"]


@pytest.mark.parametrize(
    ("slots", "cause"), [({}, "no slots"), ({"a": "int64"}, "'a' has dtype 'int64'")]
)
def test_wrong_slots_are_refused(slots, cause):
    with pytest.raises(ValueError, match=cause):
        SlotParser(slots)


@given(files(), st.integers(-8, 8), st.integers(-8, 8))
def test_slices_and_joins_act_as_they_do_on_a_list(file, start, stop):
    whole, rows = block(*file), expected(*file)
    part = whole._slice(start, stop)
    assert rows_of(part) == rows[start:stop]
    assert rows_of(concatenate([part, whole, part])) == rows[start:stop] + rows + rows[start:stop]


@given(st.lists(st.integers(0, 12)), st.integers(1, 9))
def test_blocks_of_any_size_become_full_batches_and_a_last_short_one(sizes, batch_size):
    lines = [f"{n % 3 + 1}{f' {n}' * (n % 3 + 1)} 1 {n}\n".encode() for n in range(sum(sizes))]
    rows, batcher, batches = expected(b"".join(lines), SLOTS), Batcher(batch_size), []
    for size in sizes:
        batches += batcher.add(block(b"".join(lines[:size])))
        del lines[:size]
    if (last := batcher.finish()) is not None:
        batches.append(last)
    starts = range(0, len(rows), batch_size)
    assert list(map(rows_of, batches)) == [rows[start : start + batch_size] for start in starts]


def test_the_parser_does_not_load_torch():
    code = "import sys, training.sources.timesplit._slots; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
