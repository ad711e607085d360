"""Figures that come from the user's own functions of the model."""

from collections.abc import Callable, Mapping
from typing import Any

from training._errors import SetupError, SetupTypeError

Score = Callable[[Any], object]
Scores = (
    Mapping[str, Score] | Mapping[tuple[str, str], Score] | Mapping[str | tuple[str, str], Score]
)


def checked_scores(scores: Scores | None) -> dict[tuple[str, str], Score]:
    """Return each function under the two halves of its column's name."""
    if scores is not None and not isinstance(scores, Mapping):
        raise SetupTypeError(
            f'scores must name functions, as in {{"Return": play}}, not {scores!r}.'
        )
    checked: dict[tuple[str, str], Score] = {}
    for key, function in (scores or {}).items():
        match ("scores", key) if isinstance(key, str) else key:
            case (str(group), str(name)) if name:
                pass
            case _:
                raise SetupTypeError(f"a score needs a name or a pair (loader, name), not {key!r}.")
        if not callable(function):
            raise SetupTypeError(
                f"score {key!r} must be a function of the model, not {function!r}."
            )
        if (group, name) in checked:
            raise SetupError(f"two scores are called {name!r}. Rename one.")
        checked[group, name] = function
    return checked


def as_figure(name: str, value: Any) -> float | None:
    """Return what a score has given as a cell of `lc.csv`."""
    if value is None:
        return None
    if not hasattr(value, "__float__") or any(size != 1 for size in getattr(value, "shape", ())):
        raise SetupError(f"score {name!r} returned a {type(value).__name__}. Return one number.")
    return float(value.item() if hasattr(value, "shape") else value)
