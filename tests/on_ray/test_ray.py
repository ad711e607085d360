import re
import subprocess
import sys

import pytest

import rbcore.ray
import training
from tests.on_ray.isolation import SECONDS, run_isolated


@pytest.mark.timeout(SECONDS + 30)
@pytest.mark.parametrize("chosen", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_shards_and_actors_on_a_cluster_of_two_nodes(chosen):
    output = run_isolated("-m", "pytest", "-qxm", chosen, "tests/on_ray/on_cluster.py")
    print(output)
    assert re.search(r"^\d+ passed, \d+ deselected in ", output, re.MULTILINE)


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def test_without_ray_the_error_names_the_extra(without_ray):
    with pytest.raises(ImportError, match="the 'ray' extra"):
        rbcore.ray.Shards(dict, 2)
    with pytest.raises(ImportError, match="the 'ray' extra"):
        training.Actors(print, 2, engine="ray")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"make_tables": {}}, TypeError, "without calling it"),
        ({"count": 0}, ValueError, "at least 1"),
        ({"count": 257}, ValueError, "at most 256"),
        ({"host": None}, TypeError, "host must be a string"),
        ({"host": "127.0.0.1:80"}, ValueError, "with no port"),
        ({"host": "0.0.0.0"}, ValueError, "Pass token="),
        ({"host": "::"}, ValueError, "Pass token="),
        ({"host": "learner.invalid"}, ValueError, "Pass token="),
        ({"token": ""}, ValueError, "token must be"),
        ({"journal": True}, ValueError, "Pass snapshot_dir="),
        ({"jornal": True}, TypeError, "jornal"),
    ],
)
def test_bad_arguments_are_refused_before_ray_is_loaded(without_ray, arguments, kind, words):
    with pytest.raises(kind, match=words):
        rbcore.ray.Shards(**{"make_tables": dict, "count": 2, **arguments})


def test_a_tls_context_is_refused_with_the_way_to_pass_one(without_ray, tls):
    with pytest.raises(TypeError, match="a function that makes the context"):
        rbcore.ray.Shards(dict, 2, ssl=tls.server)


def test_a_folder_with_more_shards_is_refused(without_ray, tmp_path):
    (tmp_path / "shard-2").mkdir()
    with pytest.raises(ValueError, match="more than 2 shards"):
        rbcore.ray.Shards(dict, 2, snapshot_dir=tmp_path)


def test_an_unknown_engine_is_refused():
    with pytest.raises(training.SetupError, match='"local" or "ray"'):
        training.Actors(print, 2, engine="slurm")


def test_importing_the_packages_does_not_load_ray():
    code = (
        "import sys, rbcore, rbcore.ray, training; training.Actors(print, 1); "
        "training.ReplayLoader; assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
