import contextlib
import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import aionet
from aionet._session.dgl_frames import DglParser
from aionet._session.dgl_frames import encode as frame_message
from aionet._session.inbox import Inbox
from aionet._session.outbox import Outbox
from aionet.dgl import RPCMessage
from tests.aionet.pairs import LOOPBACK, fill, pair, received, within
from tests.aionet.raw import raw_client
from tests.aionet.values import assert_same
from tests.aionet.wire import LARGE, drain, feed
from tests.waiting import PATIENCE

END = bytes(8)


def encode(*messages):
    outbox = Outbox(LARGE, LARGE)
    outbox.framer = frame_message
    for message in messages:
        outbox.put(message, True)
    return drain(outbox)


def decode(*pieces):
    inbox = Inbox("peer", LARGE)
    reader = DglParser(inbox, LARGE)
    for piece in pieces:
        feed(reader, piece)
    assert reader.ended
    return [inbox.pop() for _ in range(inbox.count)]


def with_tensors(*tensors):
    return RPCMessage(1, 2, 3, 4, b"hi", list(tensors), 5)


def as_json(message):
    def describe(tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        assert isinstance(tensor, torch.Tensor if dtype == "bfloat16" else np.ndarray)
        return {"dtype": dtype, "shape": list(tensor.shape), "values": tensor.reshape(-1).tolist()}

    tensors = [describe(tensor) for tensor in message.tensors]
    return vars(message) | {"data": message.data.hex(), "tensors": tensors}


@contextlib.asynccontextmanager
async def receiving(data, **options):
    async with aionet.Receiver(LOOPBACK, senders=1, protocol="dgl", **options) as receiver:
        async with raw_client(receiver, data):
            pass
        yield receiver


async def test_captures_of_a_real_sender_decode_and_encode_byte_for_byte(test_data):
    expected = json.loads((test_data / "dgl/expected.json").read_text())["files"]
    assert len(expected) == 12
    for name, messages in expected.items():
        capture = (test_data / "dgl" / name).read_bytes()
        for message in messages:
            for tensor in message["tensors"]:
                tensor["dtype"] = tensor["dtype"].replace("bool", "uint8")
        async with receiving(capture) as receiver:
            got = [message.data async for message in receiver]
        assert list(map(as_json, got)) == messages, name
        assert list(map(as_json, decode(*(bytes([byte]) for byte in capture)))) == messages, name
        if all(tensor.ndim for message in got for tensor in message.tensors):
            assert encode(*got) + END == capture, name


tensors = npst.arrays(
    st.sampled_from(["i1", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8"]),
    npst.array_shapes(max_side=3) | st.sampled_from([(0,), (0, 3), (200, 200)]),
).flatmap(lambda array: st.sampled_from([array, array[::-1], np.asfortranarray(array)]))


@given(st.lists(st.tuples(st.binary(), st.lists(tensors, max_size=3)), max_size=3), st.data())
def test_messages_survive_any_split(contents, data):
    sent = [RPCMessage(-1, 2**62, 3, 4, raw, arrays, 7) for raw, arrays in contents]
    stream = encode(*sent) + END
    cut = data.draw(st.integers(0, len(stream)))
    assert_same([vars(each) for each in decode(stream[:cut], stream[cut:])], list(map(vars, sent)))


def test_bools_and_foreign_byte_orders_keep_their_values():
    sent = with_tensors(np.array([True, False]), np.array([1, 2], ">i4"), torch.ones(2))
    expected = [np.array([1, 0], np.uint8), np.array([1, 2], np.int32), np.ones(2, np.float32)]
    assert_same(decode(encode(sent) + END)[0].tensors, expected)


@pytest.mark.parametrize("secure", [False, True])
async def test_our_own_ends_keep_order_under_back_pressure_and_name_senders_by_arrival(secure, tls):
    ends = {"sender": {"ssl": tls.client}, "receiver": {"ssl": tls.server}} if secure else {}
    array = np.zeros(100_000)

    def numbered(number):
        array[:] = number
        return with_tensors(array, np.array([number]))

    async with pair(protocol="dgl", queue_bytes=1 << 20, **ends) as (sender, receiver):
        count = await fill(sender, receiver, numbered)
        assert receiver.stats()["0"].queued_messages == 1
        for number, message in enumerate(await received(receiver, count)):
            assert_same(message.tensors, [np.full(100_000, float(number)), np.array([number])])
        await sender.broadcast(with_tensors())
        await sender.flush(timeout=PATIENCE)
        assert (await receiver.recv_from("0")).data.data == b"hi"


async def test_a_clean_end_and_a_failure_differ():
    async def send(address, error):
        async with aionet.Sender(address, protocol="dgl") as sender:
            await sender.send(with_tensors())
            if error:
                raise error

    async with aionet.Receiver(LOOPBACK, senders=2, protocol="dgl") as receiver:
        await send(receiver.address, None)
        with pytest.raises(KeyError):
            await send(receiver.address, KeyError)
        assert [(await receiver.recv()).sender for _ in range(2)] == ["0", "1"]
        with pytest.raises(aionet.PeerLost, match=r"lost 1: .* before the end of the stream"):
            await receiver.recv(timeout=PATIENCE)
        with pytest.raises(aionet.EndOfStream):
            await receiver.recv()


async def test_a_receiver_that_goes_is_lost_at_once():
    async def keep_sending():
        while True:
            await sender.send(with_tensors())

    receiver = await aionet.Receiver(LOOPBACK, senders=1, protocol="dgl").__aenter__()
    async with aionet.Sender(receiver.address, protocol="dgl") as sender:
        await receiver.wait()
        await receiver.__aexit__(None, None, None)
        with pytest.raises(aionet.PeerLost, match=receiver.address):
            await within(2, keep_sending())


def damaged(offset, form, value):
    stream = bytearray(encode(with_tensors(np.zeros((2, 3), np.float32))))
    struct.pack_into(form, stream, offset, value)
    return bytes(stream) + END


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (damaged(0, "<q", -5), "impossible size -5"),
        (damaged(0, "<q", 1 << 40), "max_message_bytes"),
        (damaged(28, "<Q", 2**64 - 1), "disagrees with its size"),
        (damaged(38, "<Q", 1 << 40), "tensors"),
        (damaged(46, "<i", -1), "-1 dimensions"),
        (damaged(50, "<B", 3), "type code 3"),
        (damaged(54, "<q", -2), "impossible shape"),
        (damaged(54, "<q", 1 << 40), "max_message_bytes"),
        (damaged(54, "<q", 1 << 20), "disagrees with its 24 bytes"),
        (damaged(70, "<B", 1), "shared memory"),
        (damaged(75, "<i", 2), "2 data frames"),
        (damaged(75, "<i", 1)[:-12], "before the end"),
        (b"GET / HTTP/1.1\r\n\r\n", "max_message_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_damaged_stream_is_a_loss_with_its_cause(stream, cause):
    async with receiving(stream) as receiver:
        with pytest.raises(aionet.PeerLost, match=f"lost 0: .*{cause}"):
            await receiver.recv(timeout=PATIENCE)


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        ({"a": 1}, TypeError, "RPCMessage"),
        (with_tensors(np.array(2.5)), ValueError, r"shape \(1,\)"),
        (with_tensors(np.zeros((3, 0))), ValueError, "crashes DGL"),
        (with_tensors(np.zeros(2, complex)), TypeError, "complex128"),
        (with_tensors([1]), TypeError, "list"),
        (RPCMessage(2**31, 0, 0, 0), ValueError, "32-bit"),
        (RPCMessage(0, 0, 0, 0, "text"), TypeError, "bytes"),
    ],
)
async def test_what_dgl_would_misread_is_refused_at_send(message, error, cause):
    async with pair(protocol="dgl") as (sender, receiver):
        with pytest.raises(error, match=cause):
            await sender.send(message)
        await sender.send(with_tensors())
        assert (await receiver.recv()).data.msg_seq == 2


def test_a_token_and_an_unknown_protocol_are_refused():
    with pytest.raises(ValueError, match="token="):
        aionet.Receiver(LOOPBACK, senders=1, protocol="dgl", token="t")
    with pytest.raises(ValueError, match=r"\['aionet', 'dgl'\]"):
        aionet.Sender("tcp://127.0.0.1:1", protocol="zmq")
