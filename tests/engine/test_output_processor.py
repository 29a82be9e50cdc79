"""Stop strings and streaming where tokens are not characters, on a tokenizer with Llama 2's byte fallback."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from draftsmith.config.recipe import TemplateSettings
from draftsmith.engine.output_processor import OutputProcessor
from draftsmith.engine.request import Request, RequestOutput
from draftsmith.models.chat_tokenizer import ChatTokenizer

TOKENS = ["ab", "cde", "f", "<0x0A>", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>"]  # "abcdef\n😀"


class ScriptedEngine:
    def __init__(self, tokens_a_round):
        self.tokens_a_round = tokens_a_round

    def stream(self, requests, follow_up):
        output = RequestOutput(0, requests[0])
        while not output.finish_reason:
            output.token_ids = list(range(len(TOKENS)))[: len(output.token_ids) + self.tokens_a_round]
            output.finish_reason = "length" if len(output.token_ids) == len(TOKENS) else None
            yield output

    def abort(self, output):
        output.finish_reason = "abort"

    def remember(self, output):
        pass


@pytest.fixture(scope="module")
def chat():
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "f"))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    return ChatTokenizer(SimpleNamespace(tokenizer=tokenizer, stop_ids=(), config=None), TemplateSettings())


@pytest.mark.parametrize("tokens_a_round", [1, 2, 5, 8])
@pytest.mark.parametrize(
    ("stops", "text", "tokens", "finish"),
    [
        ([], "abcdef\n😀", 8, "length"),
        (["\n"], "abcdef", 4, "stop"),
        (["😀"], "abcdef\n", 8, "stop"),
        (["d"], "abc", 2, "stop"),
        (["d", "bcde"], "a", 2, "stop"),
        (["bcdef", "d"], "abc", 2, "stop"),
        (["efg"], "abcdef\n😀", 8, "length"),
    ],
)
def test_the_text_and_tokens_are_the_same_however_many_a_round_accepts(
    chat, tokens_a_round, stops, text, tokens, finish
):
    processor = OutputProcessor(ScriptedEngine(tokens_a_round), chat, stops)
    streamed = ""
    for output in processor.stream([Request([0], 8)]):
        streamed += processor.new_text(output)
    assert (streamed, processor.text(output), len(output.token_ids), output.finish_reason) == (
        text,
        text,
        tokens,
        finish,
    )
