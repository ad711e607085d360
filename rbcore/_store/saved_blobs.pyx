"""Blobs into and out of snapshots. saved_blobs.pxd explains the form."""

cimport numpy as cnp
from libc.string cimport memcpy

from rbcore._rows.packing cimport Packing
from rbcore._rows.schema cimport FIXED, MOST_VALUE_BYTES, Piece
from rbcore._store.heap cimport Handle

import numpy as np

from rbcore._errors import require

cnp.import_array()

cdef enum:
    STEP_BYTES = 1048576  # under one hold of the lock


cdef Py_ssize_t plain_width(Blobs blobs, tuple parts):
    cdef Packing part
    cdef Py_ssize_t index, width = 0
    for part in parts:
        for index in range(part.count):
            width += blobs.schema.columns[part.spans[index].field].nbytes
    return width


cdef list variable_places(Blobs blobs, tuple parts):
    """Return the index of each variable field, and where its handle lies in a record."""
    cdef Packing part
    cdef Py_ssize_t index, offset = 0
    places = []
    for part in parts:
        for index in range(part.count):
            if blobs.schema.columns[part.spans[index].field].form != FIXED:
                places.append((part.spans[index].field, offset + part.spans[index].offset))
        offset += part.width
    return places


cdef int write_records(Blobs blobs, tuple parts, Moment moment, blocks, stream) except -1:
    step = max(1, STEP_BYTES // max(1, plain_width(blobs, parts)))
    for block in blocks:
        for start in range(0, len(block), step):
            records = np.ascontiguousarray(block[start : start + step])
            stream.write(moment.locked(unpacked, blobs, parts, records))
    return 0


def unpacked(Blobs blobs, tuple parts, cnp.ndarray records):
    cdef cnp.ndarray plain = np.empty((len(records), plain_width(blobs, parts)), np.uint8)
    cdef Py_ssize_t row, offset = 0, plain_offset = 0
    cdef Packing part
    for part in parts:
        for row in range(len(records)):
            blobs.unpack(
                part,
                <char*>cnp.PyArray_GETPTR1(records, row) + offset,
                <char*>cnp.PyArray_GETPTR1(plain, row) + plain_offset,
            )
        offset += part.width
        plain_offset += plain_width(blobs, (part,))
    return plain


def handles_in(Blobs blobs, tuple parts, cnp.ndarray records):
    """Return the variable fields' handles, row after row, and each one's field and bytes."""
    places = variable_places(blobs, parts)
    columns = [records[:, offset : offset + sizeof(Handle)] for _, offset in places]
    cdef cnp.ndarray handles = np.ascontiguousarray(np.hstack(columns)).reshape(-1, sizeof(Handle))
    cdef cnp.ndarray fields = np.tile(np.array([field for field, _ in places]), len(records))
    cdef cnp.ndarray sizes = np.empty(len(handles), np.int64)
    cdef Py_ssize_t index
    for index in range(len(handles)):
        (<int64_t*>cnp.PyArray_DATA(sizes))[index] = blobs.size_of(
            (<int64_t*>cnp.PyArray_DATA(fields))[index], (<Handle*>cnp.PyArray_DATA(handles))[index]
        )
    return handles, fields, sizes


def steps(sizes):
    """Yield slices of these values that have about `STEP_BYTES` each."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        stop = max(start + 1, np.searchsorted(ends, ends[start] - sizes[start] + STEP_BYTES))
        yield slice(start, stop)
        start = stop


cdef int64_t count_values(Blobs blobs, tuple parts, Moment moment, int64_t stored) except -1:
    blocks = moment.blocks("rows", stored, again=True)
    return sum([moment.locked(handles_in, blobs, parts, block)[2].sum() for block in blocks])


cdef int write_values(Blobs blobs, tuple parts, Moment moment, int64_t stored, stream) except -1:
    for block in moment.blocks("rows", stored):
        handles, fields, sizes = moment.locked(handles_in, blobs, parts, block)
        for some in steps(sizes):
            stream.write(moment.locked(values_of, blobs, handles[some], fields[some], sizes[some]))
    return 0


def values_of(Blobs blobs, cnp.ndarray handles, fields, sizes):
    cdef cnp.ndarray values = np.empty(sizes.sum(), np.uint8)
    cdef char* target = cnp.PyArray_BYTES(values)
    cdef Py_ssize_t index = 0, field, size
    for field, size in zip(fields.tolist(), sizes.tolist()):
        blobs.get(field, (<Handle*>cnp.PyArray_DATA(handles))[index], target)
        target += size
        index += 1
    return values


cdef int read_records(Blobs blobs, tuple parts, cnp.ndarray records, places, stream) except -1:
    """`places` gives arrays of indexes into `records`, in the order saved."""
    cdef Py_ssize_t row, place, offset, plain_offset, width = plain_width(blobs, parts)
    cdef cnp.ndarray plain
    cdef Packing part
    step = max(1, STEP_BYTES // max(1, width))
    for block in places:
        for start in range(0, len(block), step):
            some = block[start : start + step].tolist()
            plain, offset, plain_offset = stream.read(np.uint8, len(some), width), 0, 0
            for part in parts:
                for row, place in enumerate(some):
                    blobs.repack(
                        part,
                        <char*>cnp.PyArray_GETPTR1(plain, row) + plain_offset,
                        <char*>cnp.PyArray_GETPTR1(records, place) + offset,
                    )
                offset += part.width
                plain_offset += plain_width(blobs, (part,))
    return 0


cdef int read_values(Blobs blobs, tuple parts, cnp.ndarray records, sections, total) except -1:
    cdef Py_ssize_t index, field, size, slot, offset
    cdef cnp.ndarray values
    cdef char* source
    cdef Handle handle
    places = variable_places(blobs, parts)
    items = np.array([blobs.schema.columns[<Py_ssize_t>each[0]].item_bytes for each in places])
    for slots in sections.blocks(records[:1].nbytes):
        sizes = handles_in(blobs, parts, records[slots])[2]
        total -= int(sizes.sum())
        is_whole = not (sizes.reshape(len(slots), -1) % items).any()
        require(is_whole and sizes.max() <= MOST_VALUE_BYTES, "a value has an impossible size")
        require(total >= 0, "its values are longer than announced")
        for some in steps(sizes):
            values = sections.stream.read(np.uint8, int(sizes[some].sum()))
            source = cnp.PyArray_BYTES(values)
            for index, size in enumerate(sizes[some].tolist(), some.start):
                (field, offset), slot = places[index % len(places)], slots[index // len(places)]
                handle = blobs.put(field, Piece(size, source))
                blobs.heap.hold(handle, 1)
                memcpy(<char*>cnp.PyArray_GETPTR1(records, slot) + offset, &handle, sizeof(Handle))
                source += size
    require(total == 0, "its values are shorter than announced")
    return 0
