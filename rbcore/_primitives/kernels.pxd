# The few primitives that need compiler built-ins.
from libc.stdint cimport int64_t, uint64_t

cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <string.h>

    /* Most fields are a few dozen bytes, where calling memcpy costs more than the copy. */
    static inline void rb_copy(char *to, const char *from, size_t size) {
        if (size > 256) {
            memcpy(to, from, size);
        } else if (size >= 16) {
            for (size_t done = 0; done + 16 < size; done += 16) memcpy(to + done, from + done, 16);
            memcpy(to + size - 16, from + size - 16, 16);
        } else if (size >= 8) {
            memcpy(to, from, 8);
            memcpy(to + size - 8, from + size - 8, 8);
        } else if (size >= 4) {
            memcpy(to, from, 4);
            memcpy(to + size - 4, from + size - 4, 4);
        } else if (size) {
            to[0] = from[0];
            to[size / 2] = from[size / 2];
            to[size - 1] = from[size - 1];
        }
    }

    static inline uint64_t rb_rotate(uint64_t x, int by) { return (x << by) | (x >> (64 - by)); }

    /* xoshiro256++ */
    static inline uint64_t rb_random(uint64_t *s) {
        uint64_t result = rb_rotate(s[0] + s[3], 23) + s[0], shifted = s[1] << 17;
        s[2] ^= s[0]; s[3] ^= s[1]; s[1] ^= s[2]; s[0] ^= s[3];
        s[2] ^= shifted;
        s[3] = rb_rotate(s[3], 45);
        return result;
    }

    /* Bounds are below 2**31, so the bias is below 2**-33. */
    static inline int64_t rb_random_below(uint64_t *s, int64_t bound) {
        return (int64_t)(((unsigned __int128)rb_random(s) * (uint64_t)bound) >> 64);
    }

    static inline double rb_random_unit(uint64_t *s) {
        return (double)(int64_t)(rb_random(s) >> 11) * 0x1p-53;
    }

    static inline uint64_t rb_mix(uint64_t x) {
        x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
        x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
        return x ^ (x >> 31);
    }
    """
    void copy_bytes "rb_copy"(char* to, const char* source, size_t size)
    int64_t random_below "rb_random_below"(uint64_t* state, int64_t bound)
    double random_unit "rb_random_unit"(uint64_t* state)
    uint64_t mix "rb_mix"(uint64_t value)
    void prefetch "__builtin_prefetch"(const void* address)
    int count_bits "__builtin_popcountll"(uint64_t word)
    int lowest_bit "__builtin_ctzll"(uint64_t word)

cdef enum:
    # Smaller copies keep the GIL: winning it back can take a whole switch interval.
    LARGE_COPY = 262144
