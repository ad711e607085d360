"""Launching a module of scenarios on two real ranks. Each scenario leaves a report from each."""

import asyncio
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))


def launch(module, root):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", module.__name__, root]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=environment, stderr=subprocess.PIPE, text=True
    ) as torchrun:
        try:
            _, errors = torchrun.communicate()
        finally:
            torchrun.terminate()  # It ends its ranks, which a kill would leave behind.
    assert torchrun.returncode == 0, errors
    return root


def assert_passed(root, scenario):
    for rank in range(2):
        trouble = json.loads((root / f"{scenario}.{rank}.json").read_text())
        assert trouble is None, f"rank {rank}: {trouble}"


def report(folder, trouble):
    Path(f"{folder}.{RANK}.json").write_text(json.dumps(trouble))


def play(scenarios, root, check=lambda: None):
    """On a rank: run each scenario, and then `check`."""
    for name, function in scenarios.items():
        try:
            asyncio.run(function(root / name))
            check()
        except BaseException:
            report(root / name, traceback.format_exc())
        else:
            report(root / name, None)
