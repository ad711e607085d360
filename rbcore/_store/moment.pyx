"""A buffer's state at one moment, which a snapshot is written from while the buffer goes on."""

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.stdint cimport INT32_MAX

READ_BYTES = 1 << 20  # under one hold of the lock

cdef enum:
    LEAST_BUDGET = 4194304
    DISK_BUDGET = 67108864


@cython.final
cdef class Moment:
    """Its compiled calls need the buffer's lock. The others take it, a block at a time."""

    def __init__(self):
        self.values, self.shadows, self.costs = {}, {}, []

    cdef Shadow add(self, str name, cnp.ndarray array, Role role, int64_t strays):
        cdef int64_t oldest = self.ring.head if self.ring.filled == self.ring.capacity else 0
        return self.adopt(name, Shadow(array, self.ring.filled, oldest), role, strays)

    cdef Shadow adopt(self, str name, Shadow shadow, Role role, int64_t strays):
        self.shadows[name] = shadow
        self.costs.append((shadow, role, strays))
        self.stored_bytes += shadow.count * shadow.width
        return shadow

    cdef bint allows(self, Change change, int64_t rows) except -1:
        cdef Shadow shadow
        cdef Role role
        cdef int64_t strays, blocks, spent = 0, cost = 0
        rows = min(rows, <int64_t>INT32_MAX)
        for shadow, role, strays in self.costs:
            if role == DATA and change in (MARK, CLEAR):
                blocks = 0
            elif change == CLEAR or (role == USES and change != MARK):
                blocks = shadow.uncopied
            elif change == INSERT:
                # The rows may wrap, and each of the two stretches has two ragged ends.
                blocks = min(rows, (rows >> shadow.shift) + 4) + rows * strays
            else:
                blocks = rows if change == MARK else rows * (1 + strays)
            spent += shadow.copied * shadow.block_bytes
            cost += min(blocks, shadow.uncopied) * shadow.block_bytes
        # A fifth, so that with the writer's own memory it stays under a quarter.
        cdef int64_t budget = max(self.stored_bytes // 5, <int64_t>LEAST_BUDGET)
        if self.kept_bytes > budget and change in (INSERT, REWRITE):
            return False
        budget = min(budget, <int64_t>DISK_BUDGET) if self.is_on_disk else budget
        return not cost or spent + cost <= budget

    cdef int64_t most_inserts(self) except -1:
        cdef int64_t middle, low = 0, high = INT32_MAX
        if self.allows(INSERT, high):
            return PY_SSIZE_T_MAX
        while high - low > 1:
            middle = (low + high) // 2
            if self.allows(INSERT, middle):
                low = middle
            else:
                high = middle
        return low

    cdef int end(self) except -1:
        # The names stay, for a writer on another thread to fail at its next block.
        self.locked, self.costs = refuse, []
        self.shadows = dict.fromkeys(self.shadows, None)
        return 0

    def __contains__(self, name):
        return name in self.shadows

    def shadow(self, name):
        return self.shadows[name] or refuse()

    def blocks(self, name, stored=None, bint again=False):
        """Yield an array's entries in order: all, or the newest `stored`.

        Unless they will be read `again`, nothing is kept for those that have been yielded.
        """
        shadow = self.shadow(name)
        step = max(1, READ_BYTES // max(1, shadow.width))
        for start in range(0 if stored is None else shadow.count - stored, shadow.count, step):
            stop = min(start + step, shadow.count)
            block = self.locked(shadow.read, start, stop)
            if not again:
                self.locked(shadow.release, stop)
            yield block

    def picks(self, name, indexes):
        """Yield an array's entries at these indexes."""
        shadow = self.shadow(name)
        step = max(1, READ_BYTES // shadow.width)
        for start in range(0, len(indexes), step):
            yield self.locked(shadow.take, indexes[start : start + step])

    def write(self, name, stream, stored=None):
        """Write what `blocks` yields."""
        for block in self.blocks(name, stored):
            stream.write(block)

    def count_from_oldest_held(self):
        """Return how many slots there are from the oldest held row on."""
        count = self.ring.filled
        for status in self.blocks("status", again=True):
            if status.any():
                return count - int((status != 0).argmax())
            count -= len(status)
        return 0


def refuse(*args):
    raise ValueError("this snapshot has been closed. Freeze the buffer again.")
