"""The memory that two peers on one host share. docs/reference/wire-protocol.md gives its layout.

It holds only the bytes of arrays, and marks that say which units are in use. No address or size
is ever read from it, so a peer that writes to it can spoil only what it exchanges with this one.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_SetFromErrno
from cpython.ref cimport Py_INCREF
from libc.errno cimport EINVAL, errno
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memchr, memcpy
from posix.mman cimport *

from aionet._codec.pool cimport PyArray_Type, new_array, pooled_array
from aionet._codec.wire cimport BULK_BYTES, HALF_BYTES, UNIT_BYTES

import math
import os
import weakref

import numpy as np

from aionet._codec.tensors import is_tensor
from aionet._errors import ProtocolError

cnp.import_array()

cdef extern from *:
    """
    #include <sys/mman.h>
    #include <unistd.h>
    #ifndef MADV_POPULATE_WRITE
    #define MADV_POPULATE_WRITE 23
    #endif
    #define mark_on(byte, bit) __atomic_fetch_or(byte, bit, __ATOMIC_ACQ_REL)
    #define mark_off(byte, bit) __atomic_fetch_and(byte, ~(bit), __ATOMIC_ACQ_REL)
    #define move_mapping(from, size, to) mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to)
    """
    int MADV_POPULATE_WRITE
    int getpagesize()
    void mark_on(uint8_t*, uint8_t) nogil
    void mark_off(uint8_t*, uint8_t) nogil
    void* move_mapping(void*, size_t, void*) nogil

cdef enum:
    UNITS = HALF_BYTES // UNIT_BYTES
    # The bits of a mark: the receiver has the unit or will have it, and the sender still has it.
    SENT = 1
    DRAFTED = 2
    KEPT_UNITS = 64
    # What is received beyond these is copied out, so arrays that are kept leave the sender room.
    LENT_BYTES = HALF_BYTES // 2
    ALL_LENT_BYTES = 536870912
    # A longer copy lets other threads run.
    GIL_BYTES = 1048576

SEGMENT_BYTES = 2 * HALF_BYTES

cdef int64_t _all_lent_bytes = 0
cdef int _forks = 0
cdef object _segments = weakref.WeakSet()


cdef inline Py_ssize_t _units(int64_t size) noexcept:
    return (size + UNIT_BYTES - 1) // UNIT_BYTES


cdef inline void _mark(uint8_t* marks, int64_t size, uint8_t bit) noexcept:
    cdef Py_ssize_t unit
    for unit in range(_units(size)):
        mark_on(marks + unit, bit)


cdef inline void _unmark(uint8_t* marks, int64_t size, uint8_t bit) noexcept:
    cdef Py_ssize_t unit
    for unit in range(_units(size)):
        mark_off(marks + unit, bit)


cdef inline void _copy(char* target, const char* source, int64_t size) noexcept:
    if size < GIL_BYTES:
        memcpy(target, source, size)
    else:
        with nogil:
            memcpy(target, source, size)


@cython.final
@cython.no_gc
cdef class _Loan:
    """The base of one array in a segment, and of its views. Any thread may drop it."""

    cdef Segment segment
    cdef Py_ssize_t unit
    cdef int64_t size
    cdef bint is_draft, was_sent

    def __dealloc__(self):
        global _all_lent_bytes
        if self.segment is None:
            return
        if self.is_draft:
            _unmark(self.segment._own + self.unit, self.size, DRAFTED)
        else:
            _unmark(self.segment._peers + self.unit, self.size, SENT)
            self.segment._lent_bytes -= self.size
            _all_lent_bytes -= self.size


cdef cnp.ndarray _view(void* data, object dtype, int ndim, cnp.npy_intp* shape, bint is_fortran):
    Py_INCREF(dtype)  # new_array steals it
    return new_array(
        &PyArray_Type, <cnp.PyArray_Descr*>dtype, ndim, shape, NULL, data,
        cnp.NPY_ARRAY_FARRAY if is_fortran else cnp.NPY_ARRAY_CARRAY, NULL,
    )


cdef _Loan _loan_of(cnp.ndarray array):
    base = cnp.get_array_base(array)
    while cnp.PyArray_CheckExact(base):
        base = cnp.get_array_base(base)
    return <_Loan>base if type(base) is _Loan else None


def unshared(value):
    """Return a received value with copies of those arrays in it that the peer could still change.

    For whoever checks an array and then relies on it.
    """
    if cnp.PyArray_CheckExact(value):
        return value if _loan_of(value) is None else value.copy("K")
    if type(value) is list:
        return [unshared(part) for part in <list>value]
    if type(value) is tuple:
        return tuple([unshared(part) for part in <tuple>value])
    if type(value) is dict:
        return {key: unshared(part) for key, part in (<dict>value).items()}
    is_plain = value is None or type(value) in (int, str, bool, float)
    return value.clone() if not is_plain and is_tensor(value) else value


cdef _Loan _unsent_draft(Segment segment, cnp.ndarray array):
    """The loan of the draft that `array` is the start of, if it is one."""
    cdef _Loan loan = _loan_of(array)
    if loan is None or loan.segment is not segment or not loan.is_draft or loan.was_sent:
        return None
    cdef bint is_start = cnp.PyArray_BYTES(array) == <char*>segment._own + loan.unit * UNIT_BYTES
    return loan if is_start and cnp.PyArray_IS_C_CONTIGUOUS(array) else None


@cython.final
cdef class Segment:
    """Maps a file of `SEGMENT_BYTES` that cannot shrink. The caller may then close the file."""

    def __cinit__(self, int descriptor, *, bint is_client):
        cdef void* base = mmap(
            NULL, 2 * HALF_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0
        )
        if base == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self._base = <char*>base
        madvise(base, 2 * HALF_BYTES, MADV_DONTDUMP)  # A core dump would fill every hole.
        self._own = <uint8_t*>base + (0 if is_client else HALF_BYTES)
        self._peers = <uint8_t*>base + (HALF_BYTES if is_client else 0)
        self._populated = 1
        if not _populate(self._base, 1):
            PyErr_SetFromErrno(OSError)
        _segments.add(self)
        if is_client:
            self._base[0] = 1

    def __dealloc__(self):
        global _all_lent_bytes
        _all_lent_bytes -= self._pinned_bytes
        if self._base != NULL:
            munmap(self._base, 2 * HALF_BYTES)

    @property
    def is_shared(self):
        """Whether both peers have it."""
        return self._base[0] != 0

    cdef inline bint is_open(self) noexcept:
        return self._base[0] != 0 and not self._is_closed

    def draft(self, tuple shape, dtype):
        """As `numpy.empty`, but its first `put` copies nothing. None if it is small or has no room.

        From then on the peer has it too, so it must not be changed.
        """
        cdef int64_t size = math.prod(shape) * dtype.itemsize
        if size < BULK_BYTES or not self.is_open():
            return None
        cdef _Loan loan = _Loan.__new__(_Loan)
        loan.unit, loan.size, loan.is_draft = self._allocate(size, DRAFTED), size, True
        if not loan.unit:
            return None
        loan.segment = self
        cdef cnp.npy_intp length = size // dtype.itemsize
        array = _view(self._own + loan.unit * UNIT_BYTES, dtype, 1, &length, False)
        cnp.set_array_base(array, loan)
        return array.reshape(shape)

    cdef bint put(self, list bulk, uint32_t* units) except -1:
        """Place all of an encoder's `bulk`, and fill `units`; or place nothing, and say so."""
        cdef Py_ssize_t placed = 0, index
        cdef int64_t size
        cdef cnp.ndarray array
        cdef char* target
        cdef _Loan draft
        try:
            for array, _ in bulk:
                size, draft = cnp.PyArray_NBYTES(array), _unsent_draft(self, array)
                units[placed] = self._allocate(size, SENT) if draft is None else draft.unit
                if not units[placed]:
                    return False
                target = <char*>self._own + units[placed] * <int64_t>UNIT_BYTES
                placed += 1
                if draft is not None:
                    draft.was_sent = True
                    _mark(self._own + draft.unit, size, SENT)
                elif cnp.PyArray_IS_C_CONTIGUOUS(array):
                    _copy(target, cnp.PyArray_BYTES(array), size)
                else:
                    np.copyto(_view(target, array.dtype, array.ndim, array.shape, False), array)
            placed = 0
            return True
        finally:
            for index in range(placed):
                _unmark(self._own + units[index], bulk[index][0].nbytes, SENT)

    cdef object take_array(
        self, uint32_t unit, object dtype, int ndim, cnp.npy_intp* shape, bint is_fortran,
        int64_t size,
    ):
        global _all_lent_bytes
        cdef char* source = self._checked(unit, size)
        cdef _Loan loan = _Loan.__new__(_Loan)
        cdef cnp.ndarray array = _view(source, dtype, ndim, shape, is_fortran)
        if _forks or self._lent_bytes + size > LENT_BYTES or _all_lent_bytes > ALL_LENT_BYTES:
            array = pooled_array(dtype, ndim, shape, is_fortran, size)
            self.take_into(unit, cnp.PyArray_BYTES(array), size)
            return array
        loan.segment, loan.unit, loan.size = self, unit, size
        self._lent_bytes += size
        _all_lent_bytes += size
        self._reach = max(self._reach, unit + _units(size))
        cnp.set_array_base(array, loan)
        return array

    cdef int take_into(self, uint32_t unit, char* target, int64_t size) except -1:
        _copy(target, self._checked(unit, size), size)
        _unmark(self._peers + unit, size, SENT)
        return 0

    def trim(self):
        """Give the kernel the pages that have not been needed since the last call."""
        cdef Py_ssize_t end = self._populated
        while end > max(self._peak, <Py_ssize_t>KEPT_UNITS) and not self._own[end - 1]:
            end -= 1
        self._remove_pages(end, self._populated)
        self._populated, self._peak = end, 0

    def close(self):
        """Send no more. The mapping lasts as long as any array in it."""
        global _all_lent_bytes
        cdef Py_ssize_t unit, first = 1
        if self._is_closed:
            return
        self._is_closed = True
        for unit in range(1, self._populated + 1):
            if unit == self._populated or self._own[unit]:
                self._remove_pages(first, unit)
                first = unit + 1
        # A peer that was killed has left its pages, and one array now keeps them all.
        self._pinned_bytes = self._reach * UNIT_BYTES if self._lent_bytes else 0
        _all_lent_bytes += self._pinned_bytes

    cdef Py_ssize_t _allocate(self, int64_t size, uint8_t mark) noexcept:
        """Return the first unit of the lowest room, which is the likeliest to be cached; or 0."""
        cdef Py_ssize_t count = _units(size), first = 1, end = 1
        cdef uint8_t* free
        while end < first + count:
            if first + count > UNITS:
                return 0
            if not self._own[end]:
                end += 1
                continue
            free = <uint8_t*>memchr(self._own + end + 1, 0, UNITS - end - 1)
            if free == NULL:
                return 0
            first = end = free - self._own
        if end > self._populated:
            if not _populate(<char*>self._own, end) or not _populate(
                <char*>self._own + self._populated * UNIT_BYTES,
                (end - self._populated) * UNIT_BYTES,
            ):
                return 0
            self._populated = end
        self._peak = max(self._peak, end)
        _mark(self._own + first, size, mark)
        return first

    cdef char* _checked(self, uint32_t unit, int64_t size) except NULL:
        if not 0 < unit < UNITS or size > HALF_BYTES - unit * <int64_t>UNIT_BYTES:
            raise ProtocolError(f"{size} bytes at unit {unit} lie outside the shared memory")
        return <char*>self._peers + unit * <int64_t>UNIT_BYTES

    cdef void _remove_pages(self, Py_ssize_t first, Py_ssize_t end) noexcept:
        cdef int64_t page = getpagesize()
        cdef int64_t start = (first * UNIT_BYTES + page - 1) // page * page
        cdef int64_t stop = end * UNIT_BYTES // page * page
        if start < stop:
            madvise(self._own + start, stop - start, MADV_REMOVE)

    cdef void _copy_for_child(self) noexcept:
        cdef Py_ssize_t unit
        cdef int64_t start
        if self._for_child != NULL or not self._lent_bytes:
            return
        cdef void* copy = _private(NULL, 0)
        if copy == MAP_FAILED:
            return
        self._for_child = <char*>copy
        cdef char* half = self._for_child + (<char*>self._peers - self._base)
        memcpy(half, self._peers, self._reach)
        for unit in range(1, self._reach):
            if self._peers[unit]:
                start = unit * <int64_t>UNIT_BYTES
                memcpy(half + start, self._peers + start, UNIT_BYTES)


