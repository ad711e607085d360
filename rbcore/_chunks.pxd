from rbcore._packing cimport Layout
from rbcore._schema cimport Rows


cdef Rows read_chunk(Layout layout, chunk, double priority_limit)
