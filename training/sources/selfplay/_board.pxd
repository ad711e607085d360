cdef enum:
    MAX_POINTS = 625
    MAX_MOVES = 626
    HISTORY = 8
    PLANES = 18
    SYMMETRIES = 8


cdef struct Position:
    int size
    int points  # size * size, which is also the number of a pass
    int to_play
    int ko  # the point that to_play may not take back, or -1
    int passes  # in a row
    int moves
    # A ring of the last boards, `points` apart, so that a small board is cheap to copy.
    signed char boards[HISTORY * MAX_POINTS]


cdef inline signed char* stones(const Position* position) noexcept nogil:
    return <signed char*>position.boards + (position.moves % HISTORY) * position.points


# These trust their arguments. `Board` is the checked way in.
cdef void clear(Position* position, int size) noexcept nogil
cdef void copy(Position* to, const Position* source) noexcept nogil
cdef bint is_legal(const Position* position, int move) noexcept nogil
cdef void play(Position* position, int move) noexcept nogil
cdef void remove_surrounded(Position* position) noexcept nogil
cdef bint is_own_eye(const Position* position, int point) noexcept nogil
cdef int area_score(const Position* position) noexcept nogil
cdef void write_planes(const Position* position, float* out) noexcept nogil
cdef int transform(int size, int symmetry, int move) noexcept nogil

cdef int play_recorded(Position* position, long long colour, long long move) except -1 nogil


cdef class Board:
    cdef Position position
