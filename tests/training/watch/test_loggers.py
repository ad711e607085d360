"""The programs of docs/howto/loggers.md, with the real libraries, where no packet can leave."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.namespaces import _namespace, require_namespaces
from tests.training.line import read_curve

ROOT = Path(__file__).parents[3]
SETUP, WANDB, MLFLOW = re.findall(
    r"^```python.*?\n(.*?)^```$",
    (ROOT / "docs/howto/loggers.md").read_text(),
    re.DOTALL | re.MULTILINE,
)
MLFLOW_READER = """
import json
client = mlflow.MlflowClient()
[stored] = client.search_runs([run.info.experiment_id])
points = client.get_metric_history(stored.info.run_id, "train_Loss")
print(json.dumps(sorted((point.step, point.value) for point in points)))
"""
WANDB_READER = """
import json, pathlib, struct
from wandb.proto.wandb_internal_pb2 import Record

# After its header, the file is a LevelDB log: a checksum, a length, a kind, and that many bytes.
[path] = pathlib.Path("wandb").glob("offline-run-*/*.wandb")
data, at, points = path.read_bytes(), 7, []
while at < len(data):
    _, size, kind = struct.unpack_from("<IHB", data, at)
    assert kind == 1, "only a file of over 32 KiB splits records"
    record, at = Record.FromString(data[at + 7 : at + 7 + size]), at + 7 + size
    if row := {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}:
        points.append((row["epoch"], row["train_Loss"]))
print(json.dumps(points))
"""


@pytest.mark.parametrize(
    "program", [WANDB + WANDB_READER, MLFLOW + MLFLOW_READER], ids=["wandb", "mlflow"]
)
def test_the_logger_stores_the_curve_in_one_run(program, tmp_path):
    require_namespaces()
    (tmp_path / "example.py").write_text(SETUP + program)
    variables = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
    }
    with _namespace() as name:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        command = ["ip", "netns", "exec", name, sys.executable, "example.py"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(row["train_Loss"]) for row in read_curve(tmp_path / "runs/logged")]
    points = json.loads(done.stdout.splitlines()[-1])
    assert points == [[epoch, losses[epoch - 1]] for epoch in (1, 2, 3)]
