"""Chat templates as a server applies them, on the real templates that TRL ships."""

import json
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from helpers import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftsmith.config.recipe import TemplateSettings
from draftsmith.engine.prompt_check import PromptCheck
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.prompts import Conversation
from draftsmith.prompts.messages import to_messages, to_tools

FOLDER = Path(trl.__file__).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja")) if "training" not in path.stem}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "p"}}, "required": ["port"]}
QUESTION = {"role": "user", "content": "QUESTION"}


def chat_of(template, special_tokens=(), stop="</s>", now=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*special_tokens, stop])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=stop, chat_template=template)
    spec = SimpleNamespace(tokenizer=tokenizer, stop_ids=frozenset([tokenizer.eos_token_id]), config=None)
    return ChatTokenizer(spec, TemplateSettings(), now)


def trace(arguments, content="", call_id="123456789", **more):
    call = {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}
    reply = {"role": "assistant", "content": content, "tool_calls": [call], **more}
    return [QUESTION, reply, {"role": "tool", "tool_call_id": call_id, "content": "RESULT"}]


def can_take_a_trace(tokenizer):
    """Ask transformers alone, with the call in each form that a template may want."""
    tools = [{"type": "function", "function": {"name": "tide", "description": "d", "parameters": PARAMETERS}}]
    for messages in (trace(each, content) for each in ({"port": "ARG"}, '{"port": "ARG"}') for content in ("", None)):
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)
        except Exception:
            continue
        if all(word in text for word in ("QUESTION", "ARG", "RESULT")):
            return True
    return False


def test_a_tool_trace_renders_on_every_template_that_can_take_one():
    chats = {name: chat_of(template) for name, template in TEMPLATES.items()}
    able = {name: chat for name, chat in chats.items() if can_take_a_trace(chat.tokenizer)}
    assert able.keys() >= {"deepseekv3", "deepseekv3_v6", "gptoss", "mistral_medium_3_5", "qwen3_6", "llama3_1"}
    instructions = [{"role": "system", "content": "RULE"}, {"role": "developer", "content": "ORDER"}]
    tools = to_tools([{"name": "tide", "parameters": PARAMETERS}])
    for name, chat in able.items():
        for arguments in ({"port": "ARG"}, '{"port": "ARG"}'):
            messages = to_messages([*instructions, *trace(arguments, call_id="call_a1b2c3d4e5", reasoning="hm")])
            conversation = Conversation(messages, tools=tools)
            assert PromptCheck(chat).check(conversation), name
            text = chat.render(conversation, messages)
            assert all(word in text for word in ("RULE", "QUESTION", "ARG", "RESULT")) and '\\"port' not in text, name
        for awkward in (trace('{"port": '), trace({"port": "ARG"}, "Let me look.", reasoning="hm")):
            assert "RESULT" in chat.render(conversation, to_messages(awkward)), name


def test_a_template_that_insists_on_short_call_ids_gets_them_in_pairs():
    template = (
        "{% for m in messages %}{% for id in (m.tool_calls or []) | map(attribute='id') | list or [m.tool_call_id] "
        "if m.role != 'user' %}{{ raise_exception('id') if id | length != 9 }}{{ id }} {% endfor %}{% endfor %}"
    )
    for call_id in ("call_a1b2c3d4e5", None):
        messages = to_messages(trace({}, call_id=call_id))
        of_call, of_result = chat_of(template).render(Conversation(messages), messages).split()
        assert of_call == of_result and of_call.isalnum()


HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
ANALYSIS = "<|channel|>analysis<|message|>PONDER<|end|><|start|>assistant"
GEMMA = ["<|turn>", "<|channel>", "<channel|>"]
REPLIES = {
    "gptoss": (HARMONY, "<|return|>", f"{ANALYSIS}<|channel|>final<|message|>ANSWER"),
    "gemma4": (GEMMA, "<turn|>", "<|channel>thought\nPONDER\n<channel|>ANSWER"),
    "qwen3": (["<|im_start|>"], "<|im_end|>", "<think>\nPONDER\n</think>\n\nANSWER"),
    "qwen3_6": (["<|im_start|>"], "<|im_end|>", "PONDER\n</think>\n\nANSWER"),
    "mistral_medium_3_5": (["[THINK]", "[/THINK]"], "</s>", "[THINK]PONDER[/THINK]ANSWER"),
}


def parsed(chat, text):
    conversation = Conversation([QUESTION], template_kwargs={"enable_thinking": True})
    prompt = chat.encode(conversation, [QUESTION]).token_ids
    return chat.parse_reply(conversation, prompt, chat.tokenizer.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("edit", ["", "{# A fine-tune has edited it, so TRL does not know it. #}"], ids=["", "edited"])
@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_is_told_from_the_answer(name, edit):
    special_tokens, stop, reply = REPLIES[name]
    chat = chat_of(TEMPLATES[name] + edit, special_tokens, stop)
    assert parsed(chat, reply + stop) == {"role": "assistant", "content": "ANSWER", "reasoning_content": "PONDER"}
    assert parsed(chat, reply.partition("DER")[0]) == {"role": "assistant", "content": "", "reasoning_content": "PON"}


def test_a_tool_call_is_parsed_and_a_broken_one_stays_text():
    chat = chat_of(TEMPLATES["qwen2_5"], ["<|im_start|>"], "<|im_end|>")
    function = {"name": "tide", "arguments": {"port": "ARG"}}
    reply = parsed(chat, f"<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>")
    assert reply == {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    assert parsed(chat, "<tool_call>{no</tool_call><|im_end|>")["content"] == "<tool_call>{no</tool_call>"


def test_a_template_prints_the_date_that_it_is_given():
    chat = chat_of(TEMPLATES["llama3_2"], now=datetime(2001, 2, 3))
    assert "Today Date: 03 Feb 2001" in chat.render(Conversation([QUESTION]), [QUESTION])


def test_a_request_sets_a_templates_variables_but_cannot_replace_it():
    conversation = Conversation([QUESTION], template_kwargs={"mood": "calm", "chat_template": "x", "tokenize": True})
    assert chat_of("{{ mood }}" + tiny.CHATML).render(conversation, [QUESTION]).startswith("calm<|start|>user")
