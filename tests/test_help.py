"""`help()` explains every public call, and each main class's example runs."""

import ast
import inspect
import pkgutil
import re
import textwrap

import pytest

from tests.surface import HANDED_OUT, PACKAGES, is_ours, public_modules

MAIN_CLASSES = {
    "aionet": "Sender Receiver Server Client BlockingClient Batched",
    "rbcore": "ReplayBuffer TransitionBuffer VectorRecorder Ragged DequeBuffer",
    "rbcore.sb3": "ReplayBuffer",
    "rbcore.service": "Table ReplayServer ReplayClient BlockingReplayClient RolloutQueue",
    "training": "EpochRunner Trainer ErrorRecorder Metric ReplayLoader MixedLoader Actors",
}


def public_calls():
    found = {}
    for module in (module for package in PACKAGES for module in public_modules(package)):
        for short in getattr(module, "__all__", ()):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            found.setdefault(value, name)
            for base in filter(is_ours, value.__mro__ if inspect.isclass(value) else ()):
                for member in vars(base):
                    if not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                        found.setdefault(getattr(value, member), f"{name}.{member}")
    return {name: value for value, name in found.items()}


def arguments_of(call):
    if not callable(call):  # a module, or an object such as `fastcopy`
        return set()
    if inspect.isclass(call) and (call.__name__ in HANDED_OUT or issubclass(call, Exception)):
        return set()
    return set(inspect.signature(call).parameters) - {"self"}


def gaps_in(call):
    """`Args:` may explain several in one entry, as `token, ssl: ...` does."""
    text, arguments = inspect.getdoc(call) or "", arguments_of(call)
    section = re.search(r"^Args:\n((?:    .*\n?)+)", text, re.MULTILINE)
    heads = re.findall(r"^    ([\w*, ]+):", section[1] if section else "", re.MULTILINE)
    explained = set(re.findall(r"\w+", " ".join(heads)))
    waits = inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call)
    gaps = [f"explain {name}" for name in sorted(arguments - explained)]
    gaps += [f"{name} is no argument" for name in sorted(explained - arguments)]
    if not text:
        gaps.append("write a docstring")
    if (arguments or waits) and "raise" not in text.lower():
        gaps.append("say what it raises")
    if waits and "cancel" not in text.lower():
        gaps.append("say what cancelling does")
    return gaps


@pytest.mark.parametrize("package", ["aionet", "rbcore", "rbcore.service", "training"])
def test_every_public_call_explains_its_arguments_errors_and_cancelling(package):
    calls = {
        name: call
        for name, call in public_calls().items()
        if name.startswith(f"{package}.")
        and name.startswith("rbcore.service.") == (package == "rbcore.service")
    }
    assert len(calls) > 10
    gaps = [f"{name}: {'; '.join(gaps)}" for name, call in calls.items() if (gaps := gaps_in(call))]
    assert not gaps, "\n".join(gaps)


def test_the_check_finds_each_kind_of_gap():
    async def call(size, timeout):
        """Wait for `timeout`.

        Args:
            size, count: how many.
        """

    assert gaps_in(call) == [
        "explain timeout",
        "count is no argument",
        "say what it raises",
        "say what cancelling does",
    ]


@pytest.mark.parametrize(
    "name", [f"{module}.{each}" for module, names in MAIN_CLASSES.items() for each in names.split()]
)
async def test_a_main_classs_example_runs(name, tmp_path, monkeypatch):
    """It has its own imports, and may use `await` as `python -m asyncio` allows."""
    text = inspect.getdoc(pkgutil.resolve_name(name))
    example = re.search(r"^Example::\n((?:\n|    .*)+)", text, re.MULTILINE)
    assert example, "it has no block under `Example::`"
    assert name.rpartition(".")[2] in example[1]
    monkeypatch.chdir(tmp_path)
    code = compile(textwrap.dedent(example[1]), name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if (running := eval(code, {"__name__": "example"})) is not None:
        await running
