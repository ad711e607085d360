"""Turns MultiSlot text into one array of values and one of offsets for each slot."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree, PyMem_RawRealloc
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, memmove, memset

from training.sources.timesplit._numbers cimport Decimal, read_decimal, read_digits

cnp.import_array()

cdef enum:
    PIECE = 1 << 16  # bytes copied in at a time, which stay in the cache until they are parsed
    PADDING = 8  # digits are read eight bytes at a time
    UNCOUNTED = 4  # a byte-order mark and a carriage return are no part of a line's length
    LEAST_POWER = -80  # any mantissa gives a float32 of zero from here down
    GREATEST_POWER = 60  # and, unless it is zero, overflows from here up
    EXACT_POWER = 22  # the greatest power of ten that a double holds exactly

cdef enum Fault:
    NO_FAULT
    NO_MEMORY
    LONG_LINE
    NO_COUNT
    BAD_COUNT
    NO_VALUE
    BAD_ID
    LARGE_ID
    BAD_FLOAT
    LARGE_FLOAT
    TRAILING

cdef dict CAUSES = {
    LONG_LINE: "the line is longer than the limit of {limit:,} bytes. Check its line endings",
    NO_COUNT: "the line ends before this slot. Every line needs every slot, in order",
    BAD_COUNT: "{token} is not a count of 1 or more. Check the counts before it, "
    "and write an absent slot as '1 0'",
    NO_VALUE: "the line ends before the slot has as many values as its count. "
    "The line is cut, or a count is wrong",
    BAD_ID: "{token} is not an id of digits only. Check the slot's dtype, and the counts before it",
    LARGE_ID: "the id {token} does not fit in 64 bits. Hash ids to less than 2**64",
    BAD_FLOAT: "{token} is not a finite decimal number. Write it like 0.25 or -1e-3",
    LARGE_FLOAT: "{token} is too large for a float32. Scale it to less than 3.4e38",
    TRAILING: "the line goes on with {token} after its last slot. "
    "A count is wrong, a slot is not declared, or lines end in a bare CR",
}

cdef double POWERS[GREATEST_POWER - LEAST_POWER + 1]
POWERS[:] = [float(f"1e{power}") for power in range(LEAST_POWER, GREATEST_POWER + 1)]


class SlotFormatError(ValueError):
    """A line is not in MultiSlot form. Lines count from 1, blank ones included."""

    def __init__(self, line, slot, cause):
        super().__init__(line, slot, cause)
        self.line, self.slot, self.cause = line, slot, cause

    def __str__(self):
        slot = "" if self.slot is None else f", slot {self.slot!r}"
        return f"line {self.line}{slot}: {self.cause}."


cdef struct Column:
    void *values
    Py_ssize_t size
    Py_ssize_t capacity
    # NULL while each row has one value. Most slots stay so, and sharing one array of offsets
    # among them halves the memory.
    int64_t *offsets
    Py_ssize_t offsets_capacity
    Py_ssize_t last_size  # at the last `take`, which is the best guess at the next
    bint is_float


cdef inline bint is_gap(char byte) noexcept nogil:
    return byte == c' ' or byte == c'\t' or byte == c'\r'


cdef inline bint ends_token(char byte) noexcept nogil:
    return byte == c' ' or byte == c'\n' or is_gap(byte)


cdef inline const char *skip_gaps(const char *at) noexcept nogil:
    while <unsigned char>at[0] <= c' ' and is_gap(at[0]):
        at += 1
    return at


cdef inline const char *next_token(const char *end) noexcept nogil:
    """Step from a token's end to the next token or the newline. NULL: the token goes on."""
    if end[0] == c' ':
        return skip_gaps(end + 1)
    return skip_gaps(end) if ends_token(end[0]) else NULL


cdef inline Fault read_id(const char **at, uint64_t *out) noexcept nogil:
    cdef uint64_t value = 0
    cdef bint overflow = False
    cdef const char *end = read_digits(at[0], &value, &overflow)
    if end == at[0]:
        return NO_VALUE if end[0] == c'\n' else BAD_ID
    end = next_token(end)
    if end == NULL:
        return BAD_ID
    if overflow:
        return LARGE_ID
    out[0], at[0] = value, end
    return NO_FAULT


cdef inline Fault read_count(const char **at, uint64_t *count) noexcept nogil:
    cdef const char *start = at[0]
    if c'1' <= start[0] <= c'9' and start[1] == c' ':
        count[0], at[0] = start[0] - c'0', skip_gaps(start + 2)
        return NO_FAULT
    if read_id(at, count) == NO_FAULT and count[0] > 0:
        return NO_FAULT
    at[0] = start
    return NO_COUNT if start[0] == c'\n' else BAD_COUNT


