"""One module for each library, with three async context managers.

`server(example, capacity)` yields its address, and a function that counts the rows inserted.
`writer(address, example, width)` yields `prepare(columns)`, which is not timed, `write(prepared)`,
and `flush()`, which returns once every row is in the table. `sampler(address, size)` yields
`sample()`. Each may take options of its own, by keyword.
"""

from collections.abc import Sequence

from bench.replay.rows import Columns, pieces, singles

TABLE = "replay"


def split(columns: Columns, width: int) -> Sequence[Columns]:
    return singles(columns) if width == 1 else pieces(columns, width)
