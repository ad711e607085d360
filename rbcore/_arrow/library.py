"""pyarrow, which is an extra. Import this module only inside the call that needs it."""

import importlib
from typing import Any

try:
    pa: Any = importlib.import_module("pyarrow")
    pq: Any = importlib.import_module("pyarrow.parquet")
except ImportError as error:
    raise ImportError(
        f"Arrow and Parquet need the 'arrow' extra ({error}). Run: pip install 'pyarrow>=18'",
        name="pyarrow",
    ) from error

# Keys of an Arrow field's metadata, for what its type cannot say. They are part of the file format.
DTYPE_KEY = b"rbcore.dtype"  # bfloat16 lies in float32, and a complex number in a struct
STREAM_KEY = b"rbcore.stream"  # marks the column that holds each step's stream

STREAM_COLUMN = "stream"
