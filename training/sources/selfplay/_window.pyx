"""Positions stored as bits, and turned into training batches without the GIL.

Storing every position makes a sample cost the same however late in its game it comes. Its history
is just the positions stored before it.
"""

from libc.math cimport isfinite
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint64_t
from libc.string cimport memset

from rbcore._internal cimport lowest_bit, mix, random_below
from training.sources.selfplay._board cimport (
    HISTORY, PLANES, SYMMETRIES, Position, clear, play_recorded, remove_surrounded, stones,
)

import numpy as np

from training.sources.selfplay._board import check_size, symmetries

cdef enum:
    GAMES_BETWEEN_PAUSES = 128


cdef struct Turn:
    int64_t first_target
    int32_t targets
    int8_t mover
    int8_t value  # for the mover
    int8_t has_result
    int8_t history  # how many positions of its game the planes show, with this one


cdef packed struct Target:
    int16_t move
    float share


cdef struct Span:
    int64_t start  # its first position's number in the window
    const Turn* turns
    const uint64_t* bits  # for each position, black's words and then white's
    const Target* targets


cdef inline int words_for(int points) noexcept nogil:
    return (points + 63) // 64


cdef inline void* address(const unsigned char[::1] data) noexcept:
    return <void*>&data[0] if data.shape[0] else NULL


cdef class GameArrays:
    """One game's arrays, checked as they are packed."""

    cdef Position position
    cdef const int64_t[::1] colours, moves, setup_before, setup_points, setup_colours
    cdef const int64_t[::1] visit_offsets, visit_moves
    cdef const double[::1] visit_counts
    cdef Py_ssize_t placed
    cdef bint has_result
    cdef int winner

    def __cinit__(self, int size, game):
        if game.size != size:
            raise ValueError(f"its board has size {game.size}, not {size}")
        if game.winner is not None and game.winner not in (1, -1, 0):
            raise ValueError(f"its winner is {game.winner!r}; use 1, -1, 0 or None")
        clear(&self.position, size)
        self.has_result, self.winner = game.winner is not None, game.winner or 0
        self.colours = np.ascontiguousarray(game.colors, np.int64)
        self.moves = np.ascontiguousarray(game.moves, np.int64)
        self.setup_before = np.ascontiguousarray(game._setup_before, np.int64)
        self.setup_points = np.ascontiguousarray(game._setup_points, np.int64)
        self.setup_colours = np.ascontiguousarray(game._setup_colors, np.int64)
        self.visit_offsets = np.ascontiguousarray(game._visit_offsets, np.int64)
        self.visit_moves = np.ascontiguousarray(game._visit_moves, np.int64)
        self.visit_counts = np.ascontiguousarray(game._visit_counts, np.float64)
        if not (
            len(self.colours) == len(self.moves) == len(self.visit_offsets) - 1
            and len(self.setup_before) == len(self.setup_points) == len(self.setup_colours)
            and len(self.visit_moves) == len(self.visit_counts)
        ):
            raise ValueError("its arrays do not agree in length")

    cdef tuple pack(self, int64_t first_target):
        """Return the game's turns, bits and targets as bytes."""
        cdef Py_ssize_t index, count = len(self.moves), used = 0
        cdef int words = words_for(self.position.points)
        turn_bytes = np.empty(count * sizeof(Turn), np.uint8)
        bit_bytes = np.zeros(count * 2 * words * sizeof(uint64_t), np.uint8)
        target_bytes = np.empty((count + len(self.visit_moves)) * sizeof(Target), np.uint8)
        cdef Turn* turn = <Turn*>address(turn_bytes)
        cdef uint64_t* bits = <uint64_t*>address(bit_bytes)
        cdef Target* targets = <Target*>address(target_bytes)
        for index in range(count):
            self.set_up(index)
            self.write_bits(bits + index * 2 * words, words)
            play_recorded(&self.position, self.colours[index], self.moves[index])
            turn.first_target = first_target + used
            turn.targets = self.write_targets(index, targets + used)
            turn.mover = self.colours[index]
            turn.value, turn.has_result = self.winner * turn.mover, self.has_result
            turn.history = min(index + 1, <Py_ssize_t>HISTORY)
            used += turn.targets
            turn += 1
        return turn_bytes, bit_bytes, target_bytes[: used * sizeof(Target)]

    cdef int set_up(self, Py_ssize_t index) except -1:
        cdef Py_ssize_t first = self.placed
        cdef int64_t point, colour
        while self.placed < len(self.setup_before) and self.setup_before[self.placed] <= index:
            point, colour = self.setup_points[self.placed], self.setup_colours[self.placed]
            if not (0 <= point < self.position.points and -1 <= colour <= 1):
                raise ValueError(f"move {index + 1} follows set-up off the board or of no colour")
            stones(&self.position)[point] = colour
            self.placed += 1
        if self.placed > first:
            remove_surrounded(&self.position)
        return 0

    cdef void write_bits(self, uint64_t* bits, int words) noexcept:
        cdef const signed char* board = stones(&self.position)
        cdef int point
        for point in range(self.position.points):
            bits[point >> 6] |= <uint64_t>(board[point] == 1) << (point & 63)
            bits[words + (point >> 6)] |= <uint64_t>(board[point] == -1) << (point & 63)

    cdef int write_targets(self, Py_ssize_t index, Target* out) except -1:
        """Write a move's visits as shares, or else the move itself. Return how many there are."""
        cdef int64_t entry, start = self.visit_offsets[index], end = self.visit_offsets[index + 1]
        cdef double total = 0
        if not 0 <= start <= end <= len(self.visit_moves):
            raise ValueError(f"move {index + 1} has visit offsets that are out of order")
        for entry in range(start, end):
            if not 0 <= self.visit_moves[entry] <= self.position.points:
                raise ValueError(f"move {index + 1} has visits off the board")
            total += self.visit_counts[entry]
            if self.visit_counts[entry] < 0 or not isfinite(total):
                raise ValueError(f"move {index + 1} has a visit count of {self.visit_counts[entry]}")
        if total == 0:
            out.move, out.share = self.moves[index], 1
            return 1
        for entry in range(start, end):
            out.move, out.share = self.visit_moves[entry], self.visit_counts[entry] / total
            out += 1
        return end - start


