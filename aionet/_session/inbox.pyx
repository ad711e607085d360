"""A receiver's queues: one for each peer, bounded in bytes, and served in turn."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject

from aionet._session.pacer cimport Pacer, now_nanoseconds

from collections import deque

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void*)

cdef enum:
    KEPT_ENTRIES = 8192
    # A message may hold a gigabyte, which must not end up in a log or a terminal.
    SHOWN_CHARACTERS = 1000


@cython.final
@cython.freelist(8)
cdef class Message:
    # `inspect.signature` reads a compiled class's signature from the start of its docstring.
    "Message(sender, data)\n--\n\nWhat a sender sent (`data`), and that sender's name (`sender`)."

    cdef readonly str sender
    cdef readonly object data

    def __init__(self, str sender not None, data):
        self.sender, self.data = sender, data

    def __repr__(self):
        shown = repr(self.data)
        if len(shown) > SHOWN_CHARACTERS:
            shown = shown[:SHOWN_CHARACTERS] + "..."
        return f"Message(sender={self.sender!r}, data={shown})"


cdef inline Message _pop_message(Inbox inbox):
    cdef Message message = Message.__new__(Message)
    message.sender = inbox.name
    message.data = inbox.pop()
    return message


@cython.final
cdef class Inbox:
    """One peer's decoded messages, then the error that stands for the end of its stream."""

    def __cinit__(self, str name, int64_t limit):
        self.name, self.limit = name, limit

    def __dealloc__(self):
        cdef Py_ssize_t index
        for index in range(self.count):
            Py_DECREF(<object>self._ring[(self._first + index) & (self._capacity - 1)].data)
        PyMem_Free(self._ring)

    def join(self, InboxLine line):
        self._line = line

    cpdef bint has_room(self, int64_t size) noexcept:
        return self.count == 0 or size <= self.limit - self.held_bytes

    cpdef int push(self, object data, int64_t cost) except -1:
        if self.count == self._capacity:
            self._resize(max(2 * self._capacity, 16))
        if not self._in_line:
            self._line_up()
        cdef Entry* entry = &self._ring[(self._first + self.count) & (self._capacity - 1)]
        Py_INCREF(data)
        entry.data, entry.cost = <PyObject*>data, cost
        self.count += 1
        self.held_bytes += cost
        return 0

    def finish(self, ending):
        self.ending = ending
        if not self._in_line:
            self._line_up()

    cpdef object pop(self):
        if self.count == 0:
            raise IndexError("the inbox is empty")
        cdef Entry* entry = &self._ring[self._first]
        data = <object>entry.data
        Py_DECREF(data)
        self._first = (self._first + 1) & (self._capacity - 1)
        self.count -= 1
        self.held_bytes -= entry.cost
        if self.count:
            # Among many senders, the next message has left the cache by the time of its turn.
            prefetch(self._ring[self._first].data)
            prefetch(<char*>self._ring[self._first].data + 64)
            prefetch(&self._ring[(self._first + 4) & (self._capacity - 1)])
        elif self._capacity > KEPT_ENTRIES:
            self._resize(16)
        # Waiting for half keeps a full queue from costing a system call for each message.
        if self.on_room is not None and self.held_bytes <= self.limit // 2:
            on_room, self.on_room = self.on_room, None
            on_room()
        return data

    def pop_message(self):
        return _pop_message(self)

    cdef int _resize(self, Py_ssize_t capacity) except -1:
        cdef Py_ssize_t index
        cdef Entry* ring = <Entry*>PyMem_Malloc(capacity * sizeof(Entry))
        if ring == NULL:
            raise MemoryError("cannot grow a receive queue")
        for index in range(self.count):
            ring[index] = self._ring[(self._first + index) & (self._capacity - 1)]
        PyMem_Free(self._ring)
        self._ring, self._capacity, self._first = ring, capacity, 0
        return 0

    cdef int _line_up(self) except -1:
        if self._line is not None:
            self._line._inboxes.append(self)
            self._in_line = True
        return 0


@cython.final
cdef class InboxLine(Pacer):
    """The line of inboxes that have a message or an ending to give."""

    def __cinit__(self):
        self._inboxes = deque()

    def take(self):
        """The next message; None if there is none, an ending is next, or others should run."""
        if now_nanoseconds() > self.deadline:
            return None
        cdef Inbox inbox = self._next()
        return None if inbox is None or inbox.count == 0 else self._serve(inbox)

    def take_many(self, Py_ssize_t limit):
        """Up to `limit` messages. It stops at an ending."""
        cdef list messages = []
        cdef Inbox inbox
        while len(messages) < limit:
            inbox = self._next()
            if inbox is None or inbox.count == 0:
                break
            messages.append(self._serve(inbox))
        return messages

    def take_finished(self):
        """The next inbox, if only its ending is left; else None."""
        cdef Inbox inbox = self._next()
        if inbox is None or inbox.count:
            return None
        self._front = None
        return inbox

    def leave(self, Inbox inbox):
        """Take a finished inbox out of the line."""
        if inbox is self._front:
            self._front = None
        elif inbox in self._inboxes:
            self._inboxes.remove(inbox)

    cdef Inbox _next(self):
        while True:
            if self._front is None:
                if not self._inboxes:
                    return None
                self._front = <Inbox>self._inboxes.popleft()
            if self._front.count or self._front.ending is not None:
                return self._front
            self._front._in_line = False
            self._front = None

    cdef object _serve(self, Inbox inbox):
        if self._inboxes:
            self._inboxes.append(inbox)
            self._front = None
        return _pop_message(inbox)
