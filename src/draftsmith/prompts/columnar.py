"""Rows of Parquet and Arrow files, a few at a time."""

from typing import IO, Any

from draftsmith.prompts.rows import Rows, check_expansion

BATCH_ROWS = 64
SMALL_BYTES = 1_000_000


def columnar_rows(file: IO[bytes], container: str) -> Rows:
    import pyarrow.ipc
    import pyarrow.parquet

    if container == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        packed, unpacked = file.seek(0, 2), sum(group.total_byte_size for group in groups)
        check_expansion(packed, unpacked)
        # A huge text is stored once however many rows repeat it, and a batch would unpack every copy.
        may_repeat = unpacked > max(SMALL_BYTES, 20 * packed)
        batches = table.iter_batches(1 if may_repeat else BATCH_ROWS, use_threads=False)
    else:
        batches = pyarrow.ipc.open_stream(file)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {key: _as_json(value) for key, value in row.items()}


def _as_json(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others, as nulls, which would end up in the prompt."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)
