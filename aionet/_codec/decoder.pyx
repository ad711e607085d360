"""Checks a peer's layouts, and builds each message's objects from the head of its frame."""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.complex cimport PyComplex_FromDoubles
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.ref cimport Py_INCREF, PyObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from aionet._codec.pool cimport PyArray_Type, new_array, pooled_array
from aionet._codec.wire cimport *

import numpy as np

from aionet._codec.dtypes import dtype_from_text
from aionet._codec.tensors import from_numpy
from aionet._errors import ProtocolError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object new_scalar "PyArray_Scalar"(void*, cnp.PyArray_Descr*, PyObject*)

cdef enum:
    MAX_KNOWN_DTYPES = 256

cdef dict _known_dtypes = {}


@cython.final
cdef class DecodePlan:
    """A layout, checked once so that the decoder can trust it: its values, depth first."""

    def __cinit__(self):
        self._constants = []

    def __dealloc__(self):
        PyMem_Free(self.nodes)

    cdef int parse(self, const char* source, Py_ssize_t size) except -1:
        self._next, self._end = source, source + size
        self._value(0, False)
        if self._next != self._end:
            raise ProtocolError("a layout has bytes after its last value")
        return 0

    cdef const char* _take(self, Py_ssize_t size) except NULL:
        if size > self._end - self._next:
            raise ProtocolError("a layout is cut short")
        self._next += size
        return self._next - size

    cdef PyObject* _keep(self, object constant) except NULL:
        self._constants.append(constant)
        return <PyObject*>constant

    cdef int _value(self, int depth, bint is_key) except -1:
        cdef uint8_t tag = self._take(1)[0]
        cdef uint32_t length, index
        cdef Node* node
        if self.count == MAX_VALUES:
            raise ProtocolError(f"a message has more than {MAX_VALUES} values")
        if self.count == self._capacity:
            node = <Node*>PyMem_Realloc(self.nodes, max(2 * self.count, 8) * sizeof(Node))
            if node == NULL:
                raise MemoryError("cannot allocate a message's layout")
            self.nodes, self._capacity = node, max(2 * self.count, 8)
        if tag > TAG_NUMPY_BYTES:
            raise ProtocolError(f"a layout has the unknown type tag {tag}")
        if is_key and tag in (TAG_LIST, TAG_DICT, TAG_BYTEARRAY, TAG_ARRAY, TAG_TENSOR):
            raise ProtocolError("a dict key is a mutable value")
        node = &self.nodes[self.count]
        self.count += 1
        memset(node, 0, sizeof(Node))
        node.tag, node.is_key = <Tag>tag, is_key

        if tag == TAG_KEY:
            self._short_text(&node.constant)
        elif tag == TAG_SCALAR:
            self._dtype(node)
            if cnp.PyTypeNum_ISSTRING((<cnp.dtype>node.constant).type_num):
                raise ProtocolError("a NumPy string came under the tag for other scalars")
        elif tag in (TAG_ARRAY, TAG_TENSOR):
            if tag == TAG_TENSOR:
                self._short_text(&node.dtype_name)
            self._dtype(node)
            self._shape(node)
        elif tag in (TAG_LIST, TAG_TUPLE, TAG_DICT):
            if depth >= MAX_DEPTH:
                raise ProtocolError(f"containers are nested more than {MAX_DEPTH} deep")
            length = load_uint32(self._take(4))
            node.count = length
            for index in range(length):
                if tag == TAG_DICT:
                    self._value(depth + 1, True)
                self._value(depth + 1, is_key)
        return 0

    cdef int _short_text(self, PyObject** target) except -1:
        cdef uint8_t size = self._take(1)[0]
        cdef bytes text = self._take(size)[:size]
        if not text.isascii():
            raise ProtocolError(f"the name {text!r} in a layout is not ASCII")
        target[0] = self._keep(text.decode("ascii"))
        return 0

    cdef int _dtype(self, Node* node) except -1:
        cdef uint16_t size = 0
        memcpy(&size, self._take(2), 2)
        cdef bytes text = self._take(size)[:size]
        cdef cnp.dtype dtype = _known_dtypes.get(text)
        if dtype is None:
            try:
                dtype = dtype_from_text(text)
            except ValueError as error:
                raise ProtocolError(str(error)) from None
            if len(_known_dtypes) >= MAX_KNOWN_DTYPES:
                _known_dtypes.clear()
            if not text.startswith(b"{"):
                _known_dtypes[text] = dtype
        node.constant = self._keep(dtype)
        node.size = dtype.itemsize
        return 0

    cdef int _shape(self, Node* node) except -1:
        cdef int axis
        cdef int64_t length
        cdef bint is_empty = False
        node.is_fortran = self._take(1)[0] != 0
        node.count = <uint8_t>self._take(1)[0]
        if node.count > MAX_DIMENSIONS:
            raise ProtocolError(f"an array has {node.count} dimensions")
        # The copy is aligned, which the frame is not.
        cdef bytes shape = self._take(8 * node.count)[:8 * node.count]
        self._keep(shape)
        node.shape = <cnp.npy_intp*>PyBytes_AS_STRING(shape)
        for axis in range(node.count):
            length = node.shape[axis]
            if length < 0 or length > INT64_MAX // node.size:
                raise ProtocolError(f"an array's shape has the impossible length {length}")
            if length:
                node.size *= length
            else:
                is_empty = True
        if is_empty:
            node.size = 0
        return 0


