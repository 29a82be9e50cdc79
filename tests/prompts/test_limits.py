"""A small file that stands for a huge one is refused before it is unpacked."""

import resource
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [text])


def write_parquet(path, column):
    pq.write_table(pa.table({"prompt": column}), path, compression="zstd", store_schema=False, write_statistics=False)


def write_arrow(path, column):
    with pa.ipc.new_stream(path, pa.schema({"prompt": column.type})) as stream:
        stream.write_table(pa.table({"prompt": column}))


EMPTY_OBJECTS = '{"prompt": "a", "tools": [' + "{}," * 10_000_000 + "{}]}"
FILES = {
    "rows.parquet": lambda path: write_parquet(path, repeated("a" * 1_000_000, 20_000)),
    "one-row.parquet": lambda path: write_parquet(
        path, pa.ListArray.from_arrays([0, 20_000], repeated("a" * 10**6, 20_000))
    ),
    "short-rows.parquet": lambda path: write_parquet(path, repeated("a", 10_000_000)),
    "rows.arrow": lambda path: write_arrow(str(path), repeated("a" * 1_000_000, 20_000)),
    "objects.jsonl": lambda path: path.write_text(f"{EMPTY_OBJECTS}\n"),
    "objects.json": lambda path: path.write_text(f"[{EMPTY_OBJECTS}]"),
}


def limit_memory_and_time():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.parametrize("name", FILES)
def test_it_is_refused_within_2_gb(tmp_path, name):
    FILES[name](tmp_path / name)
    command = [sys.executable, "-m", "draftsmith", "prompts", tmp_path / name, "--skip-bad-rows"]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, preexec_fn=limit_memory_and_time)
    assert (done.returncode, b"over the limit" in done.stderr) == (2, True), done.stderr


def test_commas_in_a_text_are_no_values(files):
    text = 'a, {b} "[c]" ' * 400_000
    assert files.texts("a.jsonl", [{"prompt": text}]) == [[text]]
