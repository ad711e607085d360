"""Other libraries' tables, as the dicts that a buffer reads."""

import sys
from collections.abc import Sequence
from typing import Any

from rbcore._arrow.frames import read_frame
from rbcore._arrow.targets import Targets
from rbcore._arrow.tensors import read_tensordict
from rbcore._rows.fields import Field


def as_dict(data: Any, fields: Sequence[Field] | None) -> Any:
    """Return `data` as a dict if it is of a kind that is known here, and otherwise as it is.

    `fields` are the buffer's, or None if it has no schema yet.
    """
    # Whoever holds such a value has imported its library already.
    tensordict, pandas = sys.modules.get("tensordict"), sys.modules.get("pandas")
    if tensordict is not None and tensordict.is_tensor_collection(data):
        return read_tensordict(data)
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return read_frame(data, Targets(fields, data.columns))
    # Arrow's tables and record batches, and those of Polars. A single column has no `columns`.
    if hasattr(type(data), "__arrow_c_stream__") and hasattr(type(data), "columns"):
        from rbcore._arrow.library import pa
        from rbcore._arrow.reading import read_table

        table = data if isinstance(data, pa.Table | pa.RecordBatch) else pa.table(data)
        return read_table(table, Targets(fields, table.schema.names))
    return data
