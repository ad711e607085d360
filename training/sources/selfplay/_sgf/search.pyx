"""Parses the search statistics P, V and R. Every scan stops at the NUL that ends a bytes object."""

import numpy as np

from training.sources.selfplay._sgf.properties import RecordError, shown

from cpython.conversion cimport PyOS_string_to_double
from libc.math cimport NAN, fabs
from libc.stdint cimport int16_t, int64_t

# The sum of a row must still fit a float32.
cdef double LARGEST = 1e30


cdef inline bint is_digit(char byte) noexcept:
    return c'0' <= byte <= c'9'


cdef inline const char* skip_blanks(const char* at) noexcept:
    while at[0] == c' ' or c'\t' <= at[0] <= c'\r':
        at += 1
    return at


cdef const char* read_number(const char* start, double* number) except NULL:
    """Returns where the number and the blanks after it end. With no number there, it is NaN."""
    start = skip_blanks(start)
    cdef const char* at = start
    cdef char* stop
    cdef int64_t whole = 0
    while is_digit(at[0]) and at - start < 15:
        whole = whole * 10 + (at[0] - c'0')
        at += 1
    if at > start and not (is_digit(at[0]) or at[0] in b".eE"):
        number[0] = whole
        return skip_blanks(at)
    at = start + (start[0] in b"+-")
    if not is_digit(at[at[0] == c'.']):
        number[0] = NAN
        return start
    number[0] = PyOS_string_to_double(start, &stop, NULL)
    return skip_blanks(stop)


def parse_visits(list texts not None, int size):
    """The rows of P as offsets, moves and counts. Its ids count rows from the bottom."""
    cdef bytes text
    cdef Py_ssize_t capacity = 0, used = 0, row, index
    cdef const char* at
    cdef const char* stop
    cdef double move, count
    cdef int point, passing = size * size
    for text in texts:
        at = text
        for index in range(len(text)):
            capacity += at[index] == c':'
    offsets_array = np.zeros(len(texts) + 1, np.int64)
    moves_array = np.empty(capacity, np.int16)
    counts_array = np.empty(capacity, np.float32)
    cdef int64_t[::1] offsets = offsets_array
    cdef int16_t[::1] moves = moves_array
    cdef float[::1] counts = counts_array

    for row, text in enumerate(texts):
        at = text
        stop = at + len(text)
        while skip_blanks(at) != stop:
            at = read_number(at, &move)
            if at[0] != c':' or not 0 <= move <= passing or move != <int>move:
                raise bad_visits(text, row, passing)
            at = read_number(at + 1, &count)
            if not 0 <= count <= LARGEST or (at != stop and at[0] != c','):
                raise bad_visits(text, row, passing)
            at += at != stop
            if <float>count > 0:
                point = <int>move
                if point != passing:
                    point = (size - 1 - point // size) * size + point % size
                moves[used] = point
                counts[used] = count
                used += 1
        offsets[row + 1] = used
    return offsets_array, moves_array[:used], counts_array[:used]


cdef object bad_visits(bytes text, Py_ssize_t row, int passing):
    return RecordError(
        f"{shown('P', text)} is not a list of visits; "
        f"write id:count,... with ids from 0 to {passing} and no negative count",
        row + 1,
    )


def parse_reals(list texts not None):
    """One number for each text, or NaN: other programs use V and R for other things."""
    cdef bytes text
    cdef const char* start
    cdef Py_ssize_t row
    cdef double number
    array = np.empty(len(texts), np.float32)
    cdef float[::1] numbers = array
    for row, text in enumerate(texts):
        start = text
        if read_number(start, &number) != start + len(text) or fabs(number) > LARGEST:
            number = NAN
        numbers[row] = number
    return array
