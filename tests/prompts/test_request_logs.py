"""Logs of servers and gateways. Each row is model-written, in the form that its API or its logger documents."""

import json

import pytest

from draftsmith.prompts import PromptPool, PromptSource, select_prompts


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*messages, **more):
    return {"model": "m", "messages": list(messages), **more}


def call(number):
    function = {"name": "tide", "arguments": json.dumps({"port": number})}
    return message("assistant", None, tool_calls=[{"id": f"c{number}", "type": "function", "function": function}])


def agent_requests(task, steps, result="low"):
    messages = [message("user", task)]
    for number in range(steps):
        yield chat(*messages)
        messages += [call(number), message("tool", f"{result} {number}", tool_call_id=f"c{number}")]


def asking(*texts):
    return chat(*[each for text in texts for each in (message("user", text), message("assistant", "A"))][:-1])


SCHEMA = {"type": "object"}
CACHE_POINT = {"cachePoint": {"type": "default"}}
TOOL = {"type": "function", "function": {"name": "tide", "description": "d", "parameters": SCHEMA}}
APIS = {
    "responses": {
        "url": "/v1/responses",
        "body": {
            "model": "m",
            "instructions": "S",
            "text": {"format": {"type": "text"}},
            "tools": [{"type": "function", **TOOL["function"]}, {"type": "web_search"}],
            "input": [
                {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Q"}]},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
                {"type": "web_search_call", "status": "completed"},
                {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "tide", "arguments": '{"port": 1}'},
                {"type": "function_call_output", "call_id": "c", "output": '{"m": 2}'},
            ],
        },
        "response": {"output": [{"type": "message", **message("assistant", [{"type": "output_text", "text": "A"}])}]},
    },
    "anthropic": {
        "request": {
            "method": "POST",
            "path": "/v1/messages?beta=true",
            "body": json.dumps(
                chat(
                    message("user", "Q"),
                    message(
                        "assistant",
                        [
                            {"type": "thinking", "thinking": "hm"},
                            {"type": "redacted_thinking", "data": "x"},
                            {"type": "tool_use", "id": "c", "name": "tide", "input": {"port": 1}},
                        ],
                    ),
                    message("user", [{"type": "tool_result", "tool_use_id": "c", "content": '{"m": 2}'}]),
                    system=[{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
                    tools=[{"name": "tide", "description": "d", "input_schema": SCHEMA}],
                )
            ),
        },
        "response": {"status_code": 200, "body": message("assistant", [{"type": "text", "text": "A"}])},
    },
    "gemini": {
        "path": "/v1beta/models/m:generateContent",
        "requestBody": {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "tools": [{"functionDeclarations": [TOOL["function"]]}],
            "contents": [
                {"parts": [{"text": "Q"}]},
                {
                    "role": "model",
                    "parts": [{"text": "hm", "thought": True}, {"functionCall": {"name": "tide", "args": {"port": 1}}}],
                },
                {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"m": 2}}}]},
            ],
        },
        "responseBody": {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}}]},
    },
    "bedrock": {
        "modelId": "m",
        "input": {
            "inputBodyJson": {
                "system": [{"text": "S"}, CACHE_POINT],
                "toolConfig": {
                    "tools": [
                        {"toolSpec": {"name": "tide", "description": "d", "inputSchema": {"json": SCHEMA}}},
                        CACHE_POINT,
                    ]
                },
                "messages": [
                    message("user", [{"text": "Q"}, CACHE_POINT]),
                    message(
                        "assistant",
                        [
                            {"reasoningContent": {"reasoningText": {"text": "hm"}}},
                            {"toolUse": {"toolUseId": "c", "name": "tide", "input": {"port": 1}}},
                        ],
                    ),
                    message("user", [{"toolResult": {"toolUseId": "c", "content": [{"json": {"m": 2}}]}}]),
                ],
            }
        },
        "output": {"outputBodyJson": {"output": {"message": message("assistant", [{"text": "A"}])}}},
    },
    "litellm": {
        "call_type": "acompletion",
        "status": "success",
        **chat(
            message("system", "S"), message("user", "Q"), call(1) | {"reasoning": "hm"}, message("tool", '{"m": 2}')
        ),
        "model_parameters": {"tools": [TOOL]},
        "response": {"choices": [{"message": message("assistant", "A")}]},
    },
    "cohere": {
        "endpoint": "/cohere/v2/chat",
        "request": chat(
            *(message("system", "S"), message("user", "Q"), call(1) | {"tool_plan": "hm"}, message("tool", '{"m": 2}')),
            tools=[TOOL],
        ),
        "response": {"message": message("assistant", [{"type": "text", "text": "A"}])},
    },
}


