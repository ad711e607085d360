"""Finds zstd's functions."""


cdef int load(Zstd* zstd) except -1:
    (<void**>&zstd.createCCtx)[0] = find("createCCtx")
    (<void**>&zstd.freeCCtx)[0] = find("freeCCtx")
    (<void**>&zstd.createDCtx)[0] = find("createDCtx")
    (<void**>&zstd.freeDCtx)[0] = find("freeDCtx")
    (<void**>&zstd.createCDict)[0] = find("createCDict")
    (<void**>&zstd.freeCDict)[0] = find("freeCDict")
    (<void**>&zstd.compress_usingCDict)[0] = find("compress_usingCDict")
    (<void**>&zstd.decompress_usingDict)[0] = find("decompress_usingDict")
    return 0


cdef void* find(str name) except NULL:
    from zstandard.backend_cffi import ffi, lib

    return <void*><size_t>int(ffi.cast("uintptr_t", ffi.addressof(lib, f"ZSTD_{name}")))
