"""Checks a peer's layout once, and turns it into steps that the decoder can trust."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from aionet._codec.wire cimport *

from aionet._codec.dtypes import dtype_from_text
from aionet._errors import ProtocolError

cnp.import_array()

cdef enum:
    MAX_KNOWN_DTYPES = 256

cdef dict _known_dtypes = {}


@cython.final
cdef class Layout:
    """A message's structure, as its values in the order that a depth-first walk meets them."""

    def __cinit__(self):
        self._constants = []

    def __dealloc__(self):
        PyMem_Free(self.steps)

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
        cdef Step* step
        if self.count == MAX_VALUES:
            raise ProtocolError(f"a message has more than {MAX_VALUES} values")
        if self.count == self._capacity:
            step = <Step*>PyMem_Realloc(self.steps, max(2 * self.count, 8) * sizeof(Step))
            if step == NULL:
                raise MemoryError("cannot allocate a message's layout")
            self.steps, self._capacity = step, max(2 * self.count, 8)
        if tag > TAG_NUMPY_BYTES:
            raise ProtocolError(f"a layout has the unknown type tag {tag}")
        if is_key and tag in (TAG_LIST, TAG_DICT, TAG_BYTEARRAY, TAG_ARRAY, TAG_TENSOR):
            raise ProtocolError("a dict key is a mutable value")
        step = &self.steps[self.count]
        self.count += 1
        memset(step, 0, sizeof(Step))
        step.tag, step.is_key = <Tag>tag, is_key

        if tag == TAG_KEY:
            self._short_text(&step.constant)
        elif tag == TAG_SCALAR:
            self._dtype(step)
            if cnp.PyTypeNum_ISSTRING((<cnp.dtype>step.constant).type_num):
                raise ProtocolError("a NumPy string came under the tag for other scalars")
        elif tag in (TAG_ARRAY, TAG_TENSOR):
            if tag == TAG_TENSOR:
                self._short_text(&step.dtype_name)
            self._dtype(step)
            self._shape(step)
        elif tag in (TAG_LIST, TAG_TUPLE, TAG_DICT):
            if depth >= MAX_DEPTH:
                raise ProtocolError(f"containers are nested more than {MAX_DEPTH} deep")
            length = load_uint32(self._take(4))
            step.count = length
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

    cdef int _dtype(self, Step* step) except -1:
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
        step.constant = self._keep(dtype)
        step.size = dtype.itemsize
        return 0

    cdef int _shape(self, Step* step) except -1:
        cdef int axis
        cdef int64_t length
        cdef bint is_empty = False
        step.is_fortran = self._take(1)[0] != 0
        step.count = <uint8_t>self._take(1)[0]
        if step.count > MAX_DIMENSIONS:
            raise ProtocolError(f"an array has {step.count} dimensions")
        # The copy is aligned, which the frame is not.
        cdef bytes shape = self._take(8 * step.count)[:8 * step.count]
        self._keep(shape)
        step.shape = <cnp.npy_intp*>PyBytes_AS_STRING(shape)
        for axis in range(step.count):
            length = step.shape[axis]
            if length < 0 or length > INT64_MAX // step.size:
                raise ProtocolError(f"an array's shape has the impossible length {length}")
            if length:
                step.size *= length
            else:
                is_empty = True
        if is_empty:
            step.size = 0
        return 0