@pytest.mark.parametrize("row", APIS.values(), ids=APIS)
def test_every_api_gives_the_same_tool_trace(files, row):
    (read,) = files.read("log.jsonl", [row])
    expected = [("system", "S"), ("user", "Q"), ("assistant", ""), ("tool", '{"m": 2}'), ("assistant", "A")]
    assert [(each["role"], each["content"]) for each in read.messages] == expected
    assert [each["function"] for each in read.messages[2]["tool_calls"]] == [{"name": "tide", "arguments": {"port": 1}}]
    assert (read.messages[2]["reasoning_content"], read.tools) == ("hm", [TOOL])


def test_a_stored_response_is_continued_by_its_id(files, caplog):
    def row(number, text, **more):
        output = [{"type": "message", **message("assistant", f"A{number}")}]
        return {"request": {"model": "m", "input": text, **more}, "response": {"id": f"r{number}", "output": output}}

    rows = [row(1, "Q1"), row(2, "Q2", previous_response_id="r1"), row(3, "Q3", previous_response_id="gone")]
    assert files.texts("log.jsonl", rows) == [["Q1", "A1"], ["Q1", "A1", "Q2", "A2"]]
    assert "Left out 1 requests that continue a response which is not in the log." in caplog.text


def test_what_is_no_generation_is_skipped_and_counted(files, caplog):
    other_routes = [
        {"method": "GET", "path": "/health", "status": 200},
        {"method": "POST", "path": "/admin/reload", "status": 204},
        {"path": "/v1/embeddings", "request": {"model": "e", "input": "no"}},
        {"url": "https://gateway.example/v1/messages/count_tokens", "body": asking("no")},
        {"request": {"model": "m", "input": ["no", "no"]}},
        {"request": {"model": "m", "query": "no", "documents": ["no"]}},
        {"call_type": "aembedding", **asking("no")},
    ]
    failed = [
        {"path": "/v1/chat/completions", "status": 429, "request": asking("no")},
        {"path": "/v1/chat/completions", "status": "502"},
        {"body": asking("no"), "response": {"status_code": 500}},
        {"request": asking("no"), "response": {"error": {"message": "overloaded"}}},
        {"call_type": "acompletion", "status": "failure", **asking("no")},
    ]
    streamed = {"request": asking("yes"), "error": None, "status": 200, "response": 'data: {"choices": []}\n\n'}
    assert files.texts("log.jsonl", [*other_routes, streamed, *failed]) == [["yes"]]
    assert "Left out 7 requests to other routes." in caplog.text and "Left out 5 requests that failed." in caplog.text
    assert "no request for a generation, only 5 requests that failed" in files.refusal("log.jsonl", failed)


def test_a_dataset_with_columns_like_a_logs_is_read_whole(files):
    rows = [
        {"question": "Q", "url": "https://example.org/health", "status": 404},
        {"prompt": "Q", "model": "m", "temperature": 1, "error": "typo"},
        {"prompt": "Q", "path": "/home/me/a.py", "request": {"id": 1}},
    ]
    assert [(each.messages, each.raw) for each in files.read("a.jsonl", rows)] == [([message("user", "Q")], None)] * 3


@pytest.mark.parametrize(
    ("row", "prompts"),
    [
        ({"url": "/v1/completions", "body": {"prompt": ["a", "b"]}}, [("a", "text"), ("b", "text")]),
        ({"model": "m", "prompt": "a", "max_tokens": 5}, [("a", "text")]),
        ({"url": "/v1/completions", "body": {"prompt": [5, 6]}}, [("[5, 6]", "token_ids")]),
        ({"path": "/generate", "body": {"text": "a", "sampling_params": {}}}, [("a", "text")]),
        ({"path": "/vertex_generate", "body": {"instances": [{"input_ids": [5]}]}}, [("[5]", "token_ids")]),
        ({"path": "/api/generate", "body": {"model": "m", "prompt": "a"}}, [("a", None)]),
        ({"path": "/api/generate", "body": {"model": "m", "prompt": "a", "raw": True}}, [("a", "text")]),
        (chat([message("user", "a")], [message("user", "b")]), [("a", None), ("b", None)]),
    ],
)
def test_completions_and_batches(files, row, prompts):
    assert [(each.messages[0]["content"], each.raw) for each in files.read("log.jsonl", [row])] == prompts


