"""Converts the requests and responses of other APIs to the form of OpenAI's chat completions."""

from typing import Any

from draftsmith.prompts.conversation import Message
from draftsmith.prompts.messages import is_message
from draftsmith.prompts.rows import BadRow

_PROMPT_KEYS = ("prompt", "text", "inputs", "input_ids", "token_ids", "messages")  # the last in LiteLLM's logs
_SAMPLING_KEYS = {"temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens"}
_READ_ELSEWHERE = {*_SAMPLING_KEYS, "chat_template_kwargs", "reasoning_effort", "response", "output"}


def to_chat_request(body: dict[str, Any]) -> dict[str, Any]:
    """Convert the body of a request to OpenAI's Responses API, to Gemini's or to Bedrock's Converse."""
    row = {key: value for key, value in body.items() if key not in _READ_ELSEWHERE}
    if "input" in row and row.keys().isdisjoint({"messages", "prompt", "instruction", "question", "query"}):
        items = row.pop("input")
        row["messages"] = (
            from_response_items(items) if isinstance(items, list) else [{"role": "user", "content": items}]
        )
        row.pop("text", None)  # It is the format of the response.
    if isinstance(row.get("contents"), list):
        row["messages"] = [{"role": "user"} | turn if isinstance(turn, dict) else turn for turn in row.pop("contents")]
    match row.pop("systemInstruction", None) or row.pop("system_instruction", None):
        case {"parts": system} | str(system):
            row["system"] = system
    match row.pop("toolConfig", None):
        case {"tools": tools}:
            row["tools"] = tools
    if isinstance(row.get("tools"), list):
        row["tools"] = [function for tool in row["tools"] for function in _functions(tool)]
    return row


def to_completion_prompts(body: dict[str, Any]) -> list[str | list[int]]:
    """Return the prompts of a request for completions, which may be a batch, and may be token IDs."""
    match body.get("instances") or next((body[key] for key in _PROMPT_KEYS if body.get(key)), None):
        case str(text):
            return [text]
        case [{"content": str(text)}]:
            return [text]
        case [dict(), *_] as instances if "instances" in body:
            return [prompt for instance in instances for prompt in to_completion_prompts(instance)]
        case list(token_ids) if _are_token_ids(token_ids):
            return [token_ids]
        case list(batch) if all(isinstance(prompt, str) or _are_token_ids(prompt) for prompt in batch):
            return batch
    raise BadRow("The request has no prompt", 'Give it a "prompt" of text or of token IDs.')


def from_response_items(items: list[Any]) -> list[Any]:
    """In the Responses API, an assistant's reasoning, text and calls are separate items. They become one message."""
    messages: list[Any] = []

    def add_to_reply(*parts: Any) -> None:
        if not (messages and isinstance(messages[-1], _Reply)):
            messages.append(_Reply(role="assistant", content=[]))
        messages[-1]["content"] += parts

    for item in items:
        match item:
            case {"type": "reasoning"}:
                texts = [part.get("text", "") for part in item.get("content") or item.get("summary") or ()]
                add_to_reply({"type": "thinking", "thinking": "\n".join(texts)})
            case {"type": "function_call" | "custom_tool_call"}:
                arguments = item.get("arguments") or item.get("input")
                add_to_reply(
                    {"type": "tool_use", "id": item.get("call_id"), "name": item.get("name"), "input": arguments}
                )
            case {"type": "function_call_output" | "custom_tool_call_output"}:
                messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
            case {"role": "assistant", "content": content} if not item.get("tool_calls"):
                add_to_reply(*content if isinstance(content, list) else [content])
            case {"type": str()} if "role" not in item:
                pass  # The server ran this tool itself, and no chat template has a place for it.
            case _:
                messages.append(item)
    return messages


def reply_of(response: Any) -> Any:
    """Return the assistant's message in a logged response, or its text, or None."""
    match response:
        case {"choices": [{"message": reply}, *_]} | {"output": {"message": reply}} | {"message": dict(reply)}:
            return reply
        case {"candidates": [{"content": reply}, *_]} | {"choices": [{"text": reply}, *_]}:
            return reply
        case {"output": list(items)}:
            return next(reversed(from_response_items(items)), None)
        case {"response": str(reply)} | {"generated_text": str(reply)} | {"text": str(reply)}:
            return reply
        case str() if not response.lstrip().startswith(("data:", "event:")):  # A stream's events are no reply.
            return response
    return response if isinstance(response, list) or is_message(response) else None


class _Reply(Message):
    """An assistant's message that further items may still be added to."""


def _functions(tool: Any) -> list[Any]:
    """A tool that the server runs itself, such as a web search, declares no function."""
    match tool:
        case {"functionDeclarations": list(functions)} | {"function_declarations": list(functions)}:
            return functions
        case {"toolSpec": {"name": name, "inputSchema": {"json": schema}} as spec}:
            return [{"name": name, "description": spec.get("description", ""), "parameters": schema}]
        case {"type": "custom", "name": _, "input_schema": _}:
            return [tool | {"type": "function"}]
        case {"type": kind} if kind != "function":
            return []
        case {"cachePoint": _}:
            return []
    return [tool]


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, int) for item in value)
