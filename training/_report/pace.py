"""The return against environment steps and time, and which side of a run holds the other up."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from training._folder.times import EpochTimes
from training._report.curves import Values
from training._report.record import Panel, RunRecord

# Drawing a batch and handing it over count as waiting too, so a smaller share proves nothing.
_LARGE_SHARE = 1 / 3
_TIME_UNITS = (("hours", 3600), ("minutes", 60))


@dataclass(frozen=True)
class Plot:
    """A panel, with the place of each epoch on an axis of its own."""

    panel: Panel
    axis: str
    places: Values


def return_plots(run: RunRecord) -> Iterator[Plot]:
    """A return is a metric or score whose name ends in `Return`."""
    for panel in run.panels:
        if panel.metric.endswith("Return"):
            if (steps := _env_steps(run)) is not None:
                yield Plot(panel, "environment steps", steps)
            if any(times := _times(run)):
                yield Plot(panel, *_elapsed(times))


def speed_panels(run: RunRecord) -> Iterator[Panel]:
    if not any(times := _times(run)):
        return
    rates: dict[str, Values] = {}
    if (steps := _env_steps(run)) is not None:
        before = {0: 0.0, **dict(zip(run.epochs, steps, strict=True))}
        rates["acting: environment steps"] = [
            (now - then) / each.seconds
            if each and now is not None and (then := before.get(each.epoch - 1)) is not None
            else None
            for each, now in zip(times, steps, strict=True)
        ]
    rates["learning: updates"] = [each.steps / each.seconds if each else None for each in times]
    yield Panel("Rates", "per second", rates)
    parts: dict[str, Callable[[EpochTimes], float]] = {
        "updating": lambda each: each.training_seconds - each.waiting_seconds,
        "waiting for batches": lambda each: each.waiting_seconds,
        "evaluating and saving": lambda each: each.seconds - each.training_seconds,
    }
    shares: dict[str, Values] = {
        name: [round(100 * part(each) / each.seconds, 1) if each else None for each in times]
        for name, part in parts.items()
    }
    yield Panel("The learner's time", "%", shares)


def verdict(run: RunRecord) -> str:
    """A limiter holds the two rates in one ratio, so only the waiting shows the slower side."""
    times = list(filter(None, _times(run)))
    if not times:
        return "This run has no record of its times."
    whole = EpochTimes.zero(0)
    for each in times[1:] or times:  # The first also waits for actors or workers to start.
        whole.add(each)
    share = whole.waiting_seconds / whole.training_seconds if whole.training_seconds else 0
    source = "loader" if _env_steps(run) is None else "actors"
    text = f"{'After its first epoch, the' if times[1:] else 'The'} learner waited for batches "
    text += f"during {share:.0%} of its training. "
    if share >= _LARGE_SHARE:
        text += f"To go faster, give the {source} more cores."
    else:
        text += f"It sets the pace: more cores for the {source} would gain little."
    if (rest := 1 - whole.training_seconds / whole.seconds) >= _LARGE_SHARE:
        text += f" Evaluating and saving took {rest:.0%} of all the time."
    if untimed := len(run.epochs) - len(times):
        text += f" The times of {untimed:,} of the epochs are not recorded, and are left out."
    return text


def _times(run: RunRecord) -> list[EpochTimes | None]:
    found = map(run.times.get, run.epochs)
    return [each if each and each.seconds else None for each in found]


def _env_steps(run: RunRecord) -> Values | None:
    for panel in run.panels:
        if panel.metric.endswith("EnvSteps"):
            values = next(iter(panel.series.values()))
            return [x if x is not None and math.isfinite(x) else None for x in values]
    return None


def _elapsed(times: list[EpochTimes | None]) -> tuple[str, Values]:
    totals = list(itertools.accumulate(each.seconds if each else 0 for each in times))
    unit, size = next((pair for pair in _TIME_UNITS if totals[-1] >= 5 * pair[1]), ("seconds", 1))
    places = [total / size if each else None for each, total in zip(times, totals, strict=True)]
    return f"time ({unit})", places