cdef bint _populate(char* start, int64_t size) noexcept:
    """Without this, a lack of memory would be a SIGBUS. Kernels before 5.14 cannot do it."""
    return madvise(start, size, MADV_POPULATE_WRITE) == 0 or errno == EINVAL


cdef void* _private(void* place, int flags) noexcept:
    flags |= MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE
    return mmap(place, 2 * HALF_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0)


# A child gets a private copy of the arrays that are lent, at the same addresses. It is made before
# the fork, since afterwards the parent may drop them at once.


def _before_fork():
    global _forks
    cdef Segment segment
    _forks += 1
    for segment in list(_segments):
        segment._copy_for_child()


def _after_fork_in_parent():
    global _forks
    cdef Segment segment
    _forks = max(_forks - 1, 0)
    for segment in () if _forks else list(_segments):
        if segment._for_child != NULL:
            munmap(segment._for_child, 2 * HALF_BYTES)
            segment._for_child = NULL


def _after_fork_in_child():
    global _forks
    cdef Segment segment
    cdef void* own
    _forks = 0
    for segment in list(_segments):
        segment._copy_for_child()
        if segment._for_child != NULL:
            own = move_mapping(segment._for_child, 2 * HALF_BYTES, segment._base)
        else:
            own = MAP_FAILED if segment._lent_bytes else _private(segment._base, MAP_FIXED)
        if own == MAP_FAILED:  # Better a crash in the child than a change in the parent.
            mprotect(segment._base, 2 * HALF_BYTES, PROT_NONE)
        segment._for_child, segment._is_closed = NULL, True
    _segments.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
