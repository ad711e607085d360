"""Variable and compressed fields, between rows and the heap. blobs.pxd explains each call."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.string cimport memcmp, memcpy, memset

from rbcore._primitives.kernels cimport LARGE_COPY, prefetch
from rbcore._primitives.keymap cimport ABSENT, KeyMap
from rbcore._primitives.zstd cimport load
from rbcore._rows.packing cimport Recycler, Span
from rbcore._rows.schema cimport ARRAY, FIXED, TEXT, Column, next_obs_index, obs_index
from rbcore._store.heap cimport bytes_of

import numpy as np

from rbcore._rows.fields import export_schema
from rbcore._rows.ragged import Ragged

cnp.import_array()

cdef enum:
    # This level leaves literals as they are, which spares each value a Huffman table.
    LEVEL = -1
    PREFETCHED_BYTES = 512
    REFERENCE_USES = 1024
    MOST_REFERENCE_BYTES = 1048576
    # A compressed blob starts with the size of its value.
    PREFIX_BYTES = 4
    LEAST_COMPRESSED = 32

cdef Handle EMPTY = Handle(0, 0, 0, 0)


cdef inline Handle handle_at(const char* place) noexcept nogil:
    cdef Handle handle = EMPTY
    memcpy(&handle, place, sizeof(Handle))
    return handle


cdef inline Handle* handle_in(Rows stowed, Py_ssize_t field, Py_ssize_t index) noexcept nogil:
    return <Handle*>stowed.cells[field].data + index


cdef inline Piece value_in(Rows rows, Py_ssize_t field, Py_ssize_t index) noexcept nogil:
    cdef char* place = rows.cells[field].data + index * rows.cells[field].stride
    if rows.schema.columns[field].form == FIXED:
        return Piece(rows.schema.columns[field].nbytes, place)
    return (<Piece*>place)[0]


@cython.final
cdef class Blobs:
    """`compressed` has the paths of the fields to compress."""

    def __init__(self, Schema schema, compressed, space):
        cdef Py_ssize_t index
        paths = [field.path for field in schema.fields]
        self.schema, self.heap = schema, Heap(space)
        self.fields = <Treatment*>PyMem_Calloc(len(paths), sizeof(Treatment))
        if self.fields == NULL:
            raise MemoryError
        for index, field in enumerate(schema.fields):
            self.fields[index].is_compressed = field.path in compressed
            self.fields[index].is_blob = field.path in compressed or field.is_variable
            self.fields[index].obs = paths.index(schema.kind.declared_as(field))
            if self.fields[index].obs != index:
                self.fields[self.fields[index].obs].next_obs = index
                self.fields[index].is_frame = self.fields[self.fields[index].obs].is_frame = True
        self.field_count = len(paths)
        handle = {"dtype": np.dtype(np.uint32), "shape": (4,), "text": ""}
        stored = [
            field._replace(**handle) if field.path in compressed or field.is_variable else field
            for field in schema.given_order
        ]
        self.stored = Schema(schema.kind_name, export_schema(stored), schema.inferred)
        self.recyclers = [Recycler() for _ in paths]
        self.scratch = np.empty(schema.row_bytes if schema.has_episodes else 0, np.uint8)
        if compressed:
            load(&self.zstd)
            self.compressor, self.decompressor = self.zstd.createCCtx(), self.zstd.createDCtx()
            if self.compressor == NULL or self.decompressor == NULL:
                raise MemoryError

    def __dealloc__(self):
        cdef Py_ssize_t index = 0
        if self.zstd.decompress_usingDict != NULL:
            self.zstd.freeCCtx(self.compressor)
            self.zstd.freeDCtx(self.decompressor)
            for index in range(self.field_count):
                self.zstd.freeCDict(self.fields[index].dictionary)
        PyMem_Free(self.fields)

    # One value.

    cdef Handle put(self, Py_ssize_t field, Piece value) except * nogil:
        cdef Treatment* own = &self.fields[self.fields[field].obs]
        cdef uint32_t prefix = value.size
        cdef size_t size, room
        if not value.size:
            return EMPTY
        cdef char* target = self.heap.reserve(value.size)
        if own.is_compressed and value.size >= LEAST_COMPRESSED:
            if own.uses_left <= 0:
                with gil:
                    self.renew(own, value)
            own.uses_left -= 1
            room = value.size - PREFIX_BYTES - 1
            size = self.zstd.compress_usingCDict(
                self.compressor, target + PREFIX_BYTES, room, value.data, value.size, own.dictionary
            )
            if size <= room:  # Errors, such as that it would not shrink, are huge numbers.
                memcpy(target, &prefix, PREFIX_BYTES)
                return self.heap.commit(PREFIX_BYTES + size, own.reference)
        memcpy(target, value.data, value.size)
        return self.heap.commit(value.size, 0)

    cdef int renew(self, Treatment* field, Piece value) except -1:
        cdef int64_t size = min(value.size, <int64_t>MOST_REFERENCE_BYTES)
        cdef uint32_t number = self.heap.add_reference(value.data, size)
        cdef char* data = self.heap.blocks[number].data
        data[3] &= 0x7F  # or zstd could take it for one of its trained dictionaries
        cdef void* dictionary = self.zstd.createCDict(data, size, LEVEL)
        if dictionary == NULL:
            self.heap.drop_reference(number)
            raise MemoryError("cannot allocate what compression needs")
        self.zstd.freeCDict(field.dictionary)
        self.heap.drop_reference(field.reference)
        field.reference, field.dictionary, field.uses_left = number, dictionary, REFERENCE_USES
        return 0

    cdef inline int64_t size_of(self, Py_ssize_t field, Handle handle) noexcept nogil:
        cdef uint32_t size = handle.size
        if self.schema.columns[field].form == FIXED:
            return self.schema.columns[field].nbytes
        if handle.reference:
            memcpy(&size, bytes_of(self.heap, handle), PREFIX_BYTES)
        return size

    cdef void get(self, Py_ssize_t field, Handle handle, char* target) noexcept nogil:
        if handle.reference:
            self.zstd.decompress_usingDict(
                self.decompressor,
                target,
                self.size_of(field, handle),
                bytes_of(self.heap, handle) + PREFIX_BYTES,
                handle.size - PREFIX_BYTES,
                self.heap.blocks[handle.reference].data,
                self.heap.blocks[handle.reference].size,
            )
        elif handle.block:
            memcpy(target, bytes_of(self.heap, handle), handle.size)
        else:
            memset(target, 0, self.size_of(field, handle))

    # Rows on their way in.

    cdef Rows stow(self, Rows rows, Py_ssize_t start, Py_ssize_t stop):
        cdef Rows stowed = self.stored.new_rows(rows.count)
        cdef Py_ssize_t field, row, low, high
        cdef cnp.npy_intp size
        stowed.arrays.append(rows)
        stowed.priorities, stowed.links = rows.priorities, rows.links
        stowed.streams, stowed.stream_step = rows.streams, rows.stream_step
        for field in range(self.field_count):
            if not self.fields[field].is_blob or rows.cells[field].data == NULL:
                stowed.cells[field].data = rows.cells[field].data
                stowed.cells[field].stride = rows.cells[field].stride
                continue
            low, high = start, stop
            if self.fields[field].is_frame and rows.links:
                low = high = obs_index(rows, start)
                for row in range(start, stop):
                    low = min(low, obs_index(rows, row), next_obs_index(rows, row))
                    high = max(high, obs_index(rows, row) + 1, next_obs_index(rows, row) + 1)
            size = (high - low) * sizeof(Handle)
            handles = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
            stowed.arrays.append(handles)
            stowed.cells[field].data = cnp.PyArray_BYTES(handles) - low * sizeof(Handle)
            if self.fields[field].is_frame:
                continue
            if stop - start < 64:
                put_column(self, rows, stowed, field, start, stop)
            else:
                with nogil:
                    put_column(self, rows, stowed, field, start, stop)
        return stowed

    cdef int stow_frames(
        self, Rows rows, Rows stowed, Py_ssize_t row, Py_ssize_t earlier, Packing obs,
        const char* last,
    ) except -1 nogil:
        """Equal frames get one handle, so the storage can tell that a step follows on."""
        cdef Py_ssize_t index, field, following, here = obs_index(rows, row)
        cdef char* scratch = cnp.PyArray_BYTES(self.scratch)
        cdef const char* known
        cdef Handle handle = EMPTY
        cdef Piece value
        for index in range(obs.count):
            field = obs.spans[index].field
            if not self.fields[field].is_blob:
                continue
            following, value, known = self.fields[field].next_obs, value_in(rows, field, here), NULL
            if earlier >= 0:
                handle = handle_in(stowed, following, next_obs_index(rows, earlier))[0]
                known = value_in(rows, following, next_obs_index(rows, earlier)).data
            elif last != NULL:
                handle, known = handle_at(last + obs.spans[index].offset), scratch
                self.get(field, handle, scratch)
            if known == NULL or (known != value.data and memcmp(known, value.data, value.size)):
                handle = self.put(field, value)
            handle_in(stowed, field, here)[0] = handle
            handle = self.put(following, value_in(rows, following, next_obs_index(rows, row)))
            handle_in(stowed, following, next_obs_index(rows, row))[0] = handle
        return 0

    # Batches on their way out.

    cdef int64_t fill(self, Rows batch, int64_t most_bytes) except -1:
        cdef Py_ssize_t field, index
        cdef int64_t total = 0
        cdef cnp.ndarray handles
        for field in range(self.field_count):
            if self.schema.columns[field].form != FIXED:
                handles = batch.arrays[field]
                for index in range(cnp.PyArray_SIZE(handles) // 4):
                    total += self.size_of(field, (<Handle*>cnp.PyArray_DATA(handles))[index])
        if total > most_bytes:
            raise OverflowError(total)
        seen = KeyMap()
        for field in range(self.field_count):
            if self.schema.columns[field].form != FIXED:
                batch.arrays[field] = self.variable_column(field, batch.arrays[field])
            elif self.fields[field].is_blob:
                batch.arrays[field] = self.fixed_column(field, batch.arrays[field], seen)
        return total

    cdef object fixed_column(self, Py_ssize_t field, cnp.ndarray handles, object seen):
        cdef Column* column = &self.schema.columns[field]
        cdef Py_ssize_t index, count = cnp.PyArray_SIZE(handles) // 4
        cdef cnp.npy_intp size = count * column.nbytes
        cdef cnp.ndarray array = (<Recycler>self.recyclers[field]).take(cnp.NPY_UINT8, 1, &size, size)
        cdef const Handle* handle = <Handle*>cnp.PyArray_DATA(handles)
        cdef KeyMap places = seen  # Stacks have most of their frames in common.
        cdef char* target = cnp.PyArray_BYTES(array)
        cdef int64_t place
        with nogil:
            for index in range(count):
                place = places.get(handle.block, handle.offset) if handle.reference else ABSENT
                if place != ABSENT:
                    memcpy(target, <char*>place, column.nbytes)
                else:
                    self.get(field, handle[0], target)
                    if handle.reference:
                        places.put(handle.block, handle.offset, <int64_t>target)
                handle += 1
                target += column.nbytes
        own = self.schema.fields[field]
        return array.view(own.dtype).reshape(np.shape(handles)[: handles.ndim - 1] + own.shape)

    cdef object variable_column(self, Py_ssize_t field, cnp.ndarray handles):
        cdef Column* column = &self.schema.columns[field]
        cdef cnp.npy_intp index, size, count = cnp.PyArray_SIZE(handles) // 4, edges = count + 1
        cdef const Handle* handle = <Handle*>cnp.PyArray_DATA(handles)
        cdef cnp.ndarray offset_array = cnp.PyArray_EMPTY(1, &edges, cnp.NPY_INT64, 0)
        cdef int64_t* offsets = <int64_t*>cnp.PyArray_DATA(offset_array)
        offsets[0] = 0
        for index in range(count):
            offsets[index + 1] = offsets[index] + self.size_of(field, handle[index])
        # Rounded up, so that batches of about one size use the same memory again.
        size = 1
        while 8 * size <= offsets[count]:
            size *= 2
        size *= (offsets[count] + size - 1) // size
        cdef cnp.ndarray array = (<Recycler>self.recyclers[field]).take(cnp.NPY_UINT8, 1, &size, size)
        cdef char* data = cnp.PyArray_BYTES(array)
        if size < LARGE_COPY:
            get_column(self, field, handle, count, data, offsets)
        else:
            with nogil:
                get_column(self, field, handle, count, data, offsets)
        if column.form != ARRAY:
            return [
                as_object(data + offsets[index], offsets[index + 1] - offsets[index], column.form)
                for index in range(count)
            ]
        own = self.schema.fields[field]
        values = array[: offsets[count]].view(own.dtype).reshape(-1, *own.shape[1:])
        for index in range(edges):
            offsets[index] //= column.item_bytes
        return Ragged(values, offset_array)

    # Records.

    cdef void hold(self, Packing packing, const char* record, int change) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(packing.count):
            if self.fields[packing.spans[index].field].is_blob:
                self.heap.hold(handle_at(record + packing.spans[index].offset), change)

    cdef void release(self, Packing packing, char* record) noexcept nogil:
        self.hold(packing, record, -1)
        self.blank(packing, record)

    cdef void blank(self, Packing packing, char* record) noexcept nogil:
        cdef Py_ssize_t index
        for index in range(packing.count):
            if self.fields[packing.spans[index].field].is_blob:
                memset(record + packing.spans[index].offset, 0, sizeof(Handle))

    cdef int64_t gather_strays(self, Packing packing, char* record) except -1:
        cdef Py_ssize_t index
        cdef int64_t size = 0
        cdef Handle old, new
        cdef Heap heap = self.heap
        for index in range(packing.count):
            if not self.fields[packing.spans[index].field].is_blob:
                continue
            old = handle_at(record + packing.spans[index].offset)
            size += old.size
            if old.block == heap.current:
                continue
            if 2 * heap.blocks[old.block].held < heap.blocks[old.block].used:
                memcpy(heap.reserve(old.size), bytes_of(heap, old), old.size)
                new = heap.commit(old.size, old.reference)
                heap.hold(new, 1)
                heap.hold(old, -1)
                memcpy(record + packing.spans[index].offset, &new, sizeof(Handle))
        return size

    cdef int clear(self) except -1:
        cdef Py_ssize_t field
        self.heap.drop_all()
        for field in range(self.field_count):
            self.fields[field].reference = self.fields[field].uses_left = 0
        return 0

    cdef void unpack(self, Packing stored, const char* record, char* plain) noexcept nogil:
        cdef Py_ssize_t index
        cdef const Span* span
        cdef int64_t size
        for index in range(stored.count):
            span = &stored.spans[index]
            if not self.fields[span.field].is_blob:
                memcpy(plain, record + span.offset, span.nbytes)
            elif self.schema.columns[span.field].form == FIXED:
                self.get(span.field, handle_at(record + span.offset), plain)
            else:
                size = self.size_of(span.field, handle_at(record + span.offset))
                memcpy(plain, &size, sizeof(size))
            plain += self.schema.columns[span.field].nbytes

    cdef int repack(self, Packing stored, const char* plain, char* record) except -1 nogil:
        """A variable field gets an empty handle, whose `size` says how many bytes are to come."""
        cdef Py_ssize_t index
        cdef const Span* span
        cdef Handle handle
        cdef int64_t size = 0
        for index in range(stored.count):
            span = &stored.spans[index]
            if not self.fields[span.field].is_blob:
                memcpy(record + span.offset, plain, span.nbytes)
            else:
                if self.schema.columns[span.field].form == FIXED:
                    size = self.schema.columns[span.field].nbytes
                    handle = self.put(span.field, Piece(size, <char*>plain))
                    self.heap.hold(handle, 1)
                else:
                    memcpy(&size, plain, sizeof(size))
                    handle = Handle(0, 0, size if 0 <= size < 0xFFFFFFFFu else 0xFFFFFFFFu, 0)
                memcpy(record + span.offset, &handle, sizeof(Handle))
            plain += self.schema.columns[span.field].nbytes
        return 0


cdef int put_column(
    Blobs blobs, Rows rows, Rows stowed, Py_ssize_t field, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    cdef Py_ssize_t row
    for row in range(start, stop):
        handle_in(stowed, field, row)[0] = blobs.put(field, value_in(rows, field, row))
    return 0


cdef void get_column(
    Blobs blobs, Py_ssize_t field, const Handle* handles, Py_ssize_t count, char* data,
    const int64_t* offsets,
) noexcept nogil:
    cdef Py_ssize_t index, line
    for index in range(count):
        if index + 1 < count:  # The processor cannot guess where the next one lies.
            for line in range(0, min(<Py_ssize_t>handles[index + 1].size, PREFETCHED_BYTES), 64):
                prefetch(bytes_of(blobs.heap, handles[index + 1]) + line)
        blobs.get(field, handles[index], data + offsets[index])


cdef inline object as_object(const char* data, int64_t size, int form):
    if form == TEXT:  # Only a client that breaks the protocol sends what is not UTF-8.
        return PyUnicode_DecodeUTF8(data, size, "replace")
    return PyBytes_FromStringAndSize(data, size)
