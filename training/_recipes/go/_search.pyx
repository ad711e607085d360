"""PUCT tree search over many games at once, so that the network sees their leaves in one batch."""

import numpy as np

from libc.math cimport INFINITY, expf, sqrtf

from training.sources.selfplay._board cimport (
    PLANES,
    Board,
    Position,
    area_score,
    copy,
    is_legal,
    is_own_eye,
    play,
    write_planes,
)

cdef float _EXPLORATION = 1.5
cdef float _NOISE_SHARE = 0.25
cdef float _BARRED = -1  # in place of a prior


def sensible_moves(boards):
    """Mark each board's legal moves that fill no own eye, or the pass if there is none."""
    cdef Board board
    cdef Py_ssize_t game
    marks = np.zeros((len(boards), _common_size(boards) ** 2 + 1), np.float32)
    cdef float[:, ::1] view = marks
    for game, board in enumerate(boards):
        _bar_moves(&board.position, &view[game, 0])
    return marks != _BARRED


def search(boards, evaluate, *, int simulations, double komi, int move_limit, noise=None):
    """Return how often the search visited each move of each board: int32 [boards, moves].

    `evaluate(planes)` gives float32 logits and values for the player to move. `noise` is positive,
    [boards, moves]; it is normalised over the sensible moves, and mixed into the roots' priors.
    """
    if simulations < 1:
        raise ValueError(f"simulations must be at least 1, not {simulations}.")
    cdef _Forest forest = _Forest(list(boards), simulations + 1, komi, move_limit)
    forest.grow(evaluate)
    if noise is not None:
        forest.add_noise(noise)
    for _ in range(simulations):
        forest.grow(evaluate)
    return np.asarray(forest.visits)[:, 0].copy()


cdef int _common_size(boards) except -1:
    sizes = {(<Board?>board).size for board in boards}
    if len(sizes) != 1:
        raise ValueError("the search needs at least one board, and all of one size.")
    return sizes.pop()


cdef void _bar_moves(const Position* position, float* priors) noexcept nogil:
    # A young network that may pass or fill its eyes learns that both sides do, and never recovers.
    cdef int point
    for point in range(position.points):
        if is_legal(position, point) and not is_own_eye(position, point):
            priors[position.points] = _BARRED
        else:
            priors[point] = _BARRED


cdef class _Forest:
    """One tree a game. Node 0 is the root, so a child of 0 means none."""

    cdef list boards
    cdef int size, moves, move_limit
    cdef double komi
    # By game, node and move. Totals are from the view of the player to move at the node.
    cdef float[:, :, ::1] priors, totals
    cdef int[:, :, ::1] visits, children
    # By game and node.
    cdef float[:, ::1] estimates
    cdef int[:, ::1] parents, arrivals
    cdef int[::1] node_counts
    # The leaves that await the network.
    cdef object planes
    cdef int[::1] waiting

    def __cinit__(self, list boards, int nodes, double komi, int move_limit):
        self.boards, self.komi, self.move_limit = boards, komi, move_limit
        self.size = _common_size(boards)
        self.moves = self.size * self.size + 1
        games = len(boards)
        self.priors, self.totals = np.zeros((2, games, nodes, self.moves), np.float32)
        self.visits, self.children = np.zeros((2, games, nodes, self.moves), np.intc)
        self.estimates = np.zeros((games, nodes), np.float32)
        self.parents, self.arrivals = np.zeros((2, games, nodes), np.intc)
        self.node_counts, self.waiting = np.zeros((2, games), np.intc)
        self.planes = np.empty((games, PLANES, self.size, self.size), np.float32)

    cdef int grow(self, evaluate) except -1:
        """Run one simulation in each game."""
        cdef float[:, :, :, ::1] planes = self.planes
        cdef Position leaf
        cdef Board board
        cdef int game, row, count = 0
        for game, board in enumerate(self.boards):
            copy(&leaf, &board.position)
            if self._descend(game, &leaf):
                write_planes(&leaf, &planes[count, 0, 0, 0])
                self.waiting[count] = game
                count += 1
        if not count:
            return 0
        outputs = evaluate(self.planes[:count])
        cdef const float[:, :] logits = _checked(outputs[0], (count, self.moves), "logits")
        cdef const float[:] values = _checked(outputs[1], (count,), "values")
        for row in range(count):
            self._expand(self.waiting[row], logits[row], values[row])
        return 0

    cdef int add_noise(self, noise) except -1:
        priors = np.asarray(self.priors)[:, 0]
        allowed = priors != _BARRED
        shares = _checked(noise, priors.shape, "noise") * allowed
        shares /= np.maximum(shares.sum(1, keepdims=True), 1e-30)
        priors += allowed * _NOISE_SHARE * (shares - priors)
        return 0

    cdef bint _descend(self, int game, Position* position) noexcept:
        """Play down to a new node, or else to the game's end. Return whether there is a node."""
        cdef int move, node = 0, fresh = self.node_counts[game]
        while fresh:
            move = self._select(game, node)
            play(position, move)
            if position.passes >= 2 or position.moves >= self.move_limit:
                self._back_up(game, node, move, -self._outcome(position))
                return False
            if not self.children[game, node, move]:
                self.children[game, node, move] = fresh
                self.parents[game, fresh], self.arrivals[game, fresh] = node, move
                break
            node = self.children[game, node, move]
        self.node_counts[game] += 1
        _bar_moves(position, &self.priors[game, fresh, 0])
        return True

    cdef int _select(self, int game, int node) noexcept:
        cdef const float* priors = &self.priors[game, node, 0]
        cdef const float* totals = &self.totals[game, node, 0]
        cdef const int* visits = &self.visits[game, node, 0]
        cdef int move, best = self.moves - 1, node_visits = 1
        cdef float score, best_score = -INFINITY, node_total = self.estimates[game, node]
        for move in range(self.moves):
            node_visits += visits[move]
            node_total += totals[move]
        cdef float reach = _EXPLORATION * sqrtf(node_visits)
        for move in range(self.moves):
            if priors[move] == _BARRED:
                continue
            # A move never tried counts as the node's mean.
            score = totals[move] / visits[move] if visits[move] else node_total / node_visits
            score += reach * priors[move] / (1 + visits[move])
            if score > best_score:
                best, best_score = move, score
        return best

    cdef void _expand(self, int game, const float[:] logits, float value) noexcept:
        cdef int move, node = self.node_counts[game] - 1
        cdef float* priors = &self.priors[game, node, 0]
        cdef float highest = -INFINITY, total = 0
        for move in range(self.moves):
            if priors[move] != _BARRED:
                highest = max(highest, logits[move])
        for move in range(self.moves):
            if priors[move] != _BARRED:
                priors[move] = expf(logits[move] - highest)
                total += priors[move]
        for move in range(self.moves):
            if priors[move] != _BARRED:
                priors[move] /= total
        self.estimates[game, node] = value
        if node:
            self._back_up(game, self.parents[game, node], self.arrivals[game, node], -value)

    cdef void _back_up(self, int game, int node, int move, float value) noexcept:
        while True:
            self.visits[game, node, move] += 1
            self.totals[game, node, move] += value
            if not node:
                return
            node, move, value = self.parents[game, node], self.arrivals[game, node], -value

    cdef float _outcome(self, const Position* position) noexcept:
        cdef double lead = (area_score(position) - self.komi) * position.to_play
        return <int>(lead > 0) - <int>(lead < 0)


cdef _checked(array, shape, name):
    array = np.asarray(array, np.float32)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"the search needs {name} that are finite, and of shape {shape}.")
    return array
