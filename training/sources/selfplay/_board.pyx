"""The rules of Go on a square board, with simple ko and area scoring.

A move is `row * size + column` with row 0 at the top, or `size * size` for a pass. Black is 1 and
white is -1.
"""

from libc.string cimport memcpy, memset

import numpy as np

MIN_SIZE = 2
MAX_SIZE = 25


cdef struct Group:
    int count
    short points[MAX_POINTS]


cdef inline int neighbours(int size, int point, int* out) noexcept nogil:
    cdef int count = 0, column = point % size
    if point >= size:
        out[count] = point - size
        count += 1
    if point < size * (size - 1):
        out[count] = point + size
        count += 1
    if column > 0:
        out[count] = point - 1
        count += 1
    if column < size - 1:
        out[count] = point + 1
        count += 1
    return count


cdef bint is_surrounded(
    const signed char* board, int size, int start, int filled, Group* group
) noexcept nogil:
    """Whether the group at `start` has no liberty but `filled`. If so, `group` lists it."""
    cdef char seen[MAX_POINTS]
    cdef int around[4]
    cdef int done = 0, side, point
    memset(seen, 0, size * size)
    seen[start] = True
    group.points[0], group.count = start, 1
    while done < group.count:
        for side in range(neighbours(size, group.points[done], around)):
            point = around[side]
            if board[point] == 0 and point != filled:
                return False
            if board[point] == board[start] and not seen[point]:
                seen[point] = True
                group.points[group.count] = point
                group.count += 1
        done += 1
    return True


cdef inline void remove(signed char* board, const Group* group) noexcept nogil:
    cdef int index
    for index in range(group.count):
        board[group.points[index]] = 0


cdef void clear(Position* position, int size) noexcept nogil:
    position.size, position.points = size, size * size
    position.to_play, position.ko, position.passes, position.moves = 1, -1, 0, 0
    memset(position.boards, 0, HISTORY * position.points)


cdef void copy(Position* to, const Position* source) noexcept nogil:
    memcpy(to, source, sizeof(Position) - HISTORY * (MAX_POINTS - source.points))


cdef bint is_legal(const Position* position, int move) noexcept nogil:
    cdef const signed char* board = stones(position)
    cdef Group group
    cdef int around[4]
    cdef int side, sides
    cdef bint own
    if move == position.points:
        return True
    if board[move] != 0 or move == position.ko:
        return False
    sides = neighbours(position.size, move, around)
    for side in range(sides):
        if board[around[side]] == 0:
            return True
    for side in range(sides):
        # The stone lives by joining a group with another liberty, or by capturing one without.
        own = board[around[side]] == position.to_play
        if own != is_surrounded(board, position.size, around[side], move, &group):
            return True
    return False


cdef int place(signed char* board, int size, int point, int colour) noexcept nogil:
    """Add a stone and remove what it captures, even itself. Return the ko point, or -1."""
    cdef Group group
    cdef int around[4]
    cdef int side, captured = 0, last = -1
    cdef bint enclosed = is_enclosed(board, size, point, -colour)
    board[point] = colour
    for side in range(neighbours(size, point, around)):
        if board[around[side]] == -colour and is_surrounded(board, size, around[side], -1, &group):
            remove(board, &group)
            captured += group.count
            last = around[side]
    if captured == 0 and is_surrounded(board, size, point, -1, &group):
        remove(board, &group)
    return last if enclosed and captured == 1 else -1


cdef void play(Position* position, int move) noexcept nogil:
    cdef const signed char* before = stones(position)
    position.moves += 1
    memcpy(stones(position), before, position.points)
    if move == position.points:
        position.ko = -1
        position.passes += 1
    else:
        position.ko = place(stones(position), position.size, move, position.to_play)
        position.passes = 0
    position.to_play = -position.to_play


cdef int play_recorded(Position* position, long long colour, long long move) except -1 nogil:
    """Play a move of a record, where turns, ko and suicide are not enforced."""
    if colour != 1 and colour != -1:
        with gil:
            raise ValueError(f"move {position.moves + 1} has colour {colour}; use 1 or -1")
    if not 0 <= move <= position.points:
        with gil:
            raise ValueError(f"move {position.moves + 1} is off the board")
    if move < position.points and stones(position)[move] != 0:
        with gil:
            raise ValueError(f"move {position.moves + 1} is onto a stone")
    position.to_play = colour
    play(position, move)
    return 0


cdef void remove_surrounded(Position* position) noexcept nogil:
    """Make set-up stones legal: all groups without a liberty go at once."""
    cdef signed char before[MAX_POINTS]
    cdef signed char* board = stones(position)
    cdef Group group
    cdef int point
    memcpy(before, board, position.points)
    for point in range(position.points):
        if board[point] != 0 and is_surrounded(before, position.size, point, -1, &group):
            remove(board, &group)
    position.ko = -1


cdef inline bint is_enclosed(
    const signed char* board, int size, int point, int colour
) noexcept nogil:
    cdef int around[4]
    cdef int side
    for side in range(neighbours(size, point, around)):
        if board[around[side]] != colour:
            return False
    return True


cdef bint is_own_eye(const Position* position, int point) noexcept nogil:
    cdef const signed char* board = stones(position)
    if point == position.points or board[point] != 0:
        return False
    return is_enclosed(board, position.size, point, position.to_play)