cdef inline Fault read_float(const char **at, float *out) noexcept nogil:
    cdef Decimal number
    cdef bint negative = at[0][0] == c'-'
    cdef const char *start = at[0] + (negative | (at[0][0] == c'+'))
    cdef const char *end = read_decimal(start, &number)
    if end == NULL:
        return NO_VALUE if at[0][0] == c'\n' else BAD_FLOAT
    cdef const char *following = next_token(end)
    if following == NULL:
        return BAD_FLOAT
    cdef int64_t power = min(max(number.exponent, LEAST_POWER), GREATEST_POWER)
    cdef double estimate = <double>number.mantissa * POWERS[power - LEAST_POWER]
    # The estimate is off by a few parts in 1e16, which matters only halfway between two floats.
    cdef float value = <float>(estimate * (1 - 2e-15))
    if value != <float>(estimate * (1 + 2e-15)):
        value = <float>nearest_double(number, start, end)
    if value == INFINITY:
        return LARGE_FLOAT
    out[0], at[0] = value * (1 - 2 * negative), following
    return NO_FAULT


cdef double nearest_double(Decimal number, const char *start, const char *end) noexcept nogil:
    if number.mantissa <= 1ULL << 53 and -EXACT_POWER <= number.exponent <= EXACT_POWER:
        # Both operands are exact, so the one rounding is right.
        if number.exponent < 0:
            return <double>number.mantissa / POWERS[-number.exponent - LEAST_POWER]
        return <double>number.mantissa * POWERS[number.exponent - LEAST_POWER]
    with gil:  # about one long number in ten million; C's strtod would follow the locale
        try:
            return float(start[:end - start])
        except MemoryError:
            return INFINITY


cdef inline bint resize(void **memory, Py_ssize_t size) noexcept nogil:
    cdef void *moved = PyMem_RawRealloc(memory[0], size)
    if moved != NULL:
        memory[0] = moved
    return moved != NULL


