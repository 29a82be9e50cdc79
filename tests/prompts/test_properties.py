"""Any text comes back unchanged, and any damage ends in valid conversations or a clean refusal."""

import csv
import gzip
import io
import json
import random
import string

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from draftsmith.config.yaml_file import read_recipe_file
from draftsmith.errors import DraftsmithError
from draftsmith.prompts.columns import COMPANIONS, RANKS

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
AWKWARD = ["007", "1.10", "NA", "null", "prompt", "\u2028", "\x85", "\r\n", "\r", "\n", '"', ",", ";", "\t", " "]
# Text that is mostly control characters is refused as binary, and xlsx cannot hold them.
CHARACTERS = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufffe\uffff")
TEXTS = st.lists(st.sampled_from(AWKWARD) | CHARACTERS, min_size=1, max_size=12).map("".join).filter(str.strip)


def as_table(rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_workbook(rows):
    book = openpyxl.Workbook()
    for number, cells in enumerate([list(rows[0]), *(row.values() for row in rows)], 1):
        for column, text in enumerate(cells, 1):
            book.active.cell(number, column, text.replace("\r", "_x000D_")).data_type = "s"
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode(),
    "a.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False).encode(),
    "keyed.json": lambda rows: json.dumps({"data": rows}).encode(),
    "a.csv": lambda rows: as_table(rows, ",").encode(),
    "semicolons.csv": lambda rows: as_table(rows, ";").encode("utf-8-sig"),
    "a.tsv": lambda rows: as_table(rows, "\t").encode("utf-16"),
    "a.csv.gz": lambda rows: gzip.compress(as_table(rows, ",").encode(), mtime=0),
    "a.xlsx": as_workbook,
    "a.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
@settings(seeded, max_examples=40)
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS).map(list), min_size=1, max_size=4))
def test_any_text_comes_back_unchanged(files, name, pairs):
    rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    assert files.texts(name, WRITERS[name](rows)) == pairs


@seeded
@given(texts=st.lists(TEXTS.filter(lambda text: text != "prompt"), min_size=1, max_size=4))
def test_any_text_comes_back_from_a_single_column(files, texts):
    table = as_table([{"prompt": text} for text in texts], ",")
    assert files.texts("a.csv", table) == [[text] for text in texts]


@seeded
@given(texts=st.lists(TEXTS, max_size=4))
def test_any_line_comes_back_from_plain_text(files, texts):
    lines = ["Say hello.", *(text.replace("\r", "").replace("\n", "") + "." for text in texts)]
    assert files.texts("a.txt", "\n".join(lines)) == [[line] for line in lines]


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        noise = rng.choice([b"", rng.randbytes(2), rng.choice(string.punctuation + "\r\n\t\0").encode()])
        content[start : start + rng.choice([0, 1, 1, 5, 10_000])] = noise
    return bytes(content)


def assert_valid_or_refused(files, name, content, **flags):
    try:
        conversations = files.read(name, content, **flags)
    except DraftsmithError as error:
        assert name in str(error)
        return
    assert conversations
    for each in conversations:
        roles = {message["role"] for message in each.messages}
        assert "user" in roles and roles <= {"system", "user", "assistant", "tool"}
        assert json.dumps([each.messages, each.tools, each.category, each.key], ensure_ascii=False).encode()


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files(files, name):
    rng = random.Random(name)
    content = WRITERS[name]([{"prompt": 'Say "café",\nplease', "response": "1.10"}] * 3)
    for _ in range(200):
        flags = {"skip_bad_rows": rng.random() < 0.5, "column": rng.choice([None, None, "1", "data.prompt"])}
        assert_valid_or_refused(files, rng.choice([name, "unnamed"]), damaged(content, rng), **flags)


def test_rows_of_any_structure(files):
    rng = random.Random(0)
    words = ["user", "assistant", "tool", "function_call", "text", "thinking", "tool_use", "tool_result"]
    scalars = [*words, "image_url", "", "[", '{"name": "f"}', "\ud800", None, True, 0, 1.5]
    row_keys = [*RANKS, *(name for names in COMPANIONS.values() for name in names)]
    keys = ["role", "content", "type", "value", "text", "name", "function", "arguments", "tool_calls", "choices"]

    def value(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 2:
            return {key: value(depth - 1) for key in rng.sample(keys, rng.randint(0, 4))}
        return [value(depth - 1) for _ in range(rng.randint(0, 2))] if kind else rng.choice(scalars)

    for _ in range(2000):
        turn = {"role": rng.choice(words[:4]), "content": value(3), rng.choice(keys): value(3)}
        row = rng.choice([{}, {"prompt": "Q"}, {"messages": [{"role": "user", "content": "Q"}, turn]}])
        row |= {key: value(3) for key in rng.sample(row_keys, rng.randint(0, 2))}
        assert_valid_or_refused(files, rng.choice(["a.json", "a.jsonl"]), [row])


def test_damaged_recipes(files):
    rng = random.Random(0)
    recipe = 'seed: !!int 1\na: &a {b: [1e-4, "café\\u00e9"]}\nc:\n  <<: *a\n  d: |\n    text\n'.encode()
    for _ in range(500):
        try:
            assert isinstance(read_recipe_file(files.save("r.yaml", damaged(recipe, rng))), dict)
        except DraftsmithError as error:
            assert "r.yaml" in str(error)
