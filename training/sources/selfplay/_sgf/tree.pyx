"""Walks one game tree, and keeps the properties of its main line that a game needs.

The main line is everything before the first `)`, so nesting takes a counter and no stack.
"""

import re

from libc.string cimport memchr

cdef enum:
    NODE_LIMIT = 100000
    DEPTH_LIMIT = 100000
    SETUP_LIMIT = 100000

MAX_NODES = NODE_LIMIT
MAX_DEPTH = DEPTH_LIMIT
MAX_SETUP = SETUP_LIMIT

# A property's name is its capitals, one in each byte.
cdef enum:
    NO_NAME = -1
    OTHER = 0
    B = 0x42
    P = 0x50
    R = 0x52
    V = 0x56
    W = 0x57
    AB = 0x4142
    AE = 0x4145
    AW = 0x4157
    FF = 0x4646
    GM = 0x474D
    HA = 0x4841
    KM = 0x4B4D
    RE = 0x5245
    SZ = 0x535A

# Some servers leave `]` unescaped in names and chat. The rest of such a value holds no property.
cdef object REST_OF_TEXT = re.compile(rb"(?:[^\[\];\\]|\\.|(?<![A-Z])\[)*+\]", re.DOTALL)


cdef inline bint is_letter(unsigned char byte) noexcept:
    return c'a' <= (byte | 0x20) <= c'z'


cdef inline bint is_blank(unsigned char byte) noexcept:
    # Bytes past ASCII are byte-order marks and wide or unbreakable spaces.
    return byte <= c' ' or byte >= 0x80


