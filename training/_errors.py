"""The errors of `training`, and the argument checks that its classes share."""

import difflib
from collections.abc import Iterable


class SetupError(ValueError):
    """The run cannot work as it was set up. No failure budget skips this.

    For an argument of the wrong type, it is a `TypeError` too.
    """


class SetupTypeError(SetupError, TypeError):
    """An argument has the wrong type. Many come from settings files, hence the `SetupError`."""


class RunFolderError(SetupError):
    """The run folder holds another run or foreign files, is in use, or cannot be written."""


class CheckpointError(SetupError):
    """A checkpoint is missing, damaged, newer than this release, or does not fit this run.

    No file has been changed.
    """


class NonFiniteError(ArithmeticError):
    """A loss or a gradient is NaN or infinite."""


class RankError(RuntimeError):
    """Another rank of the run failed, was cancelled, or cannot be reached."""


class DataError(ValueError):
    """A file of data is damaged or of another kind, or its converter failed. `path` is the file."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class InputError(ValueError):
    """A setting, file or folder cannot be used. The command says why, and exits with 2."""


class RunFailed(RuntimeError):
    """A run that started well cannot go on, as when every actor has failed.

    The `aionet` command says why, and exits with 1.
    """


class Abandoned(BaseException):
    """Unwinds the thread of a run that has been cancelled."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return matches[0] if matches else None


def unknown(kind: str, name: object, known: Iterable[object]) -> SetupError:
    """Return the error for a name that does not exist, with those that do."""
    choices = ", ".join(map(repr, known))
    advice = f"Choose from: {choices}." if choices else "There are none."
    return SetupError(f"there is no {kind} called {name!r}. {advice}")


def whole_number(name: str, value: object, *, least: int, most: int | None = None) -> int:
    """Call `check_count`, and raise its refusals as this package's errors."""
    from aionet._internal import check_count  # here, so that --help loads no NumPy

    try:
        return check_count(name, value, least=least, most=most)
    except TypeError as error:
        raise SetupTypeError(str(error)) from None
    except ValueError as error:
        raise SetupError(str(error)) from None


def flag(name: str, value: object) -> bool:
    """Return the argument `name`, or refuse it. The string "false" would count as true."""
    if not isinstance(value, bool):
        raise SetupTypeError(f"{name} must be True or False, not {value!r}.")
    return value