cdef class Block:
    """The positions of one iteration's games: one before each move. It never changes."""

    cdef readonly int size
    cdef readonly Py_ssize_t games
    cdef object turns, bits, targets

    def __cinit__(self, size, games):
        check_size(size)
        self.size = size
        cdef int64_t targets = 0
        pieces = [(np.empty(0, np.uint8),) * 3]
        for game in games:
            self.games += 1
            try:
                piece = GameArrays(size, game).pack(targets)
            except ValueError as error:
                raise ValueError(f"game {self.games}: {error}") from None
            pieces.append(piece)
            targets += len(piece[2]) // sizeof(Target)
            # Let other threads run, but not after each game: the GIL can be slow to come back.
            if self.games % GAMES_BETWEEN_PAUSES == 0:
                with nogil:
                    pass
        self.turns, self.bits, self.targets = map(np.concatenate, zip(*pieces))

    def __len__(self):
        return len(self.turns) // sizeof(Turn)

    @property
    def nbytes(self):
        return self.turns.nbytes + self.bits.nbytes + self.targets.nbytes


cdef inline void scatter(
    const uint64_t* bits, int words, const int16_t* moved, float* plane
) noexcept nogil:
    cdef uint64_t word
    cdef int index
    for index in range(words):
        word = bits[index]
        while word:
            plane[moved[64 * index + lowest_bit(word)]] = 1
            word &= word - 1