cdef int territory(const signed char* board, int size, int start, char* seen) noexcept nogil:
    """The signed worth of the empty region at `start`, which is marked as seen."""
    cdef short region[MAX_POINTS]
    cdef int around[4]
    cdef int done = 0, count = 1, black = 0, white = 0, side, point
    region[0], seen[start] = start, True
    while done < count:
        for side in range(neighbours(size, region[done], around)):
            point = around[side]
            black |= board[point] == 1
            white |= board[point] == -1
            if board[point] == 0 and not seen[point]:
                region[count], seen[point] = point, True
                count += 1
        done += 1
    return count * (black - white)


cdef int area_score(const Position* position) noexcept nogil:
    cdef const signed char* board = stones(position)
    cdef char seen[MAX_POINTS]
    cdef int point, score = 0
    memset(seen, 0, position.points)
    for point in range(position.points):
        score += board[point]
        if board[point] == 0 and not seen[point]:
            score += territory(board, position.size, point, seen)
    return score


cdef void write_planes(const Position* position, float* out) noexcept nogil:
    cdef const signed char* board
    cdef int age, point, points = position.points, mover = position.to_play
    for age in range(HISTORY):
        board = position.boards + ((position.moves + HISTORY - age) % HISTORY) * points
        for point in range(points):
            out[point] = board[point] == mover
            out[points + point] = board[point] == -mover
        out += 2 * points
    for point in range(points):
        out[point] = mover == 1
        out[points + point] = mover == -1


cdef int transform(int size, int symmetry, int move) noexcept nogil:
    cdef int row = move // size, column = move % size
    if row == size:
        return move
    if symmetry & 1:
        column = size - 1 - column
    if symmetry & 2:
        row = size - 1 - row
    return column * size + row if symmetry & 4 else row * size + column


def check_size(size):
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise ValueError(f"a board of size {size} is not supported; use {MIN_SIZE} to {MAX_SIZE}")


def symmetries(size):
    """Where each move goes under each of the eight symmetries. The first is the identity."""
    check_size(size)
    cdef short[:, ::1] table = np.empty((SYMMETRIES, size * size + 1), np.int16)
    cdef int symmetry, move
    for symmetry in range(SYMMETRIES):
        for move in range(table.shape[1]):
            table[symmetry, move] = transform(size, symmetry, move)
    return table.base


cdef class Board:
    """A game in progress, with the last eight positions. A call that fails changes nothing."""

    def __cinit__(self, size):
        check_size(size)
        clear(&self.position, size)

    @property
    def size(self):
        return self.position.size

    @property
    def to_play(self):
        return self.position.to_play

    @property
    def passes(self):
        return self.position.passes

    @property
    def moves(self):
        return self.position.moves

    @property
    def ko(self):
        return None if self.position.ko < 0 else self.position.ko

    def copy(self):
        cdef Board other = Board(self.position.size)
        copy(&other.position, &self.position)
        return other

    def set_up(self, black, white, empty=()):
        """Add and clear stones in the current position. Groups left with no liberty go."""
        cdef Position trial
        copy(&trial, &self.position)
        for colour, points in ((1, black), (-1, white), (0, empty)):
            for point in points:
                if not 0 <= point < trial.points:
                    raise ValueError(f"the set-up point {point} is off the board")
                stones(&trial)[<int>point] = colour
        remove_surrounded(&trial)
        copy(&self.position, &trial)

    def replay(self, colours, moves):
        """Play on from a record, which may break turns, retake a ko or commit suicide."""
        cdef const long long[::1] movers = np.ascontiguousarray(colours, np.longlong)
        cdef const long long[::1] played = np.ascontiguousarray(moves, np.longlong)
        cdef Position trial
        cdef Py_ssize_t index
        if len(movers) != len(played):
            raise ValueError(f"there are {len(movers)} colours for {len(played)} moves")
        copy(&trial, &self.position)
        for index in range(played.shape[0]):
            play_recorded(&trial, movers[index], played[index])
        copy(&self.position, &trial)

    def play(self, move):
        """Play a legal move for the side whose turn it is."""
        if not (0 <= move <= self.position.points and is_legal(&self.position, move)):
            raise ValueError(f"{move} is not a legal move here; choose one from legal()")
        play(&self.position, move)

    def legal(self):
        """A mask over all moves, with the pass last."""
        cdef int move
        return np.array([is_legal(&self.position, move) for move in range(self.position.points + 1)])

    def is_own_eye(self, point):
        """Whether the point is empty, and all its neighbours belong to the side to play."""
        return 0 <= point < self.position.points and is_own_eye(&self.position, point)

    def area_score(self):
        """Black's stones and territory less white's, without komi."""
        return area_score(&self.position)

    def stones(self):
        cdef signed char[:, ::1] out = np.empty((self.size, self.size), np.int8)
        memcpy(&out[0, 0], stones(&self.position), self.position.points)
        return out.base

    def planes(self):
        """The mover's and the opponent's stones, newest first, then black and white to play."""
        cdef float[:, :, ::1] out = np.empty((PLANES, self.size, self.size), np.float32)
        write_planes(&self.position, &out[0, 0, 0])
        return out.base