cdef inline cnp.ndarray _empty(Node* node):
    Py_INCREF(<object>node.constant)  # new_array steals it
    return <cnp.ndarray>new_array(
        &PyArray_Type, <cnp.PyArray_Descr*>node.constant, node.count, node.shape,
        NULL, NULL, node.is_fortran, NULL,
    )


cdef inline bint _is_sized(Tag tag) noexcept:
    return tag in (TAG_BYTES, TAG_STR, TAG_BYTEARRAY, TAG_BIG_INT, TAG_NUMPY_STR, TAG_NUMPY_BYTES)


cdef inline bint _is_bulk(Node* node, int64_t size) noexcept:
    return (
        size >= BULK_BYTES
        and not node.is_key
        and node.tag in (TAG_ARRAY, TAG_TENSOR, TAG_BYTES, TAG_BYTEARRAY)
    )


cdef object _disagreement():
    return ProtocolError("a message's shapes and sizes disagree with its bytes")


@cython.final
cdef class Decoder:
    """Decodes one stream's messages, and holds the layouts that the peer has defined."""

    def __cinit__(self):
        self.bulk = []
        self._plans = [None] * LAYOUT_SLOTS

    cdef object decode(self, const char* head, Py_ssize_t size, Py_ssize_t units):
        """Decode a frame without its bulk. The buffers in `bulk` are not yet filled.

        If the head is followed by `units`, its bulk comes from those places in the segment.
        """
        self._is_shared, self._next_unit, self._units_left = units > 0, head + size, units
        self._next, self._end = head + MESSAGE_HEADER_BYTES, head + size
        cdef DecodePlan plan = self._plan(<uint8_t>head[1], load_uint32(head + 2))
        self._bulk_left = load_int64(head + 6)
        if self._bulk_left:
            self._check_bulk(plan, self._bulk_left)
        self._node, self.value_count = plan.nodes, plan.count
        try:
            data = self._value()
        except (ProtocolError, MemoryError):
            raise
        except Exception as error:  # from NumPy or torch, or from hashing and comparing keys
            raise ProtocolError(f"a value cannot be decoded: {error}") from error
        if self._next != self._end or self._units_left:
            raise _disagreement()
        return data

    cdef uint32_t _take_unit(self) except? 0:
        if not self._units_left:
            raise _disagreement()
        self._units_left -= 1
        self._next_unit += 4
        return load_uint32(self._next_unit - 4)

    cdef DecodePlan _plan(self, int slot, Py_ssize_t size):
        cdef DecodePlan plan = None
        if size == 0:
            if slot < LAYOUT_SLOTS:
                plan = <DecodePlan>self._plans[slot]
            if plan is None:
                raise ProtocolError(f"a message uses layout slot {slot}, which is empty")
            return plan
        if slot != NO_SLOT and (slot >= LAYOUT_SLOTS or size > MAX_CACHED_LAYOUT_BYTES):
            raise ProtocolError(f"a layout of {size} bytes does not fit slot {slot}")
        plan = DecodePlan.__new__(DecodePlan)
        plan.parse(self._take(size), size)
        if slot != NO_SLOT:
            self._plans[slot] = plan
        return plan

    cdef int _check_bulk(self, DecodePlan plan, int64_t announced) except -1:
        """Walk the sizes alone, so that a lie is found before anything large is allocated."""
        cdef const char* start = self._next
        cdef Py_ssize_t index
        cdef int64_t size
        cdef Node* node
        for index in range(plan.count):
            node = &plan.nodes[index]
            if _is_sized(node.tag):
                size = load_int64(self._take(8))
            elif node.tag in (TAG_INT, TAG_FLOAT):
                size = 8
            elif node.tag == TAG_COMPLEX:
                size = 16
            else:
                size = 1 if node.tag == TAG_BOOL else node.size
            if not _is_bulk(node, size):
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
        cdef Node* node = self._node
        cdef double[2] real
        cdef long double[2] aligned
        cdef int index
        cdef dict mapping
        cdef list items
        self._node += 1
        if _is_sized(node.tag):
            return self._sized(node)
        if node.tag == TAG_ARRAY:
            return self._array(node)
        if node.tag == TAG_KEY:
            return <object>node.constant
        if node.tag == TAG_INT:
            return load_int64(self._take(8))
        if node.tag == TAG_FLOAT:
            memcpy(real, self._take(8), 8)
            return real[0]
        if node.tag == TAG_BOOL:
            return self._take(1)[0] != 0
        if node.tag == TAG_DICT:
            mapping = {}
            for index in range(node.count):
                key = self._value()
                mapping[key] = self._value()
            return mapping
        if node.tag in (TAG_LIST, TAG_TUPLE):
            items = [self._value() for index in range(node.count)]
            return items if node.tag == TAG_LIST else tuple(items)
        if node.tag == TAG_SCALAR:
            if cnp.PyTypeNum_ISNUMBER((<cnp.dtype>node.constant).type_num):
                memcpy(aligned, self._take(node.size), node.size)
                return new_scalar(aligned, <cnp.PyArray_Descr*>node.constant, NULL)
            return self._array(node)[()]
        if node.tag == TAG_TENSOR:
            return from_numpy(self._array(node), <object>node.dtype_name)
        if node.tag == TAG_COMPLEX:
            memcpy(real, self._take(16), 16)
            return PyComplex_FromDoubles(real[0], real[1])
        return None

    cdef object _sized(self, Node* node):
        cdef int64_t size = load_int64(self._take(8))
        cdef bint is_bulk = _is_bulk(node, size)
        if is_bulk and size > self._bulk_left:
            raise _disagreement()
        cdef const char* source = NULL
        if not is_bulk:
            source = self._take(size)
        if node.tag in (TAG_STR, TAG_NUMPY_STR):
            value = PyUnicode_DecodeUTF8(source, size, "surrogatepass")
            return value if node.tag == TAG_STR else np.str_(value)
        if node.tag == TAG_BYTEARRAY:
            value = PyByteArray_FromStringAndSize(<char*>source, size)
        else:
            value = PyBytes_FromStringAndSize(source, size)
        if is_bulk and self._is_shared:
            self.segment.take_into(self._take_unit(), value, size)
        elif is_bulk:
            self.bulk.append(value)
        elif node.tag == TAG_BIG_INT:
            return int.from_bytes(value, "little", signed=True)
        elif node.tag == TAG_NUMPY_BYTES:
            return np.bytes_(value)
        return value

    cdef object _array(self, Node* node):
        cdef cnp.ndarray array
        cdef const char* source
        if _is_bulk(node, node.size):
            if node.size > self._bulk_left:
                raise _disagreement()
            if self._is_shared:
                return self.segment.take_array(
                    self._take_unit(), <object>node.constant, node.count, node.shape,
                    node.is_fortran, node.size,
                )
            array = pooled_array(
                <object>node.constant, node.count, node.shape, node.is_fortran, node.size
            )
            self.bulk.append(array)
            return array
        source = self._take(node.size)
        array = _empty(node)
        memcpy(cnp.PyArray_DATA(array), source, node.size)
        return array
