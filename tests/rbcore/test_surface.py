import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import rbcore
from rbcore import middleware


def stubbed_parameters(cls):
    stub = Path(rbcore.__file__).with_name(cls.__module__.removeprefix("rbcore.") + ".pyi")
    classes = (node for node in ast.parse(stub.read_text()).body if isinstance(node, ast.ClassDef))
    functions = next(node for node in classes if node.name == cls.__name__).body
    arguments = next(function for function in functions if function.name == "__init__").args
    for argument in *arguments.args, *arguments.kwonlyargs:
        argument.annotation = None
    return ast.unparse(arguments).removeprefix("self, ")


@pytest.mark.parametrize("cls", [rbcore.ReplayBuffer, rbcore.TransitionBuffer])
def test_help_shows_the_constructor_that_the_stub_has(cls):
    signature = inspect.signature(cls)
    assert str(signature) == f"({stubbed_parameters(cls)})"
    defaults = {name: p.default for name, p in signature.parameters.items() if name != "capacity"}
    assert repr(cls(4, **defaults)) == repr(cls(4))
    assert "--" not in cls.__doc__


def test_only_the_documented_modules_are_public_and_each_lists_its_names():
    def public(package):
        return {m.name for m in pkgutil.iter_modules(package.__path__) if m.name[0] != "_"}

    assert public(rbcore) == {"buffer", "middleware", "ray", "sb3", "service", "utils"}
    for name in public(rbcore) | {f"middleware.{name}" for name in public(middleware)}:
        module = importlib.import_module(f"rbcore.{name}")
        assert all(hasattr(module, exported) for exported in module.__all__)


def test_the_priority_middleware_shows_none_of_its_hooks():
    methods = {name for name in dir(middleware.PriorityExperienceReplay) if name[0] != "_"}
    assert methods == {"push", "sample", "update", "state_dict", "load_state_dict"}


def test_a_sampler_of_the_users_own_is_refused():
    class Newest:
        def sample(self, count):
            return range(count)

    with pytest.raises(TypeError, match=r"such as rbcore\.Prioritized"):
        rbcore.ReplayBuffer(4, sampler=Newest())


def test_a_transition_buffer_sends_windows_and_groups_to_a_replay_buffer():
    buffer = rbcore.TransitionBuffer(4)
    with pytest.raises(TypeError, match="ReplayBuffer"):
        buffer.sample_windows(1, length=2, by="episode")
    with pytest.raises(TypeError, match="ReplayBuffer"):
        buffer.sample_groups(1, by="episode")
