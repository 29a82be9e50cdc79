"""Stop strings and streaming where tokens are not characters, on a tokenizer with Llama 2's byte fallback."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from draftsmith.config.recipe import TemplateSettings
from draftsmith.engine.engine import Request, RequestOutput
from draftsmith.engine.output_processor import OutputProcessor
from draftsmith.models.chat_tokenizer import ChatTokenizer

TOKENS = ["ab", "cde", "f", "<0x0A>", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>"]  # "abcdef\n😀"


class ScriptedEngine:
    def __init__(self, tokens_a_round):
        self.tokens_a_round = tokens_a_round

    def stream(self, requests):
        reply = RequestOutput(0, requests[0])
        while not reply.finish:
            reply.token_ids = list(range(len(TOKENS)))[: len(reply.token_ids) + self.tokens_a_round]
            reply.finish = "length" if len(reply.token_ids) == len(TOKENS) else None
            yield reply

    def abort(self, reply):
        reply.finish = "abort"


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
    output, streamed = OutputProcessor(ScriptedEngine(tokens_a_round), chat, stops), ""
    for reply in output.stream([Request([0], 8)]):
        streamed += output.new_text(reply)
    assert (streamed, output.text(reply), len(reply.token_ids), reply.finish) == (text, text, tokens, finish)