cdef void write_sample(
    const Span* span, int64_t index, int points, const int16_t* moved, float* planes, float* policy
) noexcept nogil:
    cdef const Turn* turn = span.turns + index
    cdef const Target* targets = span.targets + turn.first_target
    cdef const uint64_t* bits
    cdef int entry, words = words_for(points), white = turn.mover == -1
    memset(planes, 0, PLANES * points * sizeof(float))
    memset(policy, 0, (points + 1) * sizeof(float))
    for entry in range(turn.history):
        bits = span.bits + (index - entry) * 2 * words
        scatter(bits + white * words, words, moved, planes + 2 * entry * points)
        scatter(bits + (1 - white) * words, words, moved, planes + (2 * entry + 1) * points)
    planes += (2 * HISTORY + white) * points
    for entry in range(points):
        planes[entry] = 1
    for entry in range(turn.targets):
        policy[moved[targets[entry].move]] += targets[entry].share


cdef class PositionWindow:
    """Blocks to sample from. It never changes, so any number of threads may share it."""

    cdef tuple blocks
    cdef object span_bytes
    cdef Span* spans
    cdef Py_ssize_t span_count
    cdef int64_t positions
    cdef int size
    cdef const int16_t[:, ::1] moved

    def __cinit__(self, blocks):
        cdef Block block
        self.blocks = tuple(filter(len, blocks))
        if not self.blocks:
            raise ValueError("the window has no positions; give it a game with at least one move")
        self.size = self.blocks[0].size
        self.moved = symmetries(self.size)
        self.span_bytes = np.empty(len(self.blocks) * sizeof(Span), np.uint8)
        self.spans = <Span*>address(self.span_bytes)
        for block in self.blocks:
            if block.size != self.size:
                raise ValueError(f"a window cannot mix sizes {self.size} and {block.size}")
            self.spans[self.span_count] = Span(
                self.positions,
                <Turn*>address(block.turns),
                <uint64_t*>address(block.bits),
                <Target*>address(block.targets),
            )
            self.span_count += 1
            self.positions += len(block)

    def __len__(self):
        return self.positions

    @property
    def nbytes(self):
        return sum([block.nbytes for block in self.blocks])

    cdef const Span* find(self, int64_t position) noexcept nogil:
        cdef Py_ssize_t middle, low = 0, high = self.span_count
        while high - low > 1:
            middle = (low + high) // 2
            if self.spans[middle].start <= position:
                low = middle
            else:
                high = middle
        return self.spans + low

    def sample(self, Py_ssize_t batch_size, uint64_t seed):
        """Draw positions uniformly, each under a random symmetry. The seed alone decides which.

        `value_weight` is 0 where the game has no result, and 1 elsewhere.
        """
        cdef int points = self.size * self.size
        batch = {
            "planes": np.empty((batch_size, PLANES, self.size, self.size), np.float32),
            "policy": np.empty((batch_size, points + 1), np.float32),
            "value": np.empty(batch_size, np.float32),
            "value_weight": np.empty(batch_size, np.float32),
        }
        cdef float[:, :, :, ::1] planes = batch["planes"]
        cdef float[:, ::1] policy = batch["policy"]
        cdef float[::1] value = batch["value"], weight = batch["value_weight"]
        cdef uint64_t random[4]
        cdef const Span* span
        cdef const int16_t* moved
        cdef int64_t index
        cdef Py_ssize_t row
        for row in range(4):
            seed += 0x9E3779B97F4A7C15ULL  # splitmix64, so that near seeds give unrelated draws
            random[row] = mix(seed)
        with nogil:
            for row in range(batch_size):
                index = random_below(random, self.positions)
                moved = &self.moved[random_below(random, SYMMETRIES), 0]
                span = self.find(index)
                index -= span.start
                write_sample(span, index, points, moved, &planes[row, 0, 0, 0], &policy[row, 0])
                value[row], weight[row] = span.turns[index].value, span.turns[index].has_result
        return batch