cdef class MainLine:
    """The tree whose `(` is at `start`. After an error it still finds the tree's `end`.

    With `stop_at_root`, a subtree that starts like a game is the next game.
    """

    cdef readonly Py_ssize_t end, error_move
    cdef readonly bint closed
    cdef readonly object error
    cdef readonly dict header
    cdef readonly list colors, moves, visits, values, rewards, setup

    cdef bytes data
    cdef const unsigned char* text
    cdef Py_ssize_t length, depth, nodes, moves_before_node
    cdef Py_ssize_t subtree_start  # of the subtree whose first node is being read, or -1
    cdef Py_ssize_t subtree_node
    cdef int name
    cdef bint keeping, after_text, forks
    cdef dict late_header  # from subtrees that follow a move
    cdef bytes node_visits, node_value, node_reward

    def __init__(self, bytes data not None, Py_ssize_t start, bint stop_at_root):
        if not 0 <= start < len(data):
            raise IndexError(f"offset {start} is outside the record")
        self.data = data
        self.text = data
        self.length = len(data)
        self.header, self.late_header = {}, {}
        self.colors, self.moves, self.setup = [], [], []
        self.visits, self.values, self.rewards = [], [], []
        self.node_visits = self.node_value = self.node_reward = b""
        self.name = NO_NAME
        self.subtree_start = -1
        self.keeping = True
        self.depth = 1
        self.end = start + 1
        self.walk(stop_at_root)
        self.finish_node()
        # The branches of a fork may be several games, each with its own RE.
        if self.closed and not self.forks:
            self.header = self.late_header | self.header

    cdef int walk(self, bint stop_at_root) except -1:
        cdef unsigned char byte
        while self.end < self.length and not self.closed:
            byte = self.text[self.end]
            if byte == c'[':
                self.read_value()
            elif is_letter(byte):
                self.read_name()
                if stop_at_root and self.subtree_start >= 0 and self.name in (FF, GM, SZ):
                    self.end = self.subtree_start
                    break
            elif byte == c';' or byte == c'(' or byte == c')':
                self.read_punctuation(byte)
            elif is_blank(byte):
                self.end += 1
            elif byte == c'\\' and self.data[self.end + 1 : self.end + 2] in (b"n", b"r", b"t"):
                self.end += 2  # a line break, as servers that answer in JSON leave it
            else:
                self.skip_stray(self.end + 1)
        return 0

    cdef int read_punctuation(self, unsigned char byte) except -1:
        self.finish_node()
        self.name = NO_NAME
        self.after_text = False
        if byte == c';':
            self.nodes += 1
            if self.nodes > self.subtree_node:
                self.subtree_start = -1
            if self.nodes == NODE_LIMIT + 1:
                self.fail(f"it has more than {MAX_NODES:,} nodes; save the main line alone")
        elif byte == c'(':
            self.depth += 1
            self.forks |= not self.keeping
            self.subtree_start = self.end
            self.subtree_node = self.nodes + 1
            if self.depth == DEPTH_LIMIT + 1:
                self.fail(f"it nests more than {MAX_DEPTH:,} levels; save the main line alone")
        else:
            self.depth -= 1
            self.subtree_start = -1
            self.keeping = False
            self.closed = self.depth == 0
        self.end += 1
        return 0

    cdef int read_name(self) except -1:
        cdef Py_ssize_t start = self.end, at = self.end
        cdef int name = OTHER
        cdef unsigned char byte
        while at < self.length:
            byte = self.text[at]
            if c'A' <= byte <= c'Z' or c'0' <= byte <= c'9' or byte == c'_':
                if name <= 0xFFFF:
                    name = name << 8 | byte
            elif not is_letter(byte):
                break
            at += 1
        if name == OTHER and at - start <= 2:  # typed without capitals
            name = self.text[start] - 0x20
            if at - start == 2:
                name = name << 8 | (self.text[start + 1] - 0x20)
        while at < self.length and self.text[at] <= c' ':
            at += 1
        if at == self.length or self.text[at] != c'[':
            return self.skip_stray(at)
        self.name = name
        self.end = at
        return 0

    cdef int skip_stray(self, Py_ssize_t stop) except -1:
        rest = REST_OF_TEXT.match(self.data, self.end) if self.after_text else None
        if rest is not None:
            self.end = rest.end()
            return 0
        if self.error is None:
            stray = self.data[self.end : self.end + 20].decode("utf-8", "replace")
            self.fail(f"expected a property such as B[dd], found {stray!r}; repair the record")
        self.after_text = False
        self.end = stop
        return 0

    cdef int read_value(self) except -1:
        cdef Py_ssize_t start = self.end + 1
        cdef Py_ssize_t stop = self.closing_bracket(start)
        if stop < 0:
            self.end = self.length
            return self.fail("the file ends inside a value; it may have been cut short")
        self.end = stop + 1
        if self.name == NO_NAME:
            return self.fail("a value has no property name; repair the record")
        self.after_text = self.name not in (B, W, P, V, R, AB, AW, AE, GM, KM, RE, SZ)
        if self.keeping and (not self.after_text or self.name == HA):
            self.keep(self.text[start:stop])
        return 0

    cdef Py_ssize_t closing_bracket(self, Py_ssize_t start) noexcept:
        cdef const unsigned char* found
        cdef Py_ssize_t at, before
        while True:
            found = <const unsigned char*>memchr(self.text + start, c']', self.length - start)
            if found == NULL:
                return -1
            at = before = found - self.text
            while before > start and self.text[before - 1] == c'\\':
                before -= 1
            if (at - before) % 2 == 0:
                return at
            start = at + 1

    cdef int keep(self, bytes value) except -1:
        cdef int name = self.name
        if name == B or name == W:
            if len(self.moves) == NODE_LIMIT:
                return self.fail(f"it has more than {MAX_NODES:,} moves; shorten the record")
            self.colors.append(1 if name == B else -1)
            self.moves.append(value)
            self.visits.append(b"")
            self.values.append(b"")
            self.rewards.append(b"")
        elif name == P:
            self.node_visits = value
        elif name == V:
            self.node_value = value
        elif name == R:
            self.node_reward = value
        elif name == AB or name == AW or name == AE:
            if len(self.setup) == SETUP_LIMIT:
                return self.fail(f"it has more than {MAX_SETUP:,} set-up stones; shorten the record")
            self.setup.append((self.moves_before_node, (name == AB) - (name == AW), value))
        elif value.strip():
            header = self.late_header if self.depth > 1 and self.moves_before_node else self.header
            header.setdefault(chr(name >> 8) + chr(name & 0xFF), value.strip())
        return 0

    cdef int finish_node(self) except -1:
        cdef Py_ssize_t last = len(self.moves) - 1
        if last >= self.moves_before_node:
            self.visits[last] = self.node_visits
            self.values[last] = self.node_value
            self.rewards[last] = self.node_reward
            self.moves_before_node = last + 1
        self.node_visits = self.node_value = self.node_reward = b""
        return 0

    cdef int fail(self, str cause) except -1:
        if self.error is None:
            self.error = cause
            self.error_move = self.moves_before_node + 1
        self.keeping = False
        return 0
