import importlib.metadata
import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from training import _distribution

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["atari", "flights", "prometheus", "s3", "tensorboard"])
def test_once_installed_it_names_the_extras_own_packages(extra):
    cause, command = _distribution.missing(extra, "this").split(" Run: ")
    assert cause == f"this needs the {extra!r} extra."
    pip, install, *packages = shlex.split(command)
    assert (pip, install) == ("pip", "install")
    wanted = PROJECT["optional-dependencies"][extra]
    assert list(map(Requirement, packages)) == list(map(Requirement, wanted))


def test_from_a_bare_clone_it_names_the_clone(monkeypatch):
    monkeypatch.setattr(_distribution, "DISTRIBUTION", "aionet-never-installed")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version(_distribution.DISTRIBUTION)
    assert _distribution.missing("s3", "this").endswith(
        "Run: pip install '.[s3]', in aionet's clone"
    )
