"""Sequences that share a prefix run it once, and get what transformers' pass over each whole sequence gives."""

import pytest
import torch
from helpers import tiny

from draftsmith.engine.request import Request, RequestOutput
from draftsmith.eval.cached_reference import CachedReference
from draftsmith.eval.exactness import check_exactness
from draftsmith.models.prefix_cache import PrefixCache, count_hits

ON_OUR_BACKEND = [*tiny.ARCHITECTURES, *tiny.RECURRENT]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("draftsmith.models.prefix_cache.BLOCK_SIZE", 4)
    monkeypatch.setattr("draftsmith.eval.cached_reference._CHUNK_TOKENS", 4)


def branches():
    """Three turns, the last one again, a chat with the same system prompt, and one with nothing in common."""
    history, reply, other = tiny.ragged_prompts([30, 3, 11])
    turns = [history[:end] + reply for end in (21, 25, 29, 29)]
    return [*turns, history[:9] + other[:4], other]


def count_tokens_run(model):
    lengths = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].numel()))
    return lengths


def test_hits_are_the_whole_blocks_that_a_sequence_shares_with_the_one_before():
    assert count_hits(branches()) == 20 + 24 + 32 + 8 + 0


@pytest.mark.parametrize("name", ON_OUR_BACKEND)
@torch.no_grad()
def test_cached_hidden_states_and_logits_are_those_of_a_whole_pass(name):
    model = tiny.architecture(name)
    target = tiny.wrap(model)
    cache = PrefixCache(target, [1])
    reference = CachedReference(target)
    num_with_cache = 0
    for token_ids in branches():
        expected = model(torch.tensor([token_ids]), output_hidden_states=True, use_cache=False)
        states = cache.forward(token_ids)
        torch.testing.assert_close(states.aux, expected.hidden_states[1][0], atol=2e-4, rtol=2e-4)
        torch.testing.assert_close(states.last, expected.hidden_states[-1][0], atol=2e-4, rtol=2e-4)
        positions = [len(token_ids) - back for back in (6, 5, 1)]
        if chunks := reference.logit_chunks(token_ids, positions):
            torch.testing.assert_close(torch.cat(list(chunks)), expected.logits[0, positions], atol=2e-4, rtol=2e-4)
            num_with_cache += 1
    assert num_with_cache == 4


@pytest.mark.parametrize(("name", "passes_over_history"), [("llama", 1), ("qwen3.5", 2)])
def test_a_history_is_not_run_for_each_turn_and_no_bit_depends_on_the_turn_before(name, passes_over_history):
    model = tiny.architecture(name)
    cache = PrefixCache(tiny.wrap(model), [1])
    history = tiny.ragged_prompts([60])[0]
    cache.forward([0] * 62)  # It makes room.
    lengths = count_tokens_run(model)
    for end in range(4, 61, 4):
        states = cache.forward([*history[:end], 1, 2])
    assert sum(lengths) == 60 + 15 * 2 + 56 * (passes_over_history - 1)
    cache.forward([0])
    assert all(map(torch.equal, states, cache.forward([*history, 1, 2])))


def test_a_model_on_the_slow_backend_has_no_prefix_cache():
    assert PrefixCache.if_fast(tiny.wrap(tiny.architecture(next(iter(tiny.ON_TRANSFORMERS_CACHE)))), ()) is None
    assert PrefixCache.if_fast(tiny.wrap(tiny.model(**tiny.UNDECODABLE)), ()) is None


def test_the_exactness_check_runs_a_history_twice_and_still_finds_a_wrong_token():
    model = tiny.model()
    target = tiny.wrap(model)
    history = tiny.ragged_prompts([80])[0]
    prompts = [history[:end] for end in range(20, 81, 4)]
    outputs = [RequestOutput(0, Request(prompt, 3), tiny.reference_greedy(model, prompt, 3)) for prompt in prompts]
    assert not target.backend.slow_reason
    lengths = count_tokens_run(model)
    assert check_exactness(target, outputs).identical == 16
    assert sum(lengths) == 80 + 76 + 16 * 2
    outputs[9].token_ids[2] += 1
    assert [(each.reply, each.position) for each in check_exactness(target, outputs).differences] == [(9, 2)]
