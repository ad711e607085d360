# The core's compiled side, for the public buffers. Python uses what _core.pyi lists.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from rbcore._primitives.lock cimport Lock
from rbcore._rows.checker cimport Checker
from rbcore._rows.schema cimport Rows, Schema
from rbcore._store.indexes cimport Indexes, RunDraw
from rbcore._store.ledger cimport Ledger
from rbcore._store.moment cimport Change, Moment
from rbcore._store.storage cimport BufferStorage


@cython.final
cdef class Core:
    cdef object __weakref__
    cdef Lock lock
    cdef readonly Checker checker  # its schema is set last, so the storage is open once it has one
    cdef Ledger ledger
    cdef BufferStorage storage
    cdef Indexes indexes  # None until windows or groups are drawn
    cdef Moment moment  # None unless a snapshot is being written
    cdef readonly object space, capacity_bytes
    cdef readonly tuple compress  # paths
    cdef public bint keeps_rows  # it is a queue's, whose writers wait for bytes instead
    cdef bint is_parents  # its files are those of the process that this one was forked from
    cdef bint repeats_parent  # it has a parent process's generator, and has yet to warn of that

    cdef int adopt(self, Schema schema) except -1
    cdef Rows read(self, data, priorities, streams, bint single)
    cpdef int64_t insert(
        self, Rows rows, int64_t owner, Py_ssize_t start, Py_ssize_t stop, bint wait=*
    ) except -1
    cpdef set_priorities(self, ids, priorities, bint wait=*)
    cpdef update(self, ids, columns, bint wait=*)
    cpdef delete(self, ids, bint wait=*)
    cpdef get(self, ids, int64_t most_bytes=*)
    cdef int tidy(self, int64_t written=*) except -1
    cdef int check_owner(self) except -1
    cdef int set_taken(self, ids, bint taken) except -1
    cdef int64_t count_held(self) except -1
    cdef int forget(self) except -1
    cdef Schema saved_schema(self, header)
    cdef int wait_for_room(self, Change change, int64_t rows) except -1
    cdef int wait_for_thaw(self) except -1
    cdef int pause(self) except -1
    cdef void drop_moment(self) noexcept
    cdef int warn_of_parent(self) except -1
    cdef int warn(self) except -1
    cdef int64_t fetch(self, const int64_t* slots, Rows batch, int64_t most_bytes) except -1
    cdef Rows fetch_steps(self, cnp.ndarray slots, int64_t most_bytes)

    # With `spend`, these two also do what `use_up` does, under the same hold of the lock.
    cdef tuple draw_rows(self, Py_ssize_t count, bint replace, bint spend, int64_t most_bytes=*)
    cdef tuple draw_runs(
        self,
        Py_ssize_t count,
        Py_ssize_t length,
        by,
        bint pad,
        bint replace,
        bint spend,
        most_rows=*,
        Py_ssize_t stride=*,
        Py_ssize_t burn_in=*,
        int64_t most_bytes=*,
    )
    cdef RunDraw plan(
        self, Py_ssize_t count, Py_ssize_t length, by, bint pad, bint replace, Py_ssize_t stride=*
    )
    cdef tuple fetch_runs(self, RunDraw runs, Py_ssize_t burn_in, int64_t most_bytes)


cdef Py_ssize_t as_size(str what, value) except -1
cdef Py_ssize_t as_burn_in(value) except -1
cdef cnp.ndarray weights_of(cnp.ndarray masses, Py_ssize_t count, double beta)


cdef inline cnp.ndarray empty(cnp.npy_intp count, int type_number):
    return cnp.PyArray_EMPTY(1, &count, type_number, 0)


cdef inline int64_t* integers(cnp.ndarray array) noexcept nogil:
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline double* doubles(cnp.ndarray array) noexcept nogil:
    return <double*>cnp.PyArray_DATA(array)
