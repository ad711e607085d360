"""Tells a loop that never has to wait when to let other tasks run."""


cdef class Pacer:
    def __init__(self):
        self.reset()

    def due(self):
        return now_nanoseconds() > self.deadline

    def reset(self):
        self.deadline = now_nanoseconds() + TURN_NANOSECONDS
