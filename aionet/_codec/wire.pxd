# The numbers of the wire protocol; docs/reference/wire-protocol.md explains them.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

cdef extern from *:
    """
    #if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    #error "aionet needs a little-endian processor"
    #endif
    """

cdef enum:
    KIND_MESSAGE = 1
    KIND_ACK = 2
    KIND_SHARED_MESSAGE = 9

    SIZE_BYTES = 8
    # kind, layout slot, layout size, bulk size
    MESSAGE_HEADER_BYTES = 1 + 1 + 4 + 8
    ACK_BYTES = 1 + 8
    MAX_CONTROL_BYTES = 4096

    LAYOUT_SLOTS = 64
    NO_SLOT = 255
    MAX_CACHED_LAYOUT_BYTES = 4096

    # Arrays and byte strings of this size travel at the end of their frame.
    BULK_BYTES = 32768
    # Of the shared memory: what each side writes to, and the steps in which it is handed out.
    HALF_BYTES = 268435456
    UNIT_BYTES = 16384

    MAX_DEPTH = 64
    MAX_VALUES = 4194304
    MAX_DIMENSIONS = 64

cdef enum Tag:
    TAG_NONE = 0
    TAG_BOOL = 1
    TAG_INT = 2
    TAG_BIG_INT = 3
    TAG_FLOAT = 4
    TAG_COMPLEX = 5
    TAG_STR = 6
    TAG_BYTES = 7
    TAG_BYTEARRAY = 8
    TAG_KEY = 9
    TAG_LIST = 10
    TAG_TUPLE = 11
    TAG_DICT = 12
    TAG_ARRAY = 13
    TAG_SCALAR = 14
    TAG_TENSOR = 15
    TAG_NUMPY_STR = 16
    TAG_NUMPY_BYTES = 17


cdef inline int64_t load_int64(const char* source) noexcept nogil:
    cdef int64_t value = 0
    memcpy(&value, source, 8)
    return value


cdef inline uint32_t load_uint32(const char* source) noexcept nogil:
    cdef uint32_t value = 0
    memcpy(&value, source, 4)
    return value
