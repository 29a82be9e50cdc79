import bz2
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, json_scanner, read_prompts

ROWS = [{"prompt": "One, café?", "response": "007"}, {"prompt": "NA", "response": "1.10"}]
EXPECTED = [["One, café?", "007"], ["NA", "1.10"]]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'prompt,response\n"One, café?",007\nNA,1.10\n'
LAYOUTS = {
    "lines.jsonl": LINES,
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "joined.jsonl": LINES.replace("}\n{", "}\n\ufeff{"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "row-a-line.json": "[\n" + LINES.replace("}\n{", "},\n{") + "]",
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "under-a-key.json": json.dumps({"tags": ["a"], "set": ROWS, "version": 1.5}, indent=1),
    "under-conversations.json": json.dumps({"conversations": ROWS}),
    "plain.csv": TABLE,
    "semicolons.csv": "Prompt ; RESPONSE\nOne, café?;007\nNA;1.10".replace("; ", ";"),
    "tabs.csv": "prompt\tresponse\nOne, café?\t007\nNA\t1.10\n",
    "padded.csv": 'id, prompt, response\n1, "One, café?", 007\n2, NA, 1.10\n',
    "title.csv": "Prompts\n\n" + TABLE,
    "details.csv": 'Query,all tickets\nUser,ann\n\nid,prompt,response\n1,"One, café?",007\n2,NA,1.10\n',
    "groups.csv": 'Input,,Output\nid,prompt,response\n1,"One, café?",007\n2,NA,1.10\n',
    "sep.csv": "sep=,\n" + TABLE,
    "gaps.csv": "\n" + TABLE.replace("\n", ",\n,,\n\n"),
    "joined.csv": TABLE.replace("NA", "prompt,response\nNA"),
    "pandas.csv": ',prompt,response,kind\n0,"One, café?",007,question\n1,NA,1.10,text\n',
}


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book):
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def arrow(rows):
    table = pa.Table.from_pylist(rows)
    buffer = io.BytesIO()
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write(table)
    return buffer.getvalue()


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_in_each_encoding_and_line_end(files, name):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]:
        for line_end in ["\n", "\r\n", "\r"]:
            content = LAYOUTS[name].replace("\n", line_end).encode(encoding, "ignore")
            assert files.texts(name, content) == EXPECTED, (encoding, line_end)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["export", "export.txt", "export.json", "export.csv"])
