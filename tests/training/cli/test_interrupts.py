"""An interrupted command waits for a save, unless it is interrupted again."""

import signal
import subprocess
import sys

import pytest

from tests.waiting import PATIENCE

SAVER = """
import select, sys
from training._cli import interrupts

async def work():
    with interrupts.saving():
        print("saving", flush=True)
        # Python would not act on a signal that came just before a read that blocks.
        while not select.select([sys.stdin], [], [], 0.01)[0]:
            pass
        print("saved", flush=True)

interrupts.run(work, grace=0.01)
"""


@pytest.mark.parametrize("again", [False, True])
def test_a_save_outlasts_the_grace_but_not_a_second_signal(again):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SAVER], text=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "still saving" in process.stderr.readline()
        if again:
            process.send_signal(signal.SIGINT)
        else:
            print(file=process.stdin, flush=True)
        assert process.wait(PATIENCE) == 130
        assert process.stdout.read() == ("" if again else "saved\n")
