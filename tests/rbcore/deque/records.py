from collections import Counter

from scipy.stats import chisquare

from rbcore import DequeBuffer


def filled(count, group=lambda i: i, size=10, **options):
    """Return a buffer of the numbers below `count`, and their ids."""
    buffer = DequeBuffer(size, **options)
    return buffer, [buffer.push(i, {"g": group(i)}).index for i in range(count)]


def data(records):
    return [data(item) if isinstance(item, list) else item.data for item in records]


def assert_drawn_in_proportion(draws, shares):
    counts = Counter(draws)
    assert counts.keys() == shares.keys()
    scale = counts.total() / sum(shares.values())
    expected = [share * scale for share in shares.values()]
    assert chisquare([counts[key] for key in shares], expected).pvalue > 1e-3
