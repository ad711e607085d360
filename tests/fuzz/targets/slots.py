"""The MultiSlot parser. Its rows, or its error's line and slot, must be the oracle's."""

from tests.training.sources.slot_oracle import expected, parsed

HEADER = 4  # bytes that choose the slots, the line limit and two sizes of piece


def check(data):
    if len(data) < HEADER:
        return
    kinds, limit, *pieces = data[:HEADER]
    text = data[HEADER:]
    slots = {str(n): "float" if kinds >> (n + 2) & 1 else "uint64" for n in range(kinds % 4 + 1)}
    limit = limit or 1 << 20
    answer = expected(text, slots, limit)
    assert parsed(text, slots, limit) == answer
    assert parsed(text, slots, limit, [size + 1 for size in pieces]) == answer


def seeds():
    ids = b"4 0 715353 18446744073709551615 000000000000000000000042"
    floats = (
        b"10 0.0 -0.25 +.5e-3 16777217 1e-45 3.4028235e38 0.006633499170812604 "
        b"1.00000005960464477539062500001 3.4028235677973365e38 1e-99999999999999999999"
    )
    for limit in (0, 60, 220):
        for kinds, line in [(0, ids), (4, floats), (9, ids + b"\t" + floats)]:
            header = bytes([kinds, limit, 2, 37])
            yield header + line
            yield header + b"\xef\xbb\xbf" + (line + b" \r\n\n") * 3
    yield bytes([3, 0, 0, 8]) + b"1 1 1 2 2 3 4 1 0\n" * 5
