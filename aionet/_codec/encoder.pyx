"""Splits a message into its layout, its small values and its large buffers."""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcmp, memcpy

from aionet._codec.wire cimport *

import numpy as np

from aionet._codec.dtypes import dtype_to_text
from aionet._codec.tensors import is_tensor, to_numpy

cnp.import_array()

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object)
    char* PyUnicode_DATA(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)

cdef extern from "numpy/arrayobject.h":
    cnp.dtype descr_from_scalar "PyArray_DescrFromScalar"(object)

cdef enum:
    KEPT_SCRATCH_BYTES = 262144
    MAX_KEY_BYTES = 255
    MAX_DTYPE_TEXTS = 256

cdef dict _dtype_texts = {}
cdef object _numpy_generic = np.generic


class _Unsendable(Exception):
    """Gathers the path to a bad value on its way out."""

    def __init__(self, what, kind=TypeError):
        self.what, self.kind, self.path = what, kind, ""


cdef int _grow(Scratch* scratch, Py_ssize_t more) except -1:
    cdef Py_ssize_t capacity = max(2 * scratch.capacity, scratch.size + more, 256)
    cdef char* data = <char*>PyMem_Realloc(scratch.data, capacity)
    if data == NULL:
        raise MemoryError(f"cannot allocate {capacity} bytes to encode a message")
    scratch.data, scratch.capacity = data, capacity
    return 0


cdef inline char* _reserve(Scratch* scratch, Py_ssize_t size) except NULL:
    if scratch.size + size >= scratch.capacity:
        _grow(scratch, size + 1)
    scratch.size += size
    return scratch.data + scratch.size - size


cdef inline int _put(Scratch* scratch, const void* source, Py_ssize_t size) except -1:
    memcpy(_reserve(scratch, size), source, size)
    return 0


cdef inline int _put_byte(Scratch* scratch, uint8_t byte) except -1:
    _reserve(scratch, 1)[0] = <char>byte
    return 0


cdef inline int _put_container(Scratch* layout, Tag tag, Py_ssize_t length, int depth) except -1:
    cdef uint32_t count = <uint32_t>length
    if depth >= MAX_DEPTH:
        raise _Unsendable(f"containers nested more than {MAX_DEPTH} deep; flatten them", ValueError)
    _put_byte(layout, tag)
    return _put(layout, &count, 4)


cdef int _put_dtype(Scratch* layout, object dtype) except -1:
    cdef bytes text = _dtype_texts.get(dtype)
    if text is None:
        try:
            text = dtype_to_text(dtype)
        except TypeError as error:
            raise _Unsendable(str(error)) from None
        if len(_dtype_texts) >= MAX_DTYPE_TEXTS:
            _dtype_texts.clear()
        # A record's field names can be changed in place, so those are not remembered.
        if dtype.names is None:
            _dtype_texts[dtype] = text
    cdef uint16_t size = <uint16_t>PyBytes_GET_SIZE(text)
    _put(layout, &size, 2)
    return _put(layout, PyBytes_AS_STRING(text), size)


cdef inline void _trim(Scratch* scratch) noexcept:
    if scratch.capacity > KEPT_SCRATCH_BYTES:
        PyMem_Free(scratch.data)
        scratch.data, scratch.capacity = NULL, 0
    scratch.size = 0


