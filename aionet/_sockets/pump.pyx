"""Moves bytes between one connection and a channel's queues."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.errno cimport EAGAIN, EINTR, errno
from libc.string cimport memset
from posix.uio cimport iovec

import asyncio
import os

from aionet._errors import ProtocolError
from aionet._sockets.link import Link

cdef extern from "<sys/socket.h>" nogil:
    int MSG_NOSIGNAL
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    ssize_t recv(int, void*, size_t, int)
    ssize_t sendmsg(int, const msghdr*, int)

cdef enum:
    # One peer's share of a loop turn.
    READ_BYTES = 1048576
    READ_MESSAGES = 1024
    WRITE_BYTES = 4194304
    MAX_BUFFERS = 64
    # A shorter copy takes less time than getting the GIL back from a busy thread.
    GIL_BYTES = 262144
    WOULD_BLOCK = -1

# A queue that is more than half full looks for room this often.
_ROOM_POLL_SECONDS = 0.05

cdef int _forks = 0


def _count_fork():
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


cdef inline Py_ssize_t _checked(Py_ssize_t count, int code) except -2:
    global errno
    if count < 0 and code != EAGAIN and code != EINTR:
        errno = code
        PyErr_SetFromErrno(OSError)
    return count


@cython.final
cdef class Pump:
    """Lives as long as its connection. It tells its channel what happens through callbacks."""

    cdef readonly object _link
    cdef public bint _can_write
    cdef object _outbox, _parser, _inbox, _loop, _resumption
    cdef object _on_input, _on_control, _on_output, _on_break, _on_violation
    cdef bint _is_open, _is_plain, _awaits_room
    cdef int _descriptor, _forks

    def __init__(
        self, link, outbox, parser, inbox, *, on_input, on_control, on_output, on_break,
        on_violation,
    ):
        self._link, self._outbox, self._parser, self._inbox = link, outbox, parser, inbox
        self._on_input, self._on_control, self._on_output = on_input, on_control, on_output
        self._on_break, self._on_violation = on_break, on_violation
        self._loop = asyncio.get_running_loop()
        self._is_plain, self._descriptor, self._forks = type(link) is Link, link.descriptor, _forks
        self._can_write = self._is_open = link.is_attached = True
        link.when_readable(self._read)
        if link.has_input:
            self._resume_soon()

    def write(self):
        """Write what the kernel takes now, and the rest when it takes more."""
        cdef Py_ssize_t count, budget = WRITE_BYTES
        cdef bint is_blocked = False
        link, outbox = self._link, self._outbox
        try:
            while self._can_write and not is_blocked:
                buffers = outbox.gather()
                if not buffers and (self._is_plain or not link.has_output):
                    break
                count = self._send(buffers) if budget > 0 else WOULD_BLOCK
                is_blocked = count == WOULD_BLOCK
                outbox.advance(max(count, 0))
                budget -= count
        except OSError:
            # The break is reported by `_read`, once all that the peer sent has been taken in.
            self._can_write = False
        if is_blocked != self._awaits_room:
            self._awaits_room = is_blocked
            link.when_writable(self.write if is_blocked else None)
        if self._on_output is not None:
            self._on_output(not link.has_output)

    cdef Py_ssize_t _send(self, list buffers) except -2:
        cdef iovec[MAX_BUFFERS] parts
        cdef msghdr message
        cdef Py_ssize_t size = 0, count
        if not self._is_plain or self._forks != _forks:
            try:
                return self._link.send(buffers)
            except BlockingIOError:
                return WOULD_BLOCK
        memset(&message, 0, sizeof(message))
        message.msg_iov, message.msg_iovlen = parts, min(len(buffers), <Py_ssize_t>MAX_BUFFERS)
        for count in range(<Py_ssize_t>message.msg_iovlen):
            buffer = buffers[count]
            if type(buffer) is bytes:
                parts[count].iov_base = <char*>buffer
            else:
                parts[count].iov_base = PyMemoryView_GET_BUFFER(buffer).buf
            parts[count].iov_len = len(buffer)
            size += parts[count].iov_len
        if size <= GIL_BYTES:
            count = sendmsg(self._descriptor, &message, MSG_NOSIGNAL)
        else:
            with nogil:
                count = sendmsg(self._descriptor, &message, MSG_NOSIGNAL)
        return _checked(count, errno)

    cdef Py_ssize_t _receive(self, object space) except -2:
        cdef Py_ssize_t size = len(space), count
        if not self._is_plain or self._forks != _forks:
            try:
                return self._link.recv_into(space)
            except BlockingIOError:
                return WOULD_BLOCK
        cdef void* target = PyMemoryView_GET_BUFFER(space).buf
        if size <= GIL_BYTES:
            count = recv(self._descriptor, target, size, 0)
        else:
            with nogil:
                count = recv(self._descriptor, target, size, 0)
        return _checked(count, errno)

    def close(self):
        self._is_open = self._can_write = self._awaits_room = False
        self._stop_waiting()
        self._link.close()

    def _read(self):
        if not self._is_open:  # Its descriptor may be another's by now.
            return
        try:
            problem = self._take_input()
            self._parser.release_buffer()
            if self._is_open:
                self._on_input()
        except (ProtocolError, MemoryError) as error:
            self._on_violation(str(error) or "there is no memory for its message")
            return
        if problem and self._is_open:
            self._on_break("its host stopped answering" if self._link.vanished else problem)

    cdef str _take_input(self):
        """Returns why the connection is over, or ""."""
        link, parser = self._link, self._parser
        cdef Py_ssize_t count, budget = READ_BYTES
        last_message = parser.received + READ_MESSAGES
        if parser.wanted and not self._parse():
            return ""
        while True:
            space = parser.space()
            try:
                count = self._receive(space)
            except OSError as error:
                return str(error)
            if count == WOULD_BLOCK:
                return ""
            if count == 0:
                return "the connection closed"
            is_drained = count < len(space)
            parser.advance(count)
            budget -= count
            if not self._parse() or is_drained:
                return ""
            if budget <= 0 or parser.received >= last_message:
                if link.has_input:
                    self._resume_soon()
                return ""

    cdef bint _parse(self) except -1:
        """False if reading has to stop."""
        while (frame := self._parser.parse()) is not None:
            self._on_control(frame)
            if not self._is_open:
                return False
        if self._parser.wanted:
            self._link.when_readable(None)
            self._stop_waiting()
            self._inbox.on_room = self._resume_soon
            self._resumption = self._loop.call_later(_ROOM_POLL_SECONDS, self._resume)
            return False
        return True

    def _resume_soon(self):
        self._stop_waiting()
        self._resumption = self._loop.call_soon(self._resume)

    def _resume(self):
        self._stop_waiting()
        if self._inbox.has_room(self._parser.wanted):
            self._link.when_readable(self._read)
        self._read()

    cdef _stop_waiting(self):
        self._inbox.on_room = None
        if self._resumption is not None:
            self._resumption.cancel()
            self._resumption = None
