import collections
import enum
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet._session.parser import FrameParser
from tests.aionet.values import assert_same, messages
from tests.aionet.wire import LARGE, decode, drain, encode, feed


@settings(max_examples=400)
@given(st.lists(messages, min_size=1, max_size=3), st.data())
def test_every_value_survives_any_split(sent, data):
    sent = sent * 2  # the second time, from the layout cache
    stream = encode(*sent)
    cuts = data.draw(st.lists(st.integers(0, len(stream)), max_size=6))
    assert_same(decode(stream, cuts), sent)


def test_a_stream_survives_arriving_byte_by_byte():
    sent = [b"", {"a": np.arange(9000), "b": [1.5, "é"], "c": b"x" * 40000}, None]
    stream = encode(*sent)
    assert_same(decode(stream, range(len(stream))), sent)


@settings(max_examples=150)
@given(st.lists(st.integers(0, 3) | st.integers(30000, 70000), max_size=12), st.data())
def test_partial_writes_acknowledgements_and_cuts_deliver_each_message_once(sizes, data):
    sent = [(number, np.full(size, number, np.uint8)) for number, size in enumerate(sizes)]
    outbox, inbox = Outbox(100_000, LARGE), Inbox("peer", LARGE)
    reader, unsent = FrameParser(inbox, LARGE), collections.deque(sent)
    for step in data.draw(st.lists(st.sampled_from("ppwwwacr"), max_size=60)) + [*"pfa"] * 13:
        if step == "p" and unsent and outbox.put(unsent[0], False):
            unsent.popleft()
        elif step == "w":
            chunk = b"".join(outbox.gather())
            count = data.draw(st.integers(0, min(len(chunk), 30)) | st.integers(0, len(chunk)))
            outbox.advance(count)
            feed(reader, chunk[:count])
        elif step == "f":
            feed(reader, drain(outbox))
        elif step == "a":
            outbox.acknowledge(reader.received)
        elif step == "r":
            outbox.received += 1  # an acknowledgement must now find a gap between frames
        elif step == "c":
            reader.restart()
            outbox.rewind(reader.received)
    assert_same([inbox.pop() for _ in range(inbox.count)], sent)
    assert outbox.held_bytes == 0


def test_a_repeated_layout_is_sent_once():
    row = {"observation": np.zeros(4, np.float32), "reward": 1.0}
    assert encode(row, row, row).count(b"observation") == 1


def test_the_layout_cache_is_bounded_and_evicted_layouts_are_sent_again():
    sent = [{f"key{number % 100}": number} for number in range(300)]
    stream = encode(*sent)
    assert stream.count(b"key99") == 3
    assert decode(stream) == sent


def test_a_layout_too_large_for_the_cache_passes_each_time():
    sent = [{f"key{number}": number for number in range(1000)}] * 2
    assert decode(encode(*sent)) == sent


def test_large_keys_arrive_whole():
    sent = {b"k" * 40000: 1, ("s" * 300, b"k" * 40000): b"v" * 40000, np.int64(3): 2}
    assert_same(decode(encode(sent), [41000]), [sent])


def test_fortran_order_is_kept():
    for side in (3, 300):
        [got] = decode(encode(np.asfortranarray(np.ones((side, side)))))
        assert got.flags.f_contiguous


def test_a_dict_subclass_arrives_as_a_dict_in_its_own_order():
    sent = collections.OrderedDict(a=1, b=2)
    sent.move_to_end("a")
    assert_same(decode(encode(sent)), [{"b": 2, "a": 1}])


def test_tensors_arrive_detached_and_resolved():
    weights = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    conjugate = torch.tensor([1 + 2j]).conj()
    got = decode(encode(weights, conjugate))
    assert_same(got, [torch.ones(3, dtype=torch.bfloat16), torch.tensor([1 - 2j])])
    assert not got[0].requires_grad


def test_a_kept_array_pins_no_other_memory():
    [got] = decode(encode({"small": np.arange(3), "large": np.zeros(100_000)}))
    assert got["small"].base is None


def test_a_large_arrays_memory_is_used_again_only_when_nothing_refers_to_it():
    def arrive(value):
        return decode(encode(np.full(100_000, value, np.float32)))[0]

    first = arrive(1)
    address, view, tensor = first.ctypes.data, first[5:], torch.from_numpy(arrive(2))
    del first
    others = [arrive(3) for _ in range(4)]
    assert (view == 1).all()
    assert (tensor == 2).all()
    del view
    others += [arrive(3) for _ in range(2)]
    assert address in [each.ctypes.data for each in others]


def test_lent_memory_is_released_by_the_acknowledgement():
    array, outbox = np.zeros(100_000), Outbox(LARGE, LARGE)
    references = sys.getrefcount(array)
    outbox.put(array, False)
    drain(outbox)
    assert sys.getrefcount(array) > references
    outbox.acknowledge(1)
    assert sys.getrefcount(array) == references


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        object(),
        Colour.RED,
        memoryview(b"x"),
        collections.namedtuple("Point", "x")(1),
        np.array([None]),
        np.zeros(2, [("a", object)]),
        np.array(["a"], np.dtypes.StringDType()),
        np.ma.masked_array([1]),
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        {frozenset(): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_with_its_path_and_the_stream_stays_usable(value):
    outbox = Outbox(LARGE, LARGE)
    with pytest.raises(TypeError, match=r"cannot send data\['a'\]\[1\]: .*Nothing was sent"):
        outbox.put({"big": np.zeros(10_000), "a": [0, value]}, True)
    outbox.put({"a": 1}, True)
    assert decode(drain(outbox)) == [{"a": 1}]


def test_nesting_passes_up_to_the_limit_and_a_cycle_is_refused():
    nested = 0
    for _ in range(64):
        nested = [nested]
    assert decode(encode(nested)) == [nested]
    cycle = []
    cycle.append(cycle)
    for bad in ([nested], cycle):
        with pytest.raises(ValueError, match="nested more than 64"):
            encode(bad)


def test_a_huge_broadcast_view_is_refused_before_it_is_copied():
    with pytest.raises(ValueError, match="max_message_bytes"):
        encode([np.broadcast_to(np.uint8(0), (1 << 62,))] * 5)
