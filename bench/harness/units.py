"""What a figure means: which way is better, and how it is printed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    symbol: str
    higher_is_better: bool
    scales: tuple[tuple[float, str], ...]  # (factor, suffix), largest first

    def advantage(self, ours: float, theirs: float) -> float:
        """Return how many times better `ours` is, so that above 1 is always a win."""
        return ours / theirs if self.higher_is_better else theirs / ours

    def show(self, value: float) -> str:
        factor, suffix = next((s for s in self.scales if abs(value) >= s[0]), self.scales[-1])
        return f"{three_digits(value / factor)} {suffix}"


def three_digits(value: float) -> str:
    """Round to three significant digits, but never drop a whole one."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


RATE = Unit("1/s", True, ((1e6, "M/s"), (1e3, "k/s"), (1, "/s")))
BYTE_RATE = Unit("B/s", True, ((1e9, "GB/s"), (1e6, "MB/s"), (1e3, "kB/s")))
TIME = Unit("s", False, ((1, "s"), (1e-3, "ms"), (1e-6, "µs")))
BYTES = Unit("B", False, ((1e9, "GB"), (1e6, "MB"), (1, "B")))
SHARE = Unit("1", False, ((0.01, "%"),))
