"""Every kind of value that can be sent, and a strict comparison of two."""

import struct

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

plain_dtypes = st.one_of(
    npst.scalar_dtypes(),
    npst.byte_string_dtypes(),
    npst.unicode_string_dtypes(),
    st.sampled_from([np.dtype(np.longdouble), np.dtype(np.clongdouble), np.dtype("V3")]),
)
record_dtypes = npst.array_dtypes(
    npst.integer_dtypes() | npst.floating_dtypes(), allow_subarrays=True, max_size=3
)
shapes = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
TORCH_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@st.composite
def arrays(draw):
    dtype = draw(plain_dtypes | record_dtypes)
    is_large = draw(st.integers(0, 7)) == 0
    shape = (
        (3, 32768 // dtype.itemsize // 3 + draw(st.integers(0, 2))) if is_large else draw(shapes)
    )
    noise = np.random.default_rng(draw(st.integers(0, 99)))
    size = int(np.prod(shape)) * dtype.itemsize
    raw = noise.integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    if dtype.kind == "U":
        raw = noise.integers(97, 123, size // 4).astype(dtype.byteorder + "u4")
    array = np.frombuffer(raw.tobytes(), dtype).reshape(shape)
    views = [array, array.T]
    if array.ndim:
        views += [array[::-1], array[..., ::2], np.broadcast_to(array, (2, *shape))]
    return draw(st.sampled_from(views))


@st.composite
def tensors(draw):
    shape = draw(shapes | st.just((129, 257)))
    values = torch.arange(int(np.prod(shape))).reshape(shape) % 7
    tensor = values.to(draw(st.sampled_from(TORCH_DTYPES)))
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


@st.composite
def scalars(draw):
    return draw(npst.from_dtype(draw(npst.scalar_dtypes()).newbyteorder("=")))


text = st.text(st.characters(), max_size=8)
keys = st.one_of(
    text, st.none(), st.integers(), st.binary(max_size=4), st.tuples(st.integers(), text)
)
leaves = st.one_of(
    keys,
    st.booleans(),
    st.floats(),
    st.complex_numbers(),
    st.sampled_from([2**63, -(2**63), -(2**63) - 1, 10**40]),
    st.sampled_from([32767, 32768]).map(lambda size: b"\1" * size),
    st.sampled_from([0, 3, 40000]).map(lambda size: bytearray(b"\2" * size)),
    text.map(np.str_),
    st.binary(max_size=4).map(np.bytes_),
    scalars(),
    arrays(),
    arrays(),
    tensors(),
)
messages = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=6,
)


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for got_item, sent_item in zip(got, sent, strict=True):
            assert_same(got_item, sent_item)
    elif isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        assert got.tobytes() == sent.tobytes()
        assert got.flags.aligned
        assert got.flags.writeable
    elif isinstance(sent, torch.Tensor):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        assert got.tolist() == sent.tolist()
    elif isinstance(sent, np.str_ | np.bytes_):
        assert list(got) == list(sent)
    elif isinstance(sent, np.generic):
        assert (got.dtype, got.tobytes()) == (sent.dtype, sent.tobytes())
    elif isinstance(sent, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", sent.real, sent.imag)
    else:
        assert got == sent
