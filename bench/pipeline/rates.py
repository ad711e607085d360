"""Rounds of a server, two actors and a learner. This process only waits while they work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bench.harness import Corrupt, Process, Program, answers
from bench.pipeline.roles import POOL_ROWS

ACTORS = 2
PACE = 50  # batches a second
SHARE_TOLERANCE = 0.1  # six standard deviations of an audit's share


@contextmanager
def inserts(*, must_keep_pace: bool = False, **params: Any) -> Iterator[Callable[[float], object]]:
    """Rows a second. A peer whose learner falls behind has done less work, and still counts."""
    with ExitStack() as stack:
        pipeline = Pipeline(stack, **params)
        pipeline.fill(ACTORS * POOL_ROWS)

        def run_round(seconds: float) -> dict[str, float]:
            rows, batches, elapsed = pipeline.insert_while_learning(seconds)
            if must_keep_pace and batches < 0.95 * PACE * elapsed - 1:
                raise RuntimeError(f"the learner got only {batches} batches in {elapsed:.2f} s")
            return {"value": rows / elapsed, "learner's batches": batches / elapsed}

        yield run_round


@contextmanager
def batches(**params: Any) -> Iterator[Callable[[float], float]]:
    """Batches a second, from a full table that nobody writes to."""
    with ExitStack() as stack:
        pipeline = Pipeline(stack, **params)
        pipeline.fill(params["capacity"])
        yield pipeline.sample_flat_out


class Pipeline:
    def __init__(
        self,
        stack: ExitStack,
        library: str,
        schema: str,
        capacity: int,
        width: int,
        options: dict[str, dict[str, Any]],
    ) -> None:
        """`options` has the library's keyword arguments for each role that takes any."""

        def start(role: str, **params: Any) -> Process:
            params |= {"library": f"bench.pipeline.libraries.{library}", "schema": schema}
            params |= options.get(role, {})
            return stack.enter_context(Process(Program(f"bench.pipeline.roles:{role}", params)))

        self._server = start("server", capacity=capacity)
        self._server.answer()
        address = self._server.call("address")
        self._actors = [start("actor", address=address, width=width) for _ in range(ACTORS)]
        self._learner = start("learner", address=address)
        answers([*self._actors, self._learner])
        self._capacity = capacity
        self._issued = self._sent = self._sent_last = 0

    def fill(self, rows: int) -> None:
        self._load()
        self._act(0, at_least=rows // ACTORS)
        self._check()

    def insert_while_learning(self, seconds: float) -> tuple[int, int, float]:
        """Return the rows, the batches, and the time from the first write to the last flush."""
        self._load()
        self._learner.call("start", pace=PACE)
        began, ended = self._act(seconds, at_least=1)
        taken = self._learner.call("stop", began=began, ended=ended)
        self._check()
        return self._sent_last, taken, ended - began

    def sample_flat_out(self, seconds: float) -> float:
        rate: float = self._learner.call("race", seconds=seconds)
        self._check()
        return rate

    def _load(self) -> None:
        for actor in self._actors:
            actor.call("load", first=self._issued)
            self._issued += POOL_ROWS

    def _act(self, seconds: float, at_least: int) -> tuple[float, float]:
        for actor in self._actors:
            actor.request("act", seconds=seconds, at_least=at_least)
        rows, began, ended = zip(*answers(self._actors), strict=True)
        self._sent_last = sum(rows)
        self._sent += self._sent_last
        return min(began), max(ended)

    def _check(self) -> None:
        if (inserted := self._server.call("inserted")) != self._sent:
            raise Corrupt(f"the actors flushed {self._sent} rows, and the table took {inserted}")
        share = sum(self._learner.call("audit", issued=self._issued)[-ACTORS:])
        due = min(1, self._sent_last / min(self._sent, self._capacity))
        if abs(share - due) > SHARE_TOLERANCE:
            raise Corrupt(f"the newest rows are {share:.0%} of those sampled, not {due:.0%}")
