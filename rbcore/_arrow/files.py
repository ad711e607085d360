"""Parquet files, a few megabytes at a time."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from rbcore._arrow.library import STREAM_COLUMN, STREAM_KEY, pa, pq
from rbcore._arrow.reading import read_table
from rbcore._arrow.targets import Targets
from rbcore._arrow.writing import to_table, with_streams
from rbcore._buffer import ArrayBuffer, TransitionBuffer
from rbcore._errors import SchemaError, SnapshotError
from rbcore._rows.checker import Checker
from rbcore._rows.fields import Field, parse_fields
from rbcore._rows.ragged import Ragged

_PART_BYTES = 16 << 20
_MOST_ROWS = 65536
_MOST_VARIABLE_ROWS = 128  # whose size is not known until they are read
_MEASURED_ROWS = 16
_READER_GROWTH = 8  # Parquet's reader holds a byte as an int32, with two levels


def write_rows(buffer: ArrayBuffer, file: BinaryIO) -> int:
    fields = _fields(buffer.schema) or []
    schema = _empty_table(fields, isinstance(buffer, TransitionBuffer)).schema
    count, size, parts = 0, 0, []
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        for batch in buffer.scan(_rows_at_once(fields)) if fields else ():
            table = to_table(batch)
            if batch.streams is not None:
                table = with_streams(table, batch.streams)
            parts.append(table.select(schema.names))
            count, size = count + table.num_rows, size + table.nbytes
            if size >= _PART_BYTES:
                writer.write_table(pa.concat_tables(parts))
                size, parts = 0, []
        if parts:
            writer.write_table(pa.concat_tables(parts))
    return count


def add_rows(file: BinaryIO, buffer: Any) -> int:
    """Read the file twice, so that all of it is checked before any of it is added."""
    description = buffer._core.description()
    checker, schema = Checker(description), description["schema"]
    has_steps = isinstance(buffer, TransitionBuffer)
    with _decoding():
        source = pq.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        arrow_schema = source.schema_arrow
    targets = Targets(_fields(schema), arrow_schema.names)
    stream = _stream_column(arrow_schema, targets, has_steps)

    def parts() -> Iterator[tuple[int, dict[str, Any], Any]]:
        for start, part in _parts(source):
            columns = read_table(part, targets, start)
            streams = columns.pop(stream) if stream else 0
            yield start, columns, streams if has_steps else None

    for start, columns, streams in parts():
        try:
            if schema is None:
                schema = checker.infer(columns, None, streams, False)
                checker = Checker(description | {"schema": schema, "inferred": True})
                targets = Targets(_fields(schema), arrow_schema.names)
            checker.rows(columns, None, streams)
        except SchemaError as error:
            if not start:
                raise
            raise SchemaError(f"counting from its row {start:,}, {error}") from None
    count = 0
    for _, columns, streams in parts():
        count += len(buffer.extend(columns, **({"stream": streams} if has_steps else {})))
    return count


def _fields(schema: object) -> list[Field] | None:
    return None if schema is None else parse_fields(schema)


def _rows_at_once(fields: list[Field]) -> int:
    fixed = [field for field in fields if not field.is_variable]
    width = sum(field.dtype.itemsize * math.prod(field.shape) for field in fixed)
    most = _MOST_ROWS if len(fixed) == len(fields) else _MOST_VARIABLE_ROWS
    return max(1, min(most, _PART_BYTES // max(1, width)))


def _empty_table(fields: list[Field], has_steps: bool) -> Any:
    columns: dict[str, Any] = {}
    for field in fields:
        parent = columns
        for key in field.path[:-1]:
            parent = parent.setdefault(key, {})
        parent[field.path[-1]] = _empty_column(field)
    table = to_table(columns)
    return with_streams(table, np.empty(0, np.int64)) if has_steps else table


def _empty_column(field: Field) -> Any:
    if field.text:
        return pa.array([], pa.large_string() if field.text == "str" else pa.large_binary())
    if field.is_variable:
        return Ragged(np.empty((0, *field.shape[1:]), field.dtype), [0])
    return np.empty((0, *field.shape), field.dtype)


def _stream_column(schema: Any, targets: Targets, has_steps: bool) -> str | None:
    """Return the name of the column that holds streams, and is not to become a field."""
    marked = [field for field in schema if STREAM_KEY in (field.metadata or {})]
    if not has_steps:
        # A `ReplayBuffer` has no other place for them than a field.
        marked = marked if targets.are_known else []
    elif not marked:  # pandas and Polars drop the mark
        marked = [field for field in schema if field.name == STREAM_COLUMN]
    if not marked or targets.has((marked[0].name,)):
        return None
    if not pa.types.is_integer(marked[0].type):
        raise SchemaError(
            f"the column {marked[0].name!r} gives each step's stream, so it must hold integers, "
            f"not {marked[0].type}. Number the streams, or rename the column."
        )
    return str(marked[0].name)


def _parts(source: Any) -> Iterator[tuple[int, Any]]:
    """Yield record batches that have rows, each after the number of its first."""
    start = 0
    with _decoding():
        for index in range(source.num_row_groups):
            rows = _rows_to_read(source, index)
            # Arrow's threads would call into the Python file, even while the interpreter exits.
            for part in source.iter_batches(rows, [index], use_threads=False):
                if part.num_rows:
                    yield start, part
                    start += part.num_rows
        # The footer has no checksum.
        if start != source.metadata.num_rows:
            raise OSError(f"it gives {start:,} rows, and announces {source.metadata.num_rows:,}")


def _rows_to_read(source: Any, index: int) -> int:
    # Asking for a column's own metadata would abort the process if that is damaged.
    group = source.metadata.row_group(index)
    width = group.total_byte_size // max(1, group.num_rows)
    # A dictionary makes rows seem small, so measure a few too.
    first = next(source.iter_batches(_MEASURED_ROWS, [index], use_threads=False), None)
    if first is not None:
        width = max(width, first.nbytes * _READER_GROWTH // max(1, first.num_rows))
    return max(1, min(_MOST_ROWS, _PART_BYTES // max(1, int(width))))


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow raises OSError for damage too, but then without a number.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise SnapshotError(
            f"it is not Parquet, or is damaged ({str(error).strip()}). Use another copy."
        ) from None
