"""An Arrow table as the columns that a buffer takes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rbcore._arrow.library import DTYPE_KEY, pa
from rbcore._arrow.targets import Targets, null_error
from rbcore._arrow.tensors import bfloat16
from rbcore._errors import SchemaError
from rbcore._rows.excerpts import excerpt
from rbcore._rows.fields import Path, label
from rbcore._rows.ragged import offsets_of

_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
_TEXTS = ("string", "large_string", "string_view")
_BINARIES = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_NUMBERS = ("boolean", "integer", "floating")


class _Level(NamedTuple):
    """One level of lists around some values. `size` is None unless the type fixes it."""

    lengths: NDArray[np.int64]
    size: int | None


def read_table(table: Any, targets: Targets, first_row: int = 0) -> dict[str, Any]:
    """Return the columns of a table or record batch. Errors count its rows from `first_row`."""
    reader = ColumnReader(targets, first_row)
    skipped = {name for name in _index_columns(table.schema) if not targets.has((name,))}
    pairs = zip(table.schema, table.columns, strict=True)
    return reader.children((), [pair for pair in pairs if pair[0].name not in skipped], ())


def _index_columns(schema: Any) -> Iterator[str]:
    # Hugging Face's `datasets` keeps the column of pandas's index, without the metadata.
    yield from (name for name in schema.names if name.startswith("__index_level_"))
    described = (schema.pandas_metadata or {}).get("index_columns", ())
    yield from (name for name in described if isinstance(name, str))


class ColumnReader:
    """Walks down through structs and lists to the values, and gives those their shape."""

    def __init__(self, targets: Targets, first_row: int = 0) -> None:
        self._targets = targets
        self._first_row = first_row

    def children(
        self, path: Path, pairs: Sequence[tuple[Any, Any]], levels: Sequence[_Level]
    ) -> dict[str, Any]:
        for name, times in Counter(field.name for field, _ in pairs).items():
            if times > 1:
                raise SchemaError(f"{label((*path, name))} has {times} columns. Keep one of them.")
        return {
            field.name: self.column(
                (*path, field.name), array, levels, (field.metadata or {}).get(DTYPE_KEY, b"")
            )
            for field, array in pairs
        }

    def column(
        self, path: Path, array: Any, levels: Sequence[_Level] = (), written_as: bytes = b""
    ) -> Any:
        array = self._plain(path, array, levels)
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            return self.column(path, _tensor_lists(array), levels, written_as)
        if _is(kind, _LISTS):
            lengths = array.value_lengths().to_numpy().astype(np.int64)
            level = _Level(lengths, getattr(kind, "list_size", None))
            return self.column(path, array.flatten(), (*levels, level), written_as)
        if pa.types.is_struct(kind) and not self._is_complex(path, kind, written_as):
            return self.children(path, list(zip(kind, array.flatten(), strict=True)), levels)
        if _is(kind, _TEXTS + _BINARIES) and not levels:
            try:
                return array.to_pylist()
            except UnicodeDecodeError:
                raise SchemaError(
                    f"{label(path)} has text that is not UTF-8. Cast the column to binary."
                ) from None
        if pa.types.is_null(kind) and not levels:  # and so it has no rows
            return []
        return self._shaped(path, self._numbers(path, array, levels, written_as), levels)

    def _plain(self, path: Path, array: Any, levels: Sequence[_Level]) -> Any:
        """Return the same values in one piece and without an encoding, if none is null."""
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if isinstance(array, pa.ExtensionArray):
            if isinstance(array.type, pa.Bool8Type):
                array = array.storage.cast(pa.bool_())
            elif not isinstance(array.type, pa.FixedShapeTensorType):
                return self._plain(path, array.storage, levels)
        if pa.types.is_dictionary(array.type):
            values = array.dictionary
            if _is(values.type, ("string_view", "binary_view")):  # which `take` refuses
                is_text = _is(values.type, _TEXTS)
                values = values.cast(pa.large_string() if is_text else pa.large_binary())
            array = values.take(array.indices)
        if array.null_count:
            index = int(array.is_null().to_numpy(zero_copy_only=False).argmax())
            for level in reversed(levels):
                index = int(np.searchsorted(offsets_of(level.lengths), index, "right")) - 1
            raise null_error(path, self._first_row + index)
        return array

    def _is_complex(self, path: Path, kind: Any, written_as: bytes) -> bool:
        field = self._targets.field(path)
        is_wanted = field.dtype.kind == "c" if field else written_as.startswith(b"complex")
        parts = [part.name for part in kind if pa.types.is_floating(part.type)]
        return is_wanted and kind.num_fields == 2 and sorted(parts) == ["imag", "real"]

    def _numbers(
        self, path: Path, array: Any, levels: Sequence[_Level], written_as: bytes
    ) -> NDArray[Any]:
        field = self._targets.field(path)
        if pa.types.is_struct(array.type):
            real, imag = (
                self._plain(path, array.field(name), levels).to_numpy() for name in ("real", "imag")
            )
            joined = real.astype(np.result_type(real, imag, np.complex64))
            joined.imag = imag
            return np.asarray(joined)
        if pa.types.is_null(array.type) and field:  # every list is empty
            return np.empty(0, field.dtype)
        if not _is(array.type, _NUMBERS):
            where = "lists of " if levels else ""
            raise SchemaError(
                f"{label(path)} holds {where}Arrow's {excerpt(array.type)}, but a buffer holds "
                "bools and numbers, lists of those, text and bytes. Cast the column, or drop it."
            )
        values: NDArray[Any] = array.to_numpy(zero_copy_only=False)
        is_wanted = field is None or field.dtype.name == "bfloat16"
        if written_as == b"bfloat16" and is_wanted and values.dtype == np.float32:
            return values.astype(bfloat16())
        return values

    def _shaped(self, path: Path, values: NDArray[Any], levels: Sequence[_Level]) -> Any:
        if not levels:
            return values
        field = self._targets.field(path)
        known = field.shape if field else ()
        inner = []
        for axis, (lengths, size) in enumerate(levels[1:], 1):
            if len(lengths) and lengths.min() != lengths.max():
                raise SchemaError(
                    f"{label(path)} has inner lists of {lengths.min()} to {lengths.max()} values, "
                    "but only a field's first axis may vary. Pad them, or flatten them."
                )
            wanted = known[axis] if axis < len(known) else 0
            inner.append(int(lengths[0]) if len(lengths) else size or wanted)
        if not levels[0].lengths.any():
            inner += known[len(levels) :]  # lists that are all empty do not show their depth
        lengths, size = levels[0]
        values = values.reshape(int(lengths.sum()), *inner)
        return self._targets.rows(path, values, lengths, size, self._first_row)


def _is(kind: Any, names: Sequence[str]) -> bool:
    return any(getattr(pa.types, f"is_{name}")(kind) for name in names)


def _tensor_lists(array: Any) -> Any:
    """Return Arrow's tensors as nested lists of fixed size."""
    shape, order = array.type.shape, array.type.permutation
    result = array.storage.flatten()
    if order:
        places = np.arange(len(result)).reshape(len(array), *shape)
        places = places.transpose(0, *(axis + 1 for axis in order))
        result, shape = result.take(places.reshape(-1)), places.shape[1:]
    for size in reversed(shape):
        result = pa.FixedSizeListArray.from_arrays(result, size)
    return result
