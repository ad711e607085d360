"""Lets a class that repeats another's calls take their explanations, so each is written once."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

_C = TypeVar("_C", bound=type)

_SECTION = re.compile(r"^(Args|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    \S.*(?:\n     .*)*", re.MULTILINE)


def explained_by(source: type, common: str) -> Callable[[_C], _C]:
    """Complete each public method's docstring from that of `source`'s method of the same name.

    A docstring of one line gets the source's later paragraphs. All get the `Args:` that they
    lack, and the other `Raises:`, from the source and from `common`. So does the class's own
    docstring, from the source alone, if it has no `Args:`.
    """

    def complete(cls: _C) -> _C:
        if cls.__doc__ and "Args:" not in cls.__doc__:
            texts = [inspect.cleandoc(each.__doc__ or "") for each in (cls, source)]
            cls.__doc__ = _merged([*texts, ""], list(inspect.signature(cls).parameters))
        for name, call in vars(cls).items():
            if not name.startswith("_") and inspect.isfunction(call) and call.__doc__:
                other = getattr(source, name).__doc__ if hasattr(source, name) else ""
                texts = [inspect.cleandoc(text) for text in (call.__doc__, other, common)]
                call.__doc__ = _merged(texts, list(inspect.signature(call).parameters))
        return cls

    return complete


def _merged(texts: list[str], arguments: list[str]) -> str:
    own, other, _ = (_SECTION.sub("", text).strip().split("\n\n") for text in texts)
    entries: dict[str, list[str]] = {"Args": [], "Raises": []}
    for title, body in (section for text in texts for section in _SECTION.findall(text)):
        entries[title] += _ENTRY.findall(body)
    first = {entry.partition(":")[0].strip(): entry for entry in reversed(entries["Args"])}
    entries["Args"] = [first[name] for name in arguments if name in first]
    sections = ["\n".join([f"{title}:", *lines]) for title, lines in entries.items() if lines]
    return "\n\n".join([own[0], *(own[1:] or other[1:]), *sections])
