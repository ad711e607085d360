"""A case as data: who runs, and what ours has to reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bench.harness.process import Program
from bench.harness.units import Unit


@dataclass(frozen=True)
class Contender:
    """One row of a case.

    Its program yields a function that takes `seconds`, works for about that long, and returns
    a figure in the case's unit, or `{"value": figure, "p99": ...}` to report extra ones.
    """

    name: str
    program: Program


@dataclass(frozen=True)
class Ratio:
    """Ours must be at least `times` as good as the best of the contenders named."""

    times: float
    against: Sequence[str]


@dataclass(frozen=True)
class Limit:
    """Ours must be at least as good as `value`, in the case's unit."""

    value: float


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    title: str
    unit: Unit
    ours: Contender
    others: Sequence[Contender] = ()
    targets: Sequence[Ratio | Limit] = ()
    extra_units: Mapping[str, Unit] = field(default_factory=dict)  # where they differ from `unit`
    rounds: int = 5
    seconds: float = 0.3
    timeout: float = 60  # for set-up, and for each round beyond its `seconds`

    def __post_init__(self) -> None:
        names = [contender.name for contender in self.contenders]
        if len(set(names)) < len(names):
            raise ValueError(f"case {self.name!r} repeats a contender's name: {names}")
        for target in self.targets:
            if isinstance(target, Ratio) and not set() < set(target.against) <= set(names[1:]):
                raise ValueError(
                    f"case {self.name!r} has a target against {target.against!r}; "
                    f"give a list of names out of {names[1:]}"
                )

    @property
    def contenders(self) -> list[Contender]:
        return [self.ours, *self.others]

    def as_contender(self) -> Contender:
        """Return our side, named after this case, to run in another case's rounds."""
        return Contender(self.name, self.ours.program)
