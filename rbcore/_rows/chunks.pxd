from rbcore._rows.packing cimport Layout
from rbcore._rows.schema cimport Rows


cdef Rows read_chunk(Layout layout, chunk, double priority_limit)
