"""A fork waits for every core's lock, so that the child gets whole buffers that it can use.

It is compiled so that no signal handler can raise between taking the locks and releasing them.
"""

import os
import threading
import weakref

cdef set references = set()
cdef list held = []
cdef object forking = threading.RLock()  # no core is made, and so none locked, during a fork


def watch(core):
    """Call the core's `before_fork`, `after_fork` and `enter_child` for as long as it lives."""
    with forking:
        references.add(weakref.ref(core, references.discard))


def hold_all():
    forking.acquire()
    for reference in references.copy():
        core = reference()
        if core is not None:
            held.append(core)
            core.before_fork()


def release_all():
    cores = held.copy()
    held.clear()
    for core in cores:
        core.after_fork()
    forking.release()
    return cores


def release_in_child():
    for core in release_all():
        core.enter_child()


os.register_at_fork(before=hold_all, after_in_parent=release_all, after_in_child=release_in_child)
