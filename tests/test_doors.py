import os
import subprocess
import sys

import pytest

from tools.doors import check
from tools.releases import ROOT

CONTRACTS = """
[[tool.importlinter.contracts]]
type = "layers"
layers = ["training", "rbcore", "aionet"]

[[tool.importlinter.contracts]]
type = "layers"
containers = ["rbcore"]
layers = ["_high", "_left | _right", "_low"]
"""


@pytest.fixture
def faults(tmp_path):
    def faults_in(name, code):
        (tmp_path / "pyproject.toml").write_text(CONTRACTS)
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f'"""Two\nlines."""\n{code}\n')
        return check(tmp_path)

    return faults_in


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("rbcore/a.py", "import aionet._codec"),
        ("rbcore/a.py", "import os, aionet._codec.wire as wire"),
        ("rbcore/a.py", "from aionet._codec import Encoder"),
        ("rbcore/a.py", "from aionet import _codec"),
        ("rbcore/a.py", "from aionet import (\n    Sender,  # (public)\n    _codec as c,\n)"),
        ("rbcore/a.py", "from aionet import Sender, \\\n    _codec"),
        ("rbcore/a.py", "from aionet._internals import x"),
        ("rbcore/a.py", "encoder = aionet._codec.Encoder()"),
        ("rbcore/a.py", "importlib.import_module('aionet._codec')"),
        ("rbcore/a.pyi", "from aionet._codec import Encoder"),
        ("rbcore/a.pyx", "from aionet._codec.wire cimport Tag"),
        ("rbcore/a.pyx", "cimport aionet._codec.wire as wire"),
        ("training/a/b.pxd", "from rbcore cimport _store"),
        ("training/a/b.pyx", "    from rbcore._store import Ledger"),
        ("training/a/b.py", "from rbcore.service._table import Turns"),
        ("training/a/b.py", "from rbcore.service import _table"),
        ("examples/a.py", "from aionet._internal import together"),
        ("examples/a.py", "from training import _cli"),
    ],
)
def test_a_private_name_of_another_package_is_refused(faults, name, code):
    (fault,) = faults(name, code)
    assert fault.startswith(f"{name}:3: ")
    assert "is private; use a public name" in fault


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("aionet/a.pyx", "from rbcore import ReplayBuffer"),
        ("rbcore/a.pxd", "cimport training.sources"),
        ("rbcore/_low/a.pyx", "from rbcore._high.b cimport B"),
        ("rbcore/_low/a.pyx", "from .._high cimport b"),
        ("rbcore/_left/a.pyx", "from rbcore._right.b cimport B"),
    ],
)
def test_a_cython_file_may_not_import_against_the_layers(faults, name, code):
    (fault,) = faults(name, code)
    assert fault.startswith(f"{name}:3: ")
    assert "not in a lower layer" in fault


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("rbcore/a.py", "from aionet._internal import together"),
        ("rbcore/a.py", "from aionet import _internal, __doc__"),
        ("rbcore/a.py", '# like aionet._codec\n"""\nimport aionet._codec\n"""'),
        ("rbcore/_high/a.pyx", "from rbcore._low.b cimport B\nfrom rbcore._high cimport c"),
        ("training/a.pyx", "from rbcore._internal cimport prefetch\ncimport numpy._core"),
        ("training/a.pyi", "from ._b import C"),
        ("examples/a.py", "from rbcore.service import Table"),
    ],
)
def test_public_names_doors_and_a_packages_own_modules_pass(faults, name, code):
    assert faults(name, code) == []


def test_the_command_fails_and_names_the_line(faults, tmp_path):
    (fault,) = faults("rbcore/a.py", "import aionet._codec")
    result = subprocess.run(
        [sys.executable, "-m", "tools.doors"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (1, f"{fault}\n")