def test_content_outranks_the_name(files, layout, name):
    assert files.texts(name, LAYOUTS[layout]) == EXPECTED


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_binary_formats_and_compression(files, compress):
    sheet = saved(workbook(Data=[["Title"], [], [None, " Prompt", "response"], *([None, *row] for row in EXPECTED)]))
    for content in [LINES.encode(), TABLE.encode("utf-16"), sheet, parquet(ROWS), arrow(ROWS)]:
        assert files.texts("export", compress(content)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", 'One, two\r\n\r\n  007 \n"a"\u2028b\x0cc\n', ["One, two", "  007", '"a"\u2028b\x0cc']),
        ("a.txt", "Question, what is this?\nTell me.\n", ["Question, what is this?", "Tell me."]),
        ("a.txt", '{"a": 1} is what?\nTell me.\n', ['{"a": 1} is what?', "Tell me."]),
        ("a.txt", "[INST] Hi\n42\n", ["[INST] Hi", "42"]),
        ("a.csv", 'prompt\nOne, two\n"Three,\nfour"\nnull\n', ["One, two", "Three,\nfour", "null"]),
        ("a.csv", "prompt\nText, question, answer\nGo\n", ["Text, question, answer", "Go"]),
        ("a.csv", "id;prompt\n1;Text, question, answer\n2;Go\n", ["Text, question, answer", "Go"]),
        ("a.csv", "Prompts\nprompt\nGo\n", ["Go"]),
        ("a.csv", "Prompts, May\nprompt\nGo\n", ["Go"]),
        ("a.csv", "\n" * 40 + "question,time to first token\nGo,1\n", ["Go"]),
        ("a.csv", "What is this?\nTell me\n", ["What is this?", "Tell me"]),
        ("a.csv", "prompt,note\nGo\n", ["Go"]),
        ("a.tsv", 'id\tprompt\n1\t"Hamlet" is by whom?\n2\tGo\n', ['"Hamlet" is by whom?', "Go"]),
        ("a.json", '{"prompts": ["a", "b"]}', ["a", "b"]),
        ("a.json", '["a", "b",]', ["a", "b"]),
        ("a.json", '[{"instruction": "a", "input": NaN, "id": 18446744073709551615}]', ["a"]),
        ("a.csv", "id;prompt;cost, EUR\n1;One, two;0,5\n", ["One, two"]),
        ("a.json", '{"prompt": "a", "documents": [{"text": "b"}]}', ["a"]),
        ("a.json", '{\n"messages": [{"role": "user", "content": "a"}]\n}', ["a"]),
    ],
)
def test_typed_files(files, name, content, prompts):
    assert files.texts(name, content) == [[prompt] for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "id,Anfrage\n1,Q\n", {"column": "anfrage"}),
        ("export", "What our users asked us in May\n\nid,ask\n1,Q\n", {"column": "ask"}),
        ("a.csv", "What our users asked us in May\n\nid;ask\n1;Q\n", {"column": "ask"}),
        ("a.csv", "1,Q\n", {"column": "2", "container": "csv"}),
        ("a.csv", "Q\n", {"container": "text"}),
        ("a.json", '{"train": [{"text": "Q"}], "test": [{"text": "R"}]}', {"column": "train"}),
        ("a.json", '{"data": [{"ask": "Q"}]}', {"column": "data.ask"}),
        ("a.json", '{"data": [{"ask": "Q"}]}', {"column": "ask"}),
    ],
)
def test_the_flag_that_a_refusal_names_settles_it(files, name, content, settings):
    assert f"--{next(iter(settings))}" in files.refusal(name, content)
    assert files.texts(name, content, **settings) == [["Q"]]


