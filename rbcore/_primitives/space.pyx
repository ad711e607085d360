"""Where a buffer's rows lie: in memory, or in scratch files that have no name."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int64_t
from posix.mman cimport *

import math
import os
import tempfile

import numpy as np

from rbcore._primitives.memory import allocate

cnp.import_array()


@cython.final
cdef class _Mapping:
    """Unlike Python's own, it keeps no descriptor open."""

    cdef void* start
    cdef size_t size

    def __dealloc__(self):
        if self.start != NULL:
            munmap(self.start, self.size)


cdef cnp.ndarray _mapped(int descriptor, int flags, cnp.npy_intp size):
    cdef _Mapping mapping = _Mapping()
    cdef void* start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | flags, descriptor, 0)
    if start == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    mapping.start, mapping.size = start, size
    # Reading ahead of a random row would only push others out of the cache.
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        madvise(start, size, MADV_RANDOM)
    elif descriptor >= 0:
        madvise(start, size, MADV_HUGEPAGE)
    array = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, start)
    cnp.set_array_base(array, mapping)
    return array


cdef cnp.ndarray _scratch_file(folder, size):
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        return _mapped(file.fileno(), 0, size)


class Space:
    """`folder` is a buffer's `storage_dir`. Raises `OSError` unless files can be made there."""

    def __init__(self, folder):
        self.folder = None if folder is None else os.path.abspath(os.fsdecode(folder))
        self.process = os.getpid()
        if folder is not None:
            self._check_folder()

    def allocate(self, shape, *, sparse=False):
        """Return bytes that are zero. `sparse` says that most will never be touched."""
        size = math.prod(shape)
        if self.folder is None or not size:
            return allocate(shape, np.uint8, sparse=sparse)
        # A hole in a file would be a SIGBUS on a full disk, so those stay in memory.
        array = _mapped(-1, MAP_ANONYMOUS | MAP_NORESERVE, size) if sparse else self._in_file(size)
        return array.reshape(shape)

    def _check_folder(self):
        try:
            _scratch_file(self.folder, 1)
        except OSError as error:
            fault = f"{error.strerror}. Name a folder that you may write to, and that has room."
            if isinstance(error, FileNotFoundError):
                fault = "there is no such folder. Create it first."
            raise OSError(error.errno, f"cannot use storage_dir {self.folder!r}: {fault}") from None

    def _in_file(self, size):
        try:
            return _scratch_file(self.folder, size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot set {size:,} bytes aside in storage_dir {self.folder!r}: {error.strerror}. "
                "Name a folder that exists and has room. Nothing was changed.",
            ) from None
