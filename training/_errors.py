"""The errors of `training`, and the argument checks that its classes share."""

import numbers
from collections.abc import Iterable


class SetupError(ValueError):
    """The run cannot work as it was set up. No failure budget skips this."""


class SetupTypeError(SetupError, TypeError):
    """An argument has the wrong type. Many come from settings files, hence the `SetupError`."""


class RunFolderError(SetupError):
    """The run folder holds another run or foreign files, is in use, or cannot be written."""


class CheckpointError(SetupError):
    """A checkpoint is missing or damaged, or does not fit this run."""


class NonFiniteError(ArithmeticError):
    """A loss or a gradient is NaN or infinite."""


def unknown(kind: str, name: object, known: Iterable[object]) -> SetupError:
    """Return the error for a name that does not exist, with those that do."""
    choices = ", ".join(map(repr, known))
    advice = f"Choose from: {choices}." if choices else "There are none."
    return SetupError(f"there is no {kind} called {name!r}. {advice}")


def whole_number(name: str, value: object, *, least: int) -> int:
    """Return the argument `name` as an int, or refuse it."""
    message = f"{name} must be a whole number of at least {least}, not {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SetupTypeError(message)
    if int(value) < least:
        raise SetupError(message)
    return int(value)


def flag(name: str, value: object) -> bool:
    """Return the argument `name`, or refuse it. The string "false" would count as true."""
    if not isinstance(value, bool):
        raise SetupTypeError(f"{name} must be True or False, not {value!r}.")
    return value