cdef bint grow(Column *column, Py_ssize_t needed) noexcept nogil:
    cdef Py_ssize_t capacity = max(2 * needed, column.last_size + column.last_size // 8)
    if not resize(&column.values, capacity * (4 if column.is_float else 8)):
        return False
    column.capacity = capacity
    return True


cdef bint grow_offsets(Column *column, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t row, capacity = 2 * rows + 2
    if not resize(<void **>&column.offsets, capacity * 8):
        return False
    if column.offsets_capacity == 0:
        for row in range(rows):
            column.offsets[row] = row
    column.offsets_capacity = capacity
    return True


cdef inline Fault read_slot(
    const char **at, const char *newline, Column *column, Py_ssize_t rows
) noexcept nogil:
    """Read one slot of the line that brings the rows to `rows`."""
    cdef uint64_t count = 0
    cdef Fault fault = read_count(at, &count)
    if fault:
        return fault
    # A false count must not size the memory: the line ends before this many values.
    count = min(count, <uint64_t>(newline - at[0]) + 1)
    cdef Py_ssize_t index, needed = column.size + <Py_ssize_t>count
    if needed > column.capacity and not grow(column, needed):
        return NO_MEMORY
    for index in range(column.size, needed):
        if column.is_float:
            fault = read_float(at, <float *>column.values + index)
        else:
            fault = read_id(at, <uint64_t *>column.values + index)
        if fault:
            return fault
    column.size = needed
    if needed != rows:
        if rows >= column.offsets_capacity and not grow_offsets(column, rows):
            return NO_MEMORY
        column.offsets[rows] = needed
    return NO_FAULT


@cython.final
cdef class _Allocation:
    cdef void *memory

    def __dealloc__(self):
        PyMem_RawFree(self.memory)


cdef hand_over(void **memory, cnp.npy_intp size, int dtype):
    """Return an array that owns the memory, less its spare end."""
    cdef _Allocation owner = _Allocation()
    if not resize(memory, size * (4 if dtype == cnp.NPY_FLOAT32 else 8)):
        raise MemoryError
    owner.memory, memory[0] = memory[0], NULL
    array = cnp.PyArray_SimpleNewFromData(1, &size, dtype, owner.memory)
    cnp.set_array_base(array, owner)
    return array


@cython.final
cdef class LineScanner:
    cdef tuple names
    cdef Column *columns
    cdef Py_ssize_t slots, limit
    cdef readonly Py_ssize_t rows
    # The start of a line whose end has not come yet, and then the piece being parsed.
    cdef char *text
    cdef Py_ssize_t text_size, text_capacity
    cdef Py_ssize_t line
    cdef bint busy
    cdef Fault fault
    cdef Py_ssize_t faulty_slot
    cdef const char *faulty_token

    def __cinit__(self, tuple names, tuple is_float, Py_ssize_t limit):
        self.columns = <Column *>PyMem_RawCalloc(len(names), sizeof(Column))
        if self.columns == NULL:
            raise MemoryError
        self.names, self.slots, self.limit = names, len(names), limit
        self.line, self.faulty_slot = 1, -1
        for slot, flag in zip(range(self.slots), is_float, strict=True):
            self.columns[<Py_ssize_t>slot].is_float = flag

    def __dealloc__(self):
        cdef Py_ssize_t slot
        for slot in range(self.slots):
            PyMem_RawFree(self.columns[slot].values)
            PyMem_RawFree(self.columns[slot].offsets)
        PyMem_RawFree(self.columns)
        PyMem_RawFree(self.text)

    def feed(self, const unsigned char[::1] data not None):
        cdef Py_ssize_t size, start = 0
        self.check()
        self.busy = True
        with nogil:
            while start < data.shape[0] and not self.fault:
                size = min(data.shape[0] - start, PIECE)
                self.fault = self.read_piece(&data[start], size)
                start += size
        self.busy = False
        self.check()

    def take(self):
        """Return each slot's values and offsets, and forget them."""
        self.check()
        self.fault = NO_MEMORY  # stays if an allocation fails with some columns already taken
        steps = cnp.PyArray_Arange(0, self.rows + 1, 1, cnp.NPY_INT64)
        taken = [self.take_column(self.columns + slot, steps) for slot in range(self.slots)]
        self.rows, self.fault = 0, NO_FAULT
        return taken

    cdef tuple take_column(self, Column *column, offsets):
        dtype = cnp.NPY_FLOAT32 if column.is_float else cnp.NPY_UINT64
        values = hand_over(&column.values, column.size, dtype)
        if column.offsets != NULL:
            offsets = hand_over(<void **>&column.offsets, self.rows + 1, cnp.NPY_INT64)
        column.last_size = column.size
        column.size = column.capacity = column.offsets_capacity = 0
        return values, offsets

    cdef int check(self) except -1:
        if self.busy:
            raise RuntimeError("the parser is in use in another thread")
        if self.fault == NO_MEMORY:
            raise MemoryError(f"no memory is left for line {self.line}")
        if self.fault:
            slot = self.names[self.faulty_slot] if self.faulty_slot >= 0 else None
            cause = CAUSES[self.fault].format(token=self.quote_token(), limit=self.limit)
            raise SlotFormatError(self.line, slot, cause)
        return 0

    cdef str quote_token(self):
        cdef Py_ssize_t size = 0
        if self.faulty_token == NULL:
            return ""
        while size < 40 and not ends_token(self.faulty_token[size]):
            size += 1
        quoted = repr(self.faulty_token[:size].decode("utf-8", "replace"))
        return quoted if ends_token(self.faulty_token[size]) else quoted + "..."

    cdef Fault read_piece(self, const unsigned char *piece, Py_ssize_t size) noexcept nogil:
        cdef Py_ssize_t needed = self.text_size + size + PADDING
        if needed > self.text_capacity:
            if not resize(<void **>&self.text, needed):
                return NO_MEMORY
            self.text_capacity = needed
        cdef char *end = self.text + self.text_size + size
        memcpy(end - size, piece, size)
        memset(end, 0, PADDING)

        cdef Fault fault
        cdef const char *start = self.text
        cdef const char *newline = <char *>memchr(end - size, c'\n', size)
        while newline != NULL:
            fault = self.read_line(start, newline)
            if fault:
                return fault
            self.line += 1
            start = newline + 1
            newline = <char *>memchr(start, c'\n', end - start)
        self.text_size = end - start
        if start != self.text:
            memmove(self.text, start, self.text_size)
        return LONG_LINE if self.text_size - UNCOUNTED > self.limit else NO_FAULT

    cdef Fault read_line(self, const char *at, const char *newline) noexcept nogil:
        if self.line == 1 and memcmp(at, b"\xef\xbb\xbf", 3) == 0:
            at += 3
        if newline - at > self.limit and newline - at - ((newline - 1)[0] == c'\r') > self.limit:
            return LONG_LINE
        at = skip_gaps(at)
        if at == newline:
            return NO_FAULT

        cdef Fault fault
        cdef Column *columns = self.columns
        cdef Py_ssize_t slot, slots = self.slots, rows = self.rows + 1
        for slot in range(slots):
            fault = read_slot(&at, newline, columns + slot, rows)
            if fault:
                self.faulty_slot, self.faulty_token = slot, at
                return fault
        if at != newline:
            self.faulty_token = at
            return TRAILING
        self.rows = rows
        return NO_FAULT
