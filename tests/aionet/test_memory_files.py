"""Files in memory, on a Python that was built against an old C library, as conda's is."""

import resource
import subprocess
import sys

import pytest

from aionet._sockets.memory_files import memfd_create

WITHOUT_THE_NAMES = """
import fcntl, os
for module in fcntl, os:
    for name in dir(module):
        if "SEAL" in name or name.lower().startswith(("memfd_", "mfd_")):
            delattr(module, name)

from aionet._sockets.memory_files import Mailbox, hand_over, memory_file
with memory_file(4096) as sent, Mailbox() as mailbox:
    assert not os.get_inheritable(sent)
    hand_over(sent, mailbox.ticket)
    with mailbox.collect(4096) as received:
        assert os.path.sameopenfile(sent, received)
"""


def test_a_file_is_handed_over_by_a_python_that_has_no_names_for_it():
    subprocess.run([sys.executable, "-c", WITHOUT_THE_NAMES], check=True)


def test_running_out_of_descriptors_is_an_os_error():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match="Too many open files"):  # noqa: PT012
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            memfd_create("none")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
