"""Reads the rows of Parquet and Arrow files, a few at a time.

Both formats store a repeated text once, so the size of each batch is counted before its rows are unpacked.
"""

import os
from collections.abc import Iterator
from typing import IO, Any

from draftsmith.prompts.rows import (
    MAX_ROW_CHARACTERS,
    MAX_ROW_VALUES,
    Row,
    Rows,
    check_expansion,
    too_long,
    too_many_values,
)

BATCH_ROWS = 64
SMALL_BYTES = 1_000_000
_BYTES_PER_VALUE = 64  # about what Python takes for an object
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # in UTF-8


def columnar_rows(file: IO[bytes], file_format: str) -> Rows:
    import pyarrow.ipc

    compressed_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    batches = _parquet_batches(file, compressed_bytes) if file_format == "parquet" else pyarrow.ipc.open_stream(file)
    unpacked_bytes = 0
    number = 0
    for batch in batches:
        num_values, text_bytes = _unpacked_size(batch.to_struct_array())
        unpacked_bytes += _BYTES_PER_VALUE * num_values + text_bytes
        check_expansion(compressed_bytes, unpacked_bytes)
        is_large = num_values > MAX_ROW_VALUES or text_bytes > _MAX_ROW_BYTES
        for part in (batch.slice(index, 1) for index in range(len(batch))) if is_large else [batch]:
            if is_large:
                _check_row(part, number + 1)
            for row in part.to_pylist():
                number += 1
                yield Row(f"row {number}", {key: _as_json(value) for key, value in row.items()})


def _parquet_batches(file: IO[bytes], compressed_bytes: int) -> Iterator[Any]:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(file)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    decompressed_bytes = sum(group.total_byte_size for group in groups)
    check_expansion(compressed_bytes, decompressed_bytes + _BYTES_PER_VALUE * sum(each.num_values for each in chunks))
    # Arrow cannot read a column that is encoded as deltas into a dictionary.
    deltas = {each.path_in_schema for each in chunks if any("DELTA" in name for name in each.encodings)}
    repeating = {each.path_in_schema for each in chunks if each.has_dictionary_page} - deltas
    options = {"read_dictionary": sorted(repeating), "buffer_size": 1 << 20, "pre_buffer": False}
    may_be_huge = decompressed_bytes > max(SMALL_BYTES, 20 * compressed_bytes)
    return pyarrow.parquet.ParquetFile(file, **options).iter_batches(
        1 if may_be_huge else BATCH_ROWS, use_threads=False
    )


def _check_row(row: Any, number: int) -> None:
    num_values, text_bytes = _unpacked_size(row.to_struct_array())
    if num_values > MAX_ROW_VALUES:
        raise too_many_values(f"row {number}")
    if text_bytes > _MAX_ROW_BYTES:
        raise too_long(f"row {number}")


def _unpacked_size(array: Any) -> tuple[int, int]:
    """Return the number of values in an Arrow array at any depth, and the bytes of its texts."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = array.type
    if pa.types.is_map(kind):
        array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if isinstance(array, pa.StructArray | pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        children = array.flatten() if isinstance(array, pa.StructArray) else [array.flatten()]
        sizes = list(map(_unpacked_size, children))
        return len(array) + sum(values for values, _ in sizes), sum(text_bytes for _, text_bytes in sizes)
    is_dictionary = pa.types.is_dictionary(kind)
    texts = array.dictionary if is_dictionary else array
    if texts.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return len(array), 0
    lengths = pc.binary_length(texts)
    return len(array), pc.sum(lengths.take(array.indices) if is_dictionary else lengths).as_py() or 0


def _as_json(value: Any) -> Any:
    """Convert to JSON's types, and drop the nulls that Arrow adds to a struct for the fields of all the others."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)
