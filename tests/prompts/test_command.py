"""These tests run `draftsmith prompts` in its own process, to check its streams, status, imports and limits."""

import gzip
import json
import os
import resource
import subprocess
import sys

import pytest

MEMORY_CAP = 600_000_000


def run(*arguments, stdin=b"", **environment):
    return subprocess.run(
        [sys.executable, "-m", "draftsmith", "prompts", *arguments],
        input=stdin,
        capture_output=True,
        env=os.environ | environment,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
    )


def test_standard_input_to_standard_output_in_any_locale():
    table = "prompt;category\ncafé\u2028noir;\nb;math\nb;math\n"
    done = run("-", stdin=gzip.compress(table.encode("utf-16")), PYTHONIOENCODING="ascii")
    assert done.stdout.decode().splitlines() == [
        '{"messages": [{"role": "user", "content": "café\\u2028noir"}]}',
        *['{"messages": [{"role": "user", "content": "b"}], "category": "math"}'] * 2,
    ]
    assert b"Rows read: 3." in done.stderr


def test_no_heavy_library_is_imported():
    done = run("-", stdin=b"Hello", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "datasets", "pyarrow", "openpyxl", "numpy"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_prompt_of_a_million_tokens_passes(files, name):
    prompt = "token " * 1_000_000 + "end"
    row = json.dumps({"prompt": prompt})
    content = {"a.jsonl": f"{row}\n{row}", "a.json": f"[{row},{row}]", "a.csv": f"prompt\n{prompt}\n{prompt}"}
    assert files.texts(name, content.get(name, f"{prompt}\n{prompt}")) == [[prompt]] * 2


@pytest.mark.parametrize(
    ("name", "start", "filler", "megabytes", "cause"),
    [
        ("a.jsonl.gz", b'{"prompt": "', b"a", 100, ":1: A row is over the limit"),
        ("a.json.gz", b'[\n{"prompt": "', b"a", 100, ":2: A row is over the limit"),
        ("a.csv.gz", b'prompt\n"', b"a" * 999 + b"\n", 100, ":2: A row is over the limit"),
        ("a.txt.gz", b"a", b"\n", 5000, "200 times its size"),
        ("a.jsonl.gz", b'{"prompt": ', b"[", 1, ":1: The row is nested too deeply"),
        ("a.json.gz", b"[", b"[", 1, ":1: The row is nested too deeply"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_limits_refuse_under_a_memory_cap(files, name, start, filler, megabytes, cause):
    content = gzip.compress(start) + gzip.compress(filler * (1_000_000 // len(filler))) * megabytes
    done = run(files.save(name, content))
    assert done.returncode == 2
    assert cause in done.stderr.decode()


def test_nesting_within_what_is_kept_is_limited(files):
    def row(depth):
        return '{"prompt": "Q", "tools": [' + '{"a": ' * depth + "1" + "}" * depth + "]}"

    assert files.texts("a.jsonl", row(99)) == [["Q"]]
    assert "100 levels" in files.refusal("a.jsonl", row(100))
