"""Builds a message's objects from the head of its frame."""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.complex cimport PyComplex_FromDoubles
from cpython.ref cimport Py_INCREF, PyObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from aionet._codec.layout cimport Layout, Step
from aionet._codec.pool cimport PyArray_Type, new_array, pooled_array
from aionet._codec.wire cimport *

import numpy as np

from aionet._codec.tensors import from_numpy
from aionet._errors import ProtocolError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object new_scalar "PyArray_Scalar"(void*, cnp.PyArray_Descr*, PyObject*)


cdef inline cnp.ndarray _empty(Step* step):
    Py_INCREF(<object>step.constant)  # new_array steals it
    return <cnp.ndarray>new_array(
        &PyArray_Type, <cnp.PyArray_Descr*>step.constant, step.count, step.shape,
        NULL, NULL, step.is_fortran, NULL,
    )


cdef inline bint _is_sized(Tag tag) noexcept:
    return tag in (TAG_BYTES, TAG_STR, TAG_BYTEARRAY, TAG_BIG_INT, TAG_NUMPY_STR, TAG_NUMPY_BYTES)


cdef inline bint _is_bulk(Step* step, int64_t size) noexcept:
    return (
        size >= BULK_BYTES
        and not step.is_key
        and step.tag in (TAG_ARRAY, TAG_TENSOR, TAG_BYTES, TAG_BYTEARRAY)
    )


cdef object _disagreement():
    return ProtocolError("a message's shapes and sizes disagree with its bytes")


@cython.final
cdef class Decoder:
    """Decodes one stream's messages, and holds the layouts that the peer has defined."""

    def __cinit__(self):
        self.bulk = []
        self._layouts = [None] * LAYOUT_SLOTS

    cdef object decode(self, const char* head, Py_ssize_t size):
        """Decode a frame without its bulk. The buffers in `bulk` are not yet filled."""
        self._next, self._end = head + MESSAGE_HEADER_BYTES, head + size
        cdef Layout layout = self._layout(<uint8_t>head[1], load_uint32(head + 2))
        self._bulk_left = load_int64(head + 6)
        if self._bulk_left:
            self._check_bulk(layout, self._bulk_left)
        self._step, self.value_count = layout.steps, layout.count
        try:
            data = self._value()
        except (ProtocolError, MemoryError):
            raise
        except Exception as error:  # from NumPy or torch, or from hashing and comparing keys
            raise ProtocolError(f"a value cannot be decoded: {error}") from error
        if self._next != self._end:
            raise _disagreement()
        return data

    cdef Layout _layout(self, int slot, Py_ssize_t size):
        cdef Layout layout = None
        if size == 0:
            if slot < LAYOUT_SLOTS:
                layout = <Layout>self._layouts[slot]
            if layout is None:
                raise ProtocolError(f"a message uses layout slot {slot}, which is empty")
            return layout
        if slot != NO_SLOT and (slot >= LAYOUT_SLOTS or size > MAX_CACHED_LAYOUT_BYTES):
            raise ProtocolError(f"a layout of {size} bytes does not fit slot {slot}")
        layout = Layout.__new__(Layout)
        layout.parse(self._take(size), size)
        if slot != NO_SLOT:
            self._layouts[slot] = layout
        return layout

    cdef int _check_bulk(self, Layout layout, int64_t announced) except -1:
        """Walk the sizes alone, so that a lie is found before anything large is allocated."""
        cdef const char* start = self._next
        cdef Py_ssize_t index
        cdef int64_t size
        cdef Step* step
        for index in range(layout.count):
            step = &layout.steps[index]
            if _is_sized(step.tag):
                size = load_int64(self._take(8))
            elif step.tag in (TAG_INT, TAG_FLOAT):
                size = 8
            elif step.tag == TAG_COMPLEX:
                size = 16
            else:
                size = 1 if step.tag == TAG_BOOL else step.size
            if not _is_bulk(step, size):
                self._take(size)
            elif size > announced:
                raise _disagreement()
            else:
                announced -= size
        if announced or self._next != self._end:
            raise _disagreement()
        self._next = start
        return 0

    cdef inline const char* _take(self, int64_t size) except NULL:
        if size < 0 or size > self._end - self._next:
            raise _disagreement()
        self._next += size
        return self._next - size

    cdef object _value(self):
        cdef Step* step = self._step
        cdef double[2] real
        cdef long double[2] aligned
        cdef int index
        cdef dict mapping
        cdef list items
        self._step += 1
        if _is_sized(step.tag):
            return self._sized(step)
        if step.tag == TAG_ARRAY:
            return self._array(step)
        if step.tag == TAG_KEY:
            return <object>step.constant
        if step.tag == TAG_INT:
            return load_int64(self._take(8))
        if step.tag == TAG_FLOAT:
            memcpy(real, self._take(8), 8)
            return real[0]
        if step.tag == TAG_BOOL:
            return self._take(1)[0] != 0
        if step.tag == TAG_DICT:
            mapping = {}
            for index in range(step.count):
                key = self._value()
                mapping[key] = self._value()
            return mapping
        if step.tag in (TAG_LIST, TAG_TUPLE):
            items = [self._value() for index in range(step.count)]
            return items if step.tag == TAG_LIST else tuple(items)
        if step.tag == TAG_SCALAR:
            if cnp.PyTypeNum_ISNUMBER((<cnp.dtype>step.constant).type_num):
                memcpy(aligned, self._take(step.size), step.size)
                return new_scalar(aligned, <cnp.PyArray_Descr*>step.constant, NULL)
            return self._array(step)[()]
        if step.tag == TAG_TENSOR:
            return from_numpy(self._array(step), <object>step.dtype_name)
        if step.tag == TAG_COMPLEX:
            memcpy(real, self._take(16), 16)
            return PyComplex_FromDoubles(real[0], real[1])
        return None

    cdef object _sized(self, Step* step):
        cdef int64_t size = load_int64(self._take(8))
        cdef bint is_bulk = _is_bulk(step, size)
        if is_bulk and size > self._bulk_left:
            raise _disagreement()
        cdef const char* source = NULL
        if not is_bulk:
            source = self._take(size)
        if step.tag in (TAG_STR, TAG_NUMPY_STR):
            value = PyUnicode_DecodeUTF8(source, size, "surrogatepass")
            return value if step.tag == TAG_STR else np.str_(value)
        if step.tag == TAG_BYTEARRAY:
            value = PyByteArray_FromStringAndSize(<char*>source, size)
        else:
            value = PyBytes_FromStringAndSize(source, size)
        if is_bulk:
            self.bulk.append(value)
        elif step.tag == TAG_BIG_INT:
            return int.from_bytes(value, "little", signed=True)
        elif step.tag == TAG_NUMPY_BYTES:
            return np.bytes_(value)
        return value

    cdef object _array(self, Step* step):
        cdef cnp.ndarray array
        cdef const char* source
        if _is_bulk(step, step.size):
            if step.size > self._bulk_left:
                raise _disagreement()
            array = pooled_array(
                <object>step.constant, step.count, step.shape, step.is_fortran, step.size
            )
            self.bulk.append(array)
            return array
        source = self._take(step.size)
        array = _empty(step)
        memcpy(cnp.PyArray_DATA(array), source, step.size)
        return array
