# Reads decimal numbers. The text must go on for 8 readable bytes after a number's end.

from libc.stdint cimport int64_t, uint64_t

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>

    static inline uint64_t load_little_endian(const char *text) {
        uint64_t word;
        memcpy(&word, text, 8);
    #if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
        word = __builtin_bswap64(word);
    #endif
        return word;
    }

    static const uint64_t DIGITS_SCALE[] = {
        1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000
    };
    """
    uint64_t load_little_endian(const char *text) noexcept nogil
    const uint64_t DIGITS_SCALE[9]
    int trailing_zeros "__builtin_ctzll" (uint64_t word) noexcept nogil
    bint add_overflows "__builtin_add_overflow" (uint64_t, uint64_t, uint64_t *) noexcept nogil
    bint mul_overflows "__builtin_mul_overflow" (uint64_t, uint64_t, uint64_t *) noexcept nogil


cdef struct Decimal:
    uint64_t mantissa  # all the digits, or the first 19 that count
    int64_t exponent  # of ten


cdef inline uint64_t join_digits(uint64_t word) noexcept nogil:
    """Turn eight bytes of 0 to 9 into their number, by joining neighbours three times."""
    word = (word * (10ULL << 8 | 1) >> 8) & 0x00FF00FF00FF00FFULL
    word = (word * (100ULL << 16 | 1) >> 16) & 0x0000FFFF0000FFFFULL
    return word * (10000ULL << 32 | 1) >> 32


cdef inline const char *read_digits(const char *at, uint64_t *value, bint *overflow) noexcept nogil:
    """Append a run of digits to `value`, eight at a time, and return its end."""
    cdef uint64_t word, others
    cdef int count
    while True:
        word = load_little_endian(at) ^ 0x3030303030303030ULL
        # A byte above 9 gets its top bit set. A carry spoils only the bytes after the first such.
        others = ((word + 0x7676767676767676ULL) | word) & 0x8080808080808080ULL
        if others:
            break
        overflow[0] |= mul_overflows(value[0], DIGITS_SCALE[8], value)
        overflow[0] |= add_overflows(value[0], join_digits(word), value)
        at += 8
    count = trailing_zeros(others) >> 3
    word = word << 8 << (56 - 8 * count)  # one shift by 64 would be undefined
    overflow[0] |= mul_overflows(value[0], DIGITS_SCALE[count], value)
    overflow[0] |= add_overflows(value[0], join_digits(word), value)
    return at + count


cdef inline const char *read_decimal(const char *start, Decimal *number) noexcept nogil:
    """Read a float that has no sign. Return its end, or NULL if there is none."""
    cdef bint overflow = False
    cdef const char *fraction
    number.mantissa = number.exponent = 0
    cdef const char *at = read_digits(start, &number.mantissa, &overflow)
    if at[0] == c'.':
        fraction = at + 1
        at = read_digits(fraction, &number.mantissa, &overflow)
        number.exponent = fraction - at
        if at == start + 1:
            return NULL
    elif at == start:
        return NULL
    if overflow:
        keep_first_digits(start, at, number)
    if at[0] | 0x20 == c'e':
        return read_exponent(at + 1, number)
    return at


cdef inline void keep_first_digits(const char *at, const char *end, Decimal *number) noexcept nogil:
    number.mantissa = 0
    while at < end:
        if at[0] == c'.':
            pass
        elif number.mantissa < 1_000_000_000_000_000_000ULL:
            number.mantissa = number.mantissa * 10 + (at[0] - c'0')
        else:
            number.exponent += 1
        at += 1


cdef inline const char *read_exponent(const char *start, Decimal *number) noexcept nogil:
    cdef bint overflow = False, negative = start[0] == c'-'
    cdef uint64_t size = 0
    if negative or start[0] == c'+':
        start += 1
    cdef const char *end = read_digits(start, &size, &overflow)
    if overflow or size > 1ULL << 60:
        size = 1ULL << 60
    number.exponent += -<int64_t>size if negative else <int64_t>size
    return end if end > start else NULL