@cython.final
cdef class Encoder:
    """Encodes one stream's messages, and remembers which layouts the peer holds."""

    def __cinit__(self):
        self.bulk = []
        self._slots = {}
        self._layouts = [None] * LAYOUT_SLOTS
        self._last_slot = -1

    def __dealloc__(self):
        PyMem_Free(self.layout.data)
        PyMem_Free(self.values.data)

    cdef int encode(self, object data, bint copy) except -1:
        """Fill `layout`, `values` and `bulk`. Nothing large is copied, and no state changes.

        `bulk` holds (buffer, whether it must be copied before it is queued).
        """
        self.release()
        try:
            self._value(data, 0, False, copy)
        except _Unsendable as error:
            self.release()
            raise error.kind(
                f"cannot send data{error.path[:200]}: it is {error.what}. Nothing was sent."
            ) from None
        return 0

    cdef void release(self) noexcept:
        _trim(&self.layout)
        _trim(&self.values)
        self._count = 0
        if self.bulk_bytes:
            self.bulk_bytes = 0
            self.bulk.clear()

    cdef int find_slot(self) except -2:
        """The slot in which the peer holds this layout, or -1."""
        cdef object last
        if self.layout.size > MAX_CACHED_LAYOUT_BYTES:
            return -1
        if self._last_slot >= 0:
            last = self._layouts[self._last_slot]
            if PyBytes_GET_SIZE(last) == self.layout.size and not memcmp(
                PyBytes_AS_STRING(last), self.layout.data, self.layout.size
            ):
                return self._last_slot
        self._last_slot = self._slots.get(
            PyBytes_FromStringAndSize(self.layout.data, self.layout.size), -1
        )
        return self._last_slot

    cdef int take_slot(self) except -1:
        """Give this new layout the oldest slot."""
        if self.layout.size > MAX_CACHED_LAYOUT_BYTES:
            return NO_SLOT
        layout = PyBytes_FromStringAndSize(self.layout.data, self.layout.size)
        self._slots.pop(self._layouts[self._next_slot], None)
        self._slots[layout] = self._next_slot
        self._layouts[self._next_slot] = layout
        self._last_slot = self._next_slot
        self._next_slot = (self._next_slot + 1) % LAYOUT_SLOTS
        return self._last_slot

    cdef int _value(self, object value, int depth, bint is_key, bint copy) except -1:
        cdef int overflow = 0
        cdef int64_t whole
        cdef double real
        cdef type kind = type(value)
        self._count += 1
        if self._count > MAX_VALUES:
            raise _Unsendable(f"past {MAX_VALUES} values in one message; use arrays", ValueError)
        if kind is bytes:
            # A key is hashed as soon as it is decoded, so its bytes cannot come later.
            if PyBytes_GET_SIZE(value) >= BULK_BYTES and not is_key:
                return self._bulk_bytes(TAG_BYTES, value, False)
            return self._sized(TAG_BYTES, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
        if cnp.PyArray_CheckExact(value):
            _put_byte(&self.layout, TAG_ARRAY)
            return self._array(<cnp.ndarray>value, copy)
        if kind is str:
            if is_key and PyUnicode_IS_ASCII(value) and PyUnicode_GET_LENGTH(value) <= MAX_KEY_BYTES:
                _put_byte(&self.layout, TAG_KEY)
                _put_byte(&self.layout, PyUnicode_GET_LENGTH(value))
                return _put(&self.layout, PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
            return self._text(TAG_STR, <str>value)
        if kind is dict:
            return self._dict(<dict>value, depth, copy)
        if kind is float:
            real = value
            _put_byte(&self.layout, TAG_FLOAT)
            return _put(&self.values, &real, 8)
        if kind is int:
            whole = PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                _put_byte(&self.layout, TAG_INT)
                return _put(&self.values, &whole, 8)
        if value is True or value is False:
            _put_byte(&self.layout, TAG_BOOL)
            return _put_byte(&self.values, value is True)
        if value is None:
            return _put_byte(&self.layout, TAG_NONE)
        if kind is tuple:
            return self._sequence(TAG_TUPLE, value, depth, is_key, copy)
        if kind is list:
            return self._sequence(TAG_LIST, value, depth, is_key, copy)
        return self._rare_value(value, depth, is_key, copy)

    cdef int _rare_value(self, object value, int depth, bint is_key, bint copy) except -1:
        cdef double[2] parts
        cdef bytes raw
        cdef type kind = type(value)
        if isinstance(value, _numpy_generic):
            return self._scalar(value)
        if kind is int:
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return self._sized(TAG_BIG_INT, raw, len(raw))
        if kind is complex:
            parts[0], parts[1] = value.real, value.imag
            _put_byte(&self.layout, TAG_COMPLEX)
            return _put(&self.values, parts, 16)
        if kind is bytearray:
            if len(value) >= BULK_BYTES:
                # Never lent: its owner could resize it.
                return self._bulk_bytes(TAG_BYTEARRAY, value, True)
            return self._sized(TAG_BYTEARRAY, PyByteArray_AS_STRING(value), len(value))
        if is_key:
            raise _Unsendable(f"a dict with a key of type {kind.__name__}; use strings as keys")
        if isinstance(value, dict):
            return self._dict(dict(value.items()), depth, copy)
        if is_tensor(value):
            try:
                array, dtype_name = to_numpy(value)
            except TypeError as error:
                raise _Unsendable(str(error)) from None
            raw = dtype_name.encode()
            _put_byte(&self.layout, TAG_TENSOR)
            _put_byte(&self.layout, len(raw))
            _put(&self.layout, <char*>raw, len(raw))
            return self._array(array, copy)
        raise _Unsendable(
            f"of type {kind.__name__}; convert it to bytes, a string, a number, None, a plain "
            "array, a CPU tensor, or a plain dict, list or tuple of those"
        )

    cdef int _dict(self, dict value, int depth, bint copy) except -1:
        _put_container(&self.layout, TAG_DICT, len(value), depth)
        for key, item in value.items():
            self._value(key, depth + 1, True, copy)
            try:
                self._value(item, depth + 1, False, copy)
            except _Unsendable as error:
                error.path = f"[{key!r}]{error.path}"
                raise
        return 0

    cdef int _sequence(self, Tag tag, object value, int depth, bint is_key, bint copy) except -1:
        cdef Py_ssize_t length = len(value), index = 0
        _put_container(&self.layout, tag, length, depth)
        try:
            for item in value:
                self._value(item, depth + 1, is_key, copy)
                index += 1
        except _Unsendable as error:
            error.path = f"[{index}]{error.path}"
            raise
        if index != length:
            raise RuntimeError("a list changed size while it was being sent. Nothing was sent.")
        return 0

    cdef int _array(self, cnp.ndarray value, bint copy) except -1:
        cdef int ndim = cnp.PyArray_NDIM(value), axis
        cdef int64_t size = cnp.PyArray_NBYTES(value), length
        cdef bint is_c = cnp.PyArray_IS_C_CONTIGUOUS(value)
        cdef bint is_fortran = not is_c and cnp.PyArray_IS_F_CONTIGUOUS(value)
        _put_dtype(&self.layout, <object>cnp.PyArray_DESCR(value))
        _put_byte(&self.layout, is_fortran)
        _put_byte(&self.layout, ndim)
        for axis in range(ndim):
            length = cnp.PyArray_DIM(value, axis)
            _put(&self.layout, &length, 8)
        if size >= BULK_BYTES:
            self.bulk.append((value.T if is_fortran else value, copy or not (is_c or is_fortran)))
            # Saturates: a broadcast view may be as large as an int64 can say.
            self.bulk_bytes = min(self.bulk_bytes + min(size, <int64_t>1 << 61), <int64_t>1 << 61)
            return 0
        if not (is_c or is_fortran):
            value = cnp.PyArray_NewCopy(value, cnp.NPY_CORDER)
        return _put(&self.values, cnp.PyArray_DATA(value), size)

    cdef int _scalar(self, object value) except -1:
        cdef bytes raw
        cdef cnp.dtype dtype = descr_from_scalar(value)
        if dtype.type_num == cnp.NPY_UNICODE:
            return self._text(TAG_NUMPY_STR, str.__getitem__(value, slice(None)))
        if dtype.type_num == cnp.NPY_STRING:
            return self._sized(TAG_NUMPY_BYTES, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
        _put_byte(&self.layout, TAG_SCALAR)
        _put_dtype(&self.layout, dtype)
        if dtype.type_num == cnp.NPY_VOID:
            raw = value.tobytes()
            return _put(&self.values, <char*>raw, len(raw))
        cnp.PyArray_ScalarAsCtype(value, _reserve(&self.values, dtype.itemsize))
        return 0

    cdef int _text(self, Tag tag, str value) except -1:
        if PyUnicode_IS_ASCII(value):
            return self._sized(tag, PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
        cdef bytes raw = value.encode("utf-8", "surrogatepass")
        return self._sized(tag, raw, len(raw))

    cdef int _sized(self, Tag tag, const char* source, int64_t size) except -1:
        _put_byte(&self.layout, tag)
        _put(&self.values, &size, 8)
        return _put(&self.values, source, size)

    cdef int _bulk_bytes(self, Tag tag, object value, bint must_copy) except -1:
        cdef int64_t size = len(value)
        _put_byte(&self.layout, tag)
        _put(&self.values, &size, 8)
        self.bulk.append((np.frombuffer(value, np.uint8), must_copy))
        self.bulk_bytes += size
        return 0
