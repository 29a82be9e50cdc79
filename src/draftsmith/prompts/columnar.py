"""Reads the rows of Parquet and Arrow files, a few at a time."""

import os
from typing import IO, Any

from draftsmith.prompts.rows import Row, Rows, check_expansion

BATCH_ROWS = 64
SMALL_BYTES = 1_000_000


def columnar_rows(file: IO[bytes], file_format: str) -> Rows:
    import pyarrow.ipc
    import pyarrow.parquet

    if file_format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        compressed_bytes = file.seek(0, os.SEEK_END)
        decompressed_bytes = sum(group.total_byte_size for group in groups)
        check_expansion(compressed_bytes, decompressed_bytes)
        # A huge text is stored once however many rows repeat it, and a batch would unpack every copy.
        may_repeat = decompressed_bytes > max(SMALL_BYTES, 20 * compressed_bytes)
        batches = table.iter_batches(1 if may_repeat else BATCH_ROWS, use_threads=False)
    else:
        batches = pyarrow.ipc.open_stream(file)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield Row(f"row {number}", {key: _as_json(value) for key, value in row.items()})


def _as_json(value: Any) -> Any:
    """Convert to JSON's types, and drop the nulls that Arrow adds to a struct for the fields of all the others."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)
