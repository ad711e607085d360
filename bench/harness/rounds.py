"""Running a case: all contenders stay alive, and take turns round by round."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from bench.harness.case import Case, Contender
from bench.harness.failures import Crashed, Failure, NotMeasured
from bench.harness.process import Process
from bench.harness.results import Outcome, Result

LOG_TAIL_BYTES = 4000


def run_case(case: Case, wanted: Callable[[str], bool] = lambda name: True) -> Result:
    """Run the contenders whose names are `wanted`. One's failure does not stop the others."""
    outcomes = {contender.name: Outcome() for contender in case.contenders}
    with ExitStack() as stack:
        running: list[Entrant] = []
        for contender in case.contenders:
            try:
                if not wanted(contender.name):
                    raise NotMeasured("left out of this run")
                running.append(start(contender, outcomes[contender.name], stack))
            except NotMeasured as failure:
                outcomes[contender.name].failure = failure
        for entrant in running:
            entrant.await_set_up(case.timeout)
        # Round 0 warms up. The order rotates, so that nobody always follows the same neighbour.
        for number in range(case.rounds + 1):
            first = number % max(len(running), 1)
            for entrant in running[first:] + running[:first]:
                entrant.run_round(case.seconds, case.timeout, counted=number > 0)
        for entrant in running:
            entrant.stop(case.timeout)
    return Result(case, outcomes)


class Entrant:
    """A contender's process and its outcome so far. Once it has failed, it does nothing."""

    def __init__(self, process: Process, log: IO[bytes], outcome: Outcome) -> None:
        self._process, self._log, self._outcome = process, log, outcome

    def await_set_up(self, timeout: float) -> None:
        with self._recording_failure():
            self._outcome.versions = self._process.answer(timeout)

    def run_round(self, seconds: float, timeout: float, *, counted: bool) -> None:
        if self._outcome.failure:
            return
        with self._recording_failure():
            self._process.request("__call__", seconds=seconds)
            value, extras = parse_figures(self._process.answer(seconds + timeout))
            if counted:
                self._outcome.values.append(value)
                for name, extra in extras.items():
                    self._outcome.extras.setdefault(name, []).append(extra)

    def stop(self, timeout: float) -> None:
        if not self._outcome.failure:
            with self._recording_failure():
                self._process.stop(timeout)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._process.kill()  # or it could take a core from the others' rounds
            self._log.seek(0)
            self._outcome.log = self._log.read()[-LOG_TAIL_BYTES:].decode(errors="replace")
            self._outcome.failure = failure


def start(contender: Contender, outcome: Outcome, stack: ExitStack) -> Entrant:
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    process = Process(contender.program, log=log)
    stack.callback(process.kill)
    return Entrant(process, log, outcome)


def parse_figures(answer: Any) -> tuple[float, dict[str, float]]:
    figures = dict(answer) if isinstance(answer, dict) else {"value": answer}
    finite = all(isinstance(x, int | float) and math.isfinite(x) for x in figures.values())
    if not finite or figures.get("value", 0) <= 0:
        raise Crashed(f"a round must give a positive figure and finite extras, not {answer!r}")
    return figures.pop("value"), figures
