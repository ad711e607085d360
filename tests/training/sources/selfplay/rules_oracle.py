"""Positions and planes by sgfmill and plain NumPy."""

import numpy as np
from sgfmill import boards

NAMES = {1: "b", -1: "w"}
COLOURS = {"b": 1, "w": -1, None: 0}


class Oracle:
    def __init__(self, size):
        self.size, self.board, self.past, self.ko = size, boards.Board(size), [], None

    def stones(self):
        return np.array([[COLOURS[each] for each in row] for row in self.board.board], np.int8)

    def set_up(self, *point_lists):
        self.board.apply_setup(*([divmod(p, self.size) for p in each] for each in point_lists))

    def play(self, colour, move):
        self.past.append(self.stones())
        self.ko = None
        if move < self.size**2 and (ko := self.board.play(*divmod(move, self.size), NAMES[colour])):
            self.ko = ko[0] * self.size + ko[1]

    def is_legal(self, colour, point):
        where = divmod(point, self.size)
        if point == self.ko or self.board.get(*where):
            return False
        trial = self.board.copy()
        trial.play(*where, NAMES[colour])
        return trial.get(*where) is not None

    def planes(self, mover):
        planes = np.zeros((18, self.size, self.size), np.float32)
        for age, stones in enumerate([*self.past, self.stones()][:-9:-1]):
            planes[2 * age], planes[2 * age + 1] = stones == mover, stones == -mover
        planes[16 if mover == 1 else 17] = 1
        return planes


def eight_ways(array):
    """The rotations and reflections of the last two axes."""
    sides = (array, array[..., ::-1])
    return [np.rot90(side, turns, (-2, -1)) for side in sides for turns in range(4)]
