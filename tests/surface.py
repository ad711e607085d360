"""Lists everything that users may rely on: names, arguments, defaults, flags and settings.

After adding to it on purpose: `python -m tests.surface > tests/fixtures/surface.txt`.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re

from training._cli.dispatch import _build_parser
from training._cli.server_config import ServerConfig, TableConfig
from training._recipes import RECIPES, load_recipe

PACKAGES = ("aionet", "rbcore", "training")
PROTOCOLS = {
    *("__aenter__", "__aiter__", "__call__", "__enter__"),
    *("__getitem__", "__iter__", "__len__"),
}
# Users are handed these and do not make them, so their constructors are no promise.
HANDED_OUT = {
    *("Message", "PeerStats", "EpochEvent", "RunResult", "StepEvent", "Actor", "Run"),
    *("Game", "Model", "Slot", "SlotBatch", "Window"),
}


def public_modules(name):
    module = importlib.import_module(name)
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(f"{name}.{child.name}")


def arguments(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in constructor
        return ""
    bare = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def describe(name, value):
    if not callable(value) or name.rpartition(".")[2] in HANDED_OUT:
        return name
    return f"{name}{arguments(value)}{' async' * inspect.iscoroutinefunction(value)}"


def is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def assigned_attributes(cls):
    """Those that instances get in Python code. A compiled class declares all of its own."""
    if not inspect.getfile(cls).endswith(".py"):
        return set()
    return {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


def members(name, cls):
    own = [base for base in cls.__mro__ if is_ours(base)]
    names = {member for base in own for member in (*vars(base), *assigned_attributes(base))}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for member in sorted(names):
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            yield describe(f"{name}.{member}", getattr(cls, member, None))


def exports(module, seen):
    for short in sorted(getattr(module, "__all__", ())):
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if (first := seen.setdefault(value, name)) != name:
            yield f"{name} = {first}"
            continue
        yield describe(name, value)
        if inspect.isclass(value):
            yield from members(name, value)
            if issubclass(value, Exception):
                yield f"{name} is {', '.join(base.__name__ for base in value.__bases__)}"


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif action.help != argparse.SUPPRESS and action.dest != "help":
            words = [parser.prog, *action.option_strings]
            if action.nargs != 0:
                words.append(action.metavar or action.dest.upper())
            yield " ".join(words)


def settings():
    kinds = {f"recipe {name}": load_recipe(name).defaults for name in RECIPES}
    for kind, cls in {**kinds, "serve": ServerConfig, "serve table": TableConfig}.items():
        for field in dataclasses.fields(cls):
            yield f"{kind}: {field.name}"


def surface():
    modules = [module for package in PACKAGES for module in public_modules(package)]
    seen = {}
    return [
        *(line for module in modules for line in exports(module, seen)),
        *flags(_build_parser()),
        *settings(),
    ]


if __name__ == "__main__":
    print(*surface(), sep="\n")