@pytest.mark.parametrize(
    ("name", "content", "start"),
    [
        ("a.jsonl", "", "a.jsonl: The file is empty"),
        ("a.json", "[]", "a.json: The file holds no rows"),
        ("a.csv", "prompt,response\n", "a.csv: The file holds no rows"),
        ("a.txt", bytes(range(256)) * 4, "a.txt: This is a binary file"),
        ("a.txt", bytes(100), "a.txt: This is a binary file"),
        ("a.jsonl", LINES + '{"prompt": "cut', "a.jsonl:3: The JSON is invalid"),
        ("a.json", '[\r{"prompt": "a"},\r{"prompt": b}\r]', "a.json:3: The JSON is invalid"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "a.json:3: The JSON is invalid. Add the ','"),
        ("a.json", '[\n{"prompt": "a"}', "a.json:2: The JSON is invalid. The file is cut off"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "a.csv:4: The row has more cells than the header"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "a.csv:3: The quotes are unbalanced"),
        ("a.csv", "prompt,prompt\na,b\n", "a.csv:1: Two columns are named"),
        ("a.csv", "ask,kind,note\nHi,,\nWhy,question,x\nSo,y,z\n", "a.csv: There is no prompt column among 'ask'"),
        ("a.csv", "Why?,question\nGo.,order\n", "a.csv: There is no prompt column among 'Why?'"),
        ("a.csv", "```csv\nprompt\na\n```\n", "a.csv: The file starts with a Markdown code fence"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a.parquet: The file is a Git LFS pointer"),
        ("a.parquet", parquet(ROWS)[:-9], "a.parquet: This is not a readable parquet file"),
        ("a.xlsx", saved(workbook(A=[["prompt"]]))[:99], "a.xlsx: This is not a readable xlsx file"),
        ("a.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "a.xls: This is an old or password-protected"),
        ("a.yaml", "- prompt: a\n", "a.yaml: The content is not a table"),
        ("a.gz", gzip.compress(LINES.encode())[:-9], "a.gz: The archive is cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_refusals_name_file_line_and_cause(files, name, content, start):
    assert files.refusal(name, content).startswith(start)


@pytest.mark.parametrize(
    ("content", "column"), [("1,Q\n2,R\n", "2"), ("Q,0\nR,1\n", "1"), (",0,1\n0,A,Q\n1,B,R\n", "1")]
)
def test_a_column_number_that_is_also_a_value_loses_no_rows(files, content, column):
    assert files.texts("a.csv", content, column=column) == [["Q"], ["R"]]


def test_a_broken_first_line_can_be_skipped(files):
    assert files.texts("log", '{"prompt": "cut\n' + LINES, skip_bad_rows=True) == EXPECTED


def test_json_is_the_same_wherever_the_window_ends(files, monkeypatch):
    document = json.dumps({"scale": -1.25e-10, "done": False, "data": ROWS}, indent=1)
    for size in range(1, 40):
        monkeypatch.setattr(json_scanner, "CHUNK_CHARACTERS", size)
        assert files.texts("a.json", document) == EXPECTED
        assert [each.origin[-2:] for each in files.read("a.json", document)] == [":5", ":9"]


def test_workbook_cells_read_as_shown(files):
    book = workbook(A=[["prompt"], [7], [1.1], [0.5], [12.0], [True], ["a_x000D_\nb"]])
    for cell, shown_as in {"A2": "000", "A3": "0.00", "A4": "0%"}.items():
        book["A"][cell].number_format = shown_as
    assert files.texts("a.xlsx", saved(book)) == [["007"], ["1.10"], ["50%"], ["12"], ["TRUE"], ["a\r\nb"]]


def test_every_sheet_is_read_or_named(files, caplog):
    book = workbook(Notes=[["These are our prompts"]], A=[["prompt"], ["a"]], B=[["text"], ["b"]], C=[["text"], ["c"]])
    book["C"].sheet_state = "hidden"
    assert files.texts("a.xlsx", saved(book)) == [["a"], ["b"]]
    assert "'Notes' is left out" in caplog.text and "'C' is left out" in caplog.text


def test_a_zip_is_not_taken_for_a_workbook(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", LINES)
    assert "Unpack it" in files.refusal("a.zip", buffer.getvalue())


def test_parquet_adds_no_nulls_to_tools(files):
    tools = [[{"type": "function", "function": {"name": "f", "parameters": {key: 1}}}] for key in "xy"]
    read = files.read("a.parquet", parquet([{"prompt": "Q", "tools": each} for each in tools]))
    assert [each.tools for each in read] == tools


def test_a_huge_repeated_parquet_cell_is_refused_before_it_is_copied(files):
    cells = pa.DictionaryArray.from_arrays([0] * 64, ["a" * 33_000_000])
    pq.write_table(pa.table({"text": cells}), buffer := io.BytesIO(), compression="zstd", store_schema=False)
    assert files.refusal("a.parquet", buffer.getvalue()).startswith("a.parquet:row 1: A row is over the limit")
    assert pa.default_memory_pool().max_memory() < 1_000_000_000


def test_a_workbook_that_expands_too_far_is_refused(files, monkeypatch):
    monkeypatch.setattr("draftsmith.prompts.rows.FREE_EXPANSION_BYTES", 1000)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * 1_000_000)
    assert "200 times its size" in files.refusal("a.xlsx", buffer.getvalue())


def test_folders_and_globs(files, caplog):
    for name, content in {"b.csv": "text\nb", "a/a.txt": "a", "README.txt": "no", "c.log": "c"}.items():
        files.save(f"set [1]/{name}", content)

    def prompts(path):
        return [each.messages[0]["content"] for each in read_prompts(PromptSource(path=f"{files.folder}/{path}"))]

    assert prompts("set [1]") == ["a", "b"]
    assert "'README.txt', 'c.log'" in caplog.text
    assert prompts("**/*.log") == ["c"]
    with pytest.raises(DraftsmithError, match="no such file"):
        prompts("missing.jsonl")