def test_template_kwargs_are_kept_and_the_sampling_is_summarized(files, caplog):
    rows = [
        {"request": asking("a") | {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0.7}},
        {"request": asking("a") | {"reasoning_effort": "low", "temperature": 0.7, "max_completion_tokens": 900}},
        {"request": asking("a") | {"temperature": 0}},
        {"prompt": "a", "chat_template_kwargs": {"x": 1}},
    ]
    kwargs = [{"enable_thinking": False}, {"reasoning_effort": "low", "enable_thinking": True}, None, {"x": 1}]
    assert [each.template_kwargs for each in files.read("log.jsonl", rows)] == kwargs
    assert "temperature is 0.7 in 2, 0 in 1." in caplog.text and "max_tokens is 900 in 1." in caplog.text
    assert "not used: 'model'." in caplog.text
    assert len(select_prompts([PromptSource(path=files.save("log.jsonl", rows))], None, 0)) == 4


def sglang_log(*events):
    lines = [f"[2026-12-01 10:00:00] {json.dumps({'event': f'request.{event}', 'obj': obj})}" for event, obj in events]
    return "\n".join(["[2026-12-01 09:59:00] The server is ready.", *lines, ""])


@pytest.mark.parametrize("column", [None, "obj.messages"])
def test_sglangs_request_log(files, column):
    inner = {"text": "<user>Q"}
    log = sglang_log(("received.openai", asking("Q")), ("received", inner), ("finished", inner))
    assert files.texts("server.log", log, column=column) == [["Q"]]


def test_sglangs_own_route_and_its_lower_log_levels(files):
    (read,) = files.read("server.log", sglang_log(("received", {"text": "<user>Q"}), ("finished", {"text": "<user>Q"})))
    assert (read.messages, read.raw) == ([message("user", "<user>Q")], "text")
    for event in (("received.openai", asking("a" * 1024 + "..." + "b" * 1024)), ("received", {"rid": "r"})):
        assert "--log-requests-level 3" in files.refusal("server.log", sglang_log(event))


def test_vllms_log(files):
    prefix = "(APIServer pid=7) INFO 12-01 10:00:00 [request_logger.py:84]"
    received = f"{prefix} Received request chatcmpl-1: params: SamplingParams(n=1), lora_request: None.\n"
    assert files.texts("vllm.log", f"{prefix} Request 1 JSON body: {json.dumps(asking('Q'))}\n{received}") == [["Q"]]
    assert "VLLM_REQUEST_BODY_LOG_LEVEL=INFO" in files.refusal("vllm.log", received)


def pool_of(files, rows):
    return PromptPool([PromptSource(path=files.save("log.jsonl", rows))])


def test_requests_that_extend_one_another_fold_into_the_longest(files):
    rows = [*agent_requests("Plan.", 4), *agent_requests("Plan.", 3, result="high"), asking("a", "b", "c")]
    rows += [asking("a"), asking("a", "b"), asking("a", "b", "c")]
    selection = pool_of(files, rows).first(9)
    assert [each.messages[-1]["content"] for each in selection] == ["low 2", "high 1", "c"]
    assert (selection.counts["folded"], selection.counts["duplicates"]) == (7, 1)


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [(("a", "b", "c"), ("a",)), (("a",), ("a", "b", "c")), (("a", "b"), ("a", "edited"))],
    ids=["later", "earlier", "branch"],
)
def test_no_chat_lies_on_both_sides(files, training, evaluation):
    pool = pool_of(files, [asking(*training), asking("other", "b")])
    pool.leave_out(files.read("eval.jsonl", [asking(*evaluation)]))
    assert [each.messages[0]["content"] for each in pool.first(9)] == ["other"]


def test_a_greeting_that_many_chats_share_does_not_make_them_one(files):
    pool = pool_of(files, [asking("Hi", f"q{number}") for number in range(20)])
    pool.leave_out(files.read("eval.jsonl", [asking("Hi", "q3", "and?")]))
    assert len(pool) == 19
