# zstd's own functions, as the `zstandard` package has them. Its Python calls would give up the GIL
# for each value, and a busy thread would then keep it for milliseconds.
cdef struct Zstd:
    void* (*createCCtx)() noexcept nogil
    size_t (*freeCCtx)(void*) noexcept nogil
    void* (*createDCtx)() noexcept nogil
    size_t (*freeDCtx)(void*) noexcept nogil
    void* (*createCDict)(const void*, size_t, int) noexcept nogil
    size_t (*freeCDict)(void*) noexcept nogil
    size_t (*compress_usingCDict)(void*, void*, size_t, const void*, size_t, void*) noexcept nogil
    size_t (*decompress_usingDict)(
        void*, void*, size_t, const void*, size_t, const void*, size_t
    ) noexcept nogil


cdef int load(Zstd* zstd) except -1
