"""A buffer's lock. Before Python 3.13, Cython's own reads the clock, which is a tenth of an add."""

cimport cython


@cython.final
cdef class Lock:
    def __cinit__(self):
        pthread_mutex_init(&self.mutex, NULL)

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback):
        self.release()
