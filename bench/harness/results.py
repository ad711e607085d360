"""From the figures of each round to medians, ratios and verdicts."""

from dataclasses import dataclass, field
from statistics import median

from bench.harness.case import Case, Limit, Ratio
from bench.harness.failures import Failure, NotMeasured
from bench.harness.intervals import interval


@dataclass
class Outcome:
    """What one contender did. After a failure, none of its rounds count."""

    values: list[float] = field(default_factory=list)
    extras: dict[str, list[float]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None
    log: str = ""

    @property
    def status(self) -> str:
        return "ok" if self.failure is None else self.failure.status

    @property
    def broken(self) -> bool:
        return self.failure is not None and not isinstance(self.failure, NotMeasured)

    @property
    def median(self) -> float | None:
        return median(self.values) if self.failure is None else None

    @property
    def extra_medians(self) -> dict[str, float]:
        return {} if self.failure else {name: median(v) for name, v in self.extras.items()}


@dataclass(frozen=True)
class Verdict:
    target: Ratio | Limit
    met: bool
    reached: float | None = None  # a ratio, or our own figure for a `Limit`
    best: str | None = None  # the contender that the ratio is against
    lacking: tuple[str, ...] = ()  # contenders that the target needs, and that have no figure


@dataclass(frozen=True)
class Result:
    case: Case
    outcomes: dict[str, Outcome]

    @property
    def verdicts(self) -> list[Verdict]:
        return [self._judge(target) for target in self.case.targets]

    @property
    def passed(self) -> bool:
        broken = any(outcome.broken for outcome in self.outcomes.values())
        return not broken and not any(map(self.is_missed, self.verdicts))

    def is_missed(self, verdict: Verdict) -> bool:
        """Whether the whole interval falls short of a target, or it has no figure at all."""
        target = verdict.target
        if verdict.met or verdict.lacking:
            return not verdict.met
        if isinstance(target, Limit):
            ends = interval(self.outcomes[self.case.ours.name].values)
            return all(self.case.unit.advantage(end, target.value) < 1 for end in ends)
        return any(interval(self.ratios_to(name))[1] < target.times for name in target.against)

    def word_for(self, verdict: Verdict) -> str:
        return "met" if verdict.met else "NOT MET" if self.is_missed(verdict) else "undecided"

    def ratios_to(self, name: str) -> list[float]:
        """Return how many times better ours was than the contender `name`, round by round."""
        ours, theirs = self.outcomes[self.case.ours.name].values, self.outcomes[name].values
        return list(map(self.case.unit.advantage, ours, theirs))

    def advantage_over(self, name: str) -> float | None:
        """Return how many times better our median is than that of the contender `name`."""
        medians, ours = self._medians, self.case.ours.name
        if name == ours or name not in medians or ours not in medians:
            return None
        return self.case.unit.advantage(medians[ours], medians[name])

    @property
    def _medians(self) -> dict[str, float]:
        return {name: o.median for name, o in self.outcomes.items() if o.median is not None}

    def _judge(self, target: Ratio | Limit) -> Verdict:
        medians, ours, unit = self._medians, self.case.ours.name, self.case.unit
        rivals = target.against if isinstance(target, Ratio) else ()
        # Any rival without a figure might have been the best.
        if lacking := tuple(name for name in (ours, *rivals) if name not in medians):
            return Verdict(target, met=False, lacking=lacking)
        if isinstance(target, Limit):
            return Verdict(target, unit.advantage(medians[ours], target.value) >= 1, medians[ours])
        ratio, best = min((unit.advantage(medians[ours], medians[name]), name) for name in rivals)
        return Verdict(target, ratio >= target.times, ratio, best)
