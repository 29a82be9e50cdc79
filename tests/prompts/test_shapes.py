import json

import pytest


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "S"}
QA = [user("Q"), assistant("A")]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}

SHAPES = {
    "openai": ({"messages": [SYSTEM, *QA]}, [SYSTEM, *QA]),
    "bare list": (QA, QA),
    "bare string": ("Q", [user("Q")]),
    "role spellings": ({"Messages": [{"Role": " Developer", "content": "S"}, user("Q")]}, [SYSTEM, user("Q")]),
    "sharegpt": ({"conversations": [{"from": "HUMAN", "value": "Q"}, {"from": "gpt", "value": "A"}]}, QA),
    "pairs": ({"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]}, [SYSTEM, *QA]),
    "history alone": ({"task": "GR", "history": [{"user": "Q", "bot": "A"}]}, QA),
    "gemini": ({"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}]}, QA),
    "alpaca": (
        {"system": "S", "history": [["Q", "A"]], "instruction": "Do", "input": "this", "output": "Done"},
        [SYSTEM, *QA, user("Do\n\nthis"), assistant("Done")],
    ),
    "dolly": ({"instruction": "Q", "context": "", "response": "A"}, QA),
    "input alone": ({"instruction": "", "input": "Q", "output": "A"}, QA),
    "pandas gaps": ({"instruction": "Q", "input": float("nan"), "system": float("nan"), "output": "A"}, QA),
    "details of a request": ({"prompt": "Q", "context": {"region": "eu"}, "tools": float("nan")}, [user("Q")]),
    "gsm8k": ({"question": "Q", "answer": "A"}, QA),
    "answer of zero": ({"question": "Q", "answer": 0}, [user("Q"), assistant("0")]),
    "turns": ({"turns": ["Q", "R"], "reference": ["A", "B"]}, [user("Q"), user("R")]),
    "prompt and completion": ({"prompt": [user("Q")], "completion": [assistant("A")]}, QA),
    "messages outrank prompt": ({"prompt": "Q", "messages": QA}, QA),
    "turns as a count": ({"turns": 1, "conversation": "c-17", "prompt": "Q"}, [user("Q")]),
    "account beside prompt": ({"user": "u-17", "prompt": "Q"}, [user("Q")]),
    "batch": ({"custom_id": "1", "body": {"model": "m", "messages": [user("Q")]}}, [user("Q")]),
    "responses": ({"body": {"instructions": "S", "input": "Q"}}, [SYSTEM, user("Q")]),
    "log": (
        {
            "message": "request served",
            "request": json.dumps({"messages": [user("Q")]}),
            "response": {"choices": [{"message": assistant("A")}]},
        },
        QA,
    ),
    "text parts": ([user([{"type": "text", "text": "Q"}, {"type": "text", "value": "R"}])], [user("Q\nR")]),
    "image": (
        [user([{"type": "image_url", "value": "a.png"}, {"type": "input_text", "text": "Q"}])],
        [user([PICTURE, {"type": "text", "text": "Q"}])],
    ),
    "reasoning": (
        [user("Q"), {**assistant("A"), "reasoning": "hm"}, assistant([{"type": "thinking", "thinking": "so"}])],
        [user("Q"), {**assistant("A"), "reasoning_content": "hm"}, {**assistant(""), "reasoning_content": "so"}],
    ),
    "messages as JSON text": ({"messages": json.dumps(QA)}, QA),
    "messages as pandas writes them": ({"prompt": repr(QA)}, QA),
    "a prompt about messages": ({"prompt": '[{"role": "x"}] Why?'}, [user('[{"role": "x"}] Why?')]),
}


@pytest.mark.parametrize(("row", "messages"), SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("copies", [1, 2])
def test_shape(files, row, messages, copies):
    assert [each.messages for each in files.read("a.jsonl", [row] * copies)] == [messages] * copies


@pytest.mark.parametrize(
    ("tools", "call", "result"),
    [
        (
            {"tools": [TOOL]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"x": 1}'}}]},
            {"role": "tool", "content": "2"},
        ),
        (
            {"functions": [TOOL["function"]]},
            {"role": "assistant", "content": None, "function_call": {"name": "add", "arguments": '{"x": 1}'}},
            {"role": "function", "content": "2"},
        ),
        (
            {"tools": json.dumps([TOOL["function"]])},
            {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
            {"from": "observation", "value": "2"},
        ),
        (
            {"tools": [{"name": "add", "input_schema": {"type": "object"}}]},
            assistant([{"type": "tool_use", "name": "add", "input": {"x": 1}}]),
            user([{"type": "tool_result", "content": "2"}]),
        ),
    ],
)
def test_tools_take_the_form_of_chat_templates(files, tools, call, result):
    [read] = files.read("a.jsonl", [{"messages": [user("Q"), call, result], **tools}])
    assert read.tools == [TOOL]
    assert read.messages[1:] == [{**assistant(""), "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]


def test_a_tool_result_that_is_an_object_becomes_json_text(files):
    row = {"messages": [user("Q"), {"role": "tool", "content": {"sum": 2}, "tool_call_id": "c"}]}
    [read] = files.read("a.jsonl", [row])
    assert read.messages[1] == {"role": "tool", "content": '{"sum": 2}', "tool_call_id": "c"}


def test_broken_arguments_are_kept_as_written(files):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"x": '}}
    [read] = files.read("a.jsonl", [{"messages": [user("Q"), {**assistant(""), "tool_calls": [call]}]}])
    assert read.messages[1]["tool_calls"] == [call]


def test_category_and_origin(files):
    [read] = files.read("a.jsonl", '\n\n{"turns": ["Q"], "category": " math "}\n')
    assert (read.category, read.origin) == ("math", f"{files.folder}/a.jsonl:3")


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "no", "question": "Q"}, "Question"),
        ({"ask": "Q", "input": "no"}, "ask"),
        ({"a.b": "Q"}, "a.b"),
        ({"log": {"call": {"ask": "Q"}}}, "log.call.ask"),
        ({"log": {"messages": [user("Q")]}}, "log"),
    ],
)
def test_column(files, row, column):
    assert files.texts("a.jsonl", [row, row], column=column) == [["Q"], ["Q"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "A role is unknown. Change 'narrator'"),
        ({"messages": [{"content": "Q"}]}, "has no role"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [assistant("A")]}, "no text from the user"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"turns": "['one' 'two']"}, "The JSON is invalid"),
        ({"instruction": " "}, "no text from the user"),
        ({"instruction": {"a": 1}}, "not text"),
        ({"instruction": "half \ud83d"}, "A character is broken"),
        ({"input": "5, 8"}, "Add 'instruction'"),
        ({"ask": "Q"}, "Its columns are 'ask'"),
        ({"user": "u-17", "ask": "Q"}, "may be an account"),
        (7, "not a prompt"),
    ],
)
def test_a_bad_row_stops_or_is_counted(files, caplog, row, cause):
    good = {"instruction": "Q", "input": ""}
    message = files.refusal("a.jsonl", [good, row, good])
    assert message.startswith("a.jsonl:2: ") and cause in message and "--skip-bad-rows" in message
    assert files.texts("a.jsonl", [good, row, good], skip_bad_rows=True) == [["Q"], ["Q"]]
    assert "Rows read: 2. Rows skipped: 1." in caplog.text and cause in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"prompt": "a", "question": "b"}, "'prompt', 'question' are equally likely"), (user("Q"), "single message")],
)
def test_skipping_does_not_settle_an_ambiguity(files, row, cause):
    message = files.refusal("a.jsonl", [{"prompt": "Q"}, row], skip_bad_rows=True)
    assert cause in message and "--column" in message


def test_skipping_every_row_is_refused(files):
    assert "Every row is broken" in files.refusal("a.jsonl", [1, 2], skip_bad_rows=True)


def test_summary_names_shapes_and_unused_columns(files, caplog):
    files.read("a.jsonl", [{"question": "Q", "answer": "A", "id": 1}, {"messages": QA}])
    assert caplog.messages[2:] == [
        "  Read 1 as text, with the prompt from 'question', the answer from 'answer'.",
        "  Read 1 as messages, with the prompt from 'messages'.",
        "  These columns were not used: 'id'.",
    ]
