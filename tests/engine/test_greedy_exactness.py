"""In float32, greedy output is transformers' own, token for token."""

from functools import cache

import pytest
import tiny
import torch
from accelerate import dispatch_model

from draftsmith.drafters.families.draft_model import DraftModel
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.drafters.families.recycling import Recycling
from draftsmith.engine import engine
from draftsmith.engine import model_runner as batch
from draftsmith.engine.engine import Request

LIMITS = (20, 7, 14, 1, 18)


@cache
def pair(name):
    stock, prompts = tiny.architecture(name), tiny.ragged_prompts()
    expected = [tiny.stock_greedy(stock, prompt, limit) for prompt, limit in zip(prompts, LIMITS, strict=True)]
    return tiny.wrap(stock), tiny.standalone(tiny.noisy_copy(stock)), list(map(Request, prompts, LIMITS)), expected


def tokens(replies):
    return [reply.token_ids for reply in replies]


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_every_policy_on_every_architecture_in_ragged_batches(name):
    target, drafter, requests, expected = pair(name)
    assert tokens(tiny.engine(target, batch_size=3).generate(requests)) == expected
    for policy in tiny.POLICIES:
        replies = tiny.engine(target, drafter, policy, batch_size=3).generate(requests)
        assert tokens(replies) == expected, policy
        assert any(counts.accepted for reply in replies for counts in reply.rounds), policy


@pytest.mark.parametrize("policy", tiny.POLICIES)
def test_one_row_at_a_time_drafts_as_a_batch_does(policy):
    target, drafter, requests, expected = pair("mistral")
    alone, together = (tiny.engine(target, drafter, policy, batch_size=size).generate(requests) for size in (1, 5))
    assert tokens(alone) == expected
    assert [[c.accepted for c in reply.rounds] for reply in alone] == [
        [c.accepted for c in reply.rounds] for reply in together
    ]
    assert any(counts.judged > counts.accepted for reply in alone for counts in reply.rounds)


@pytest.mark.parametrize("policy", ["chain:4", "fixed:2x2", "tree:9", "tree:5,lookup=2"])
@pytest.mark.parametrize("make", [lambda target: Lookup(), Recycling], ids=["lookup", "recycling"])
def test_drafters_without_training(make, policy):
    target, _, requests, expected = pair("llama")
    assert tokens(tiny.engine(target, make(target), policy, batch_size=3).generate(requests)) == expected


@pytest.mark.parametrize("policy", ["chain:3", "tree:9", "dyspec:4", "fixed:2x2x1", "chain:2,lookup=2"])
def test_the_target_as_its_own_draft_is_never_wrong_about_the_next_token(policy):
    """Fails if the draft's cache ever falls out of step, which exact output alone would hide."""
    target, _, requests, _ = pair("gemma3")
    replies = tiny.engine(target, tiny.standalone(target.model), policy, batch_size=3).generate(requests)
    assert all(counts.accepted for reply in replies for counts in reply.rounds)


def test_a_prompt_read_in_chunks(monkeypatch):
    for module in (batch, engine):
        monkeypatch.setattr(module, "PREFILL_TOKENS", 4)
    target, _, requests, expected = pair("gemma2")
    replies = tiny.engine(target, tiny.standalone(target.model), "chain:3", batch_size=4).generate(requests)
    assert tokens(replies) == expected
    assert all(counts.accepted == counts.judged for reply in replies for counts in reply.rounds)


def test_a_model_under_accelerates_dispatch_hooks():
    """As a target that is spread over several GPUs is."""
    _, drafter, requests, expected = pair("llama")
    stock = tiny.architecture("llama")
    parts = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    dispatch_model(stock, dict.fromkeys(parts, "cpu"), force_hooks=True)
    hooked = stock.model.layers[0].forward
    assert tokens(tiny.engine(tiny.wrap(stock), drafter, "tree:6", batch_size=3).generate(requests)) == expected
    assert stock.model.layers[0].forward is hooked


def test_weights_stored_in_16_bits_take_the_packed_path_and_stay_exact():
    stock = tiny.model()
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16().float()
    target, prompts = tiny.wrap(stock), tiny.ragged_prompts()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        replies = tiny.engine(target, batch_size=3).generate([Request(prompt, 12) for prompt in prompts])
    assert tokens(replies) == [tiny.stock_greedy(stock, prompt, 12) for prompt in prompts]
    if "fbgemm" in torch.backends.quantized.supported_engines:
        assert "quantized::linear_dynamic_fp16" in {event.key for event in profile.key_averages()}


def test_a_drafter_is_handed_the_targets_features_for_exactly_the_accepted_text():
    target, drafter, requests, _ = pair("llama")
    seen = {}

    class Listener(DraftModel):
        feature_layers = (1,)

        def session(self, *arguments):
            session = super().session(*arguments)
            read = session.read

            def listen(reading):
                for place in range(int(reading.count)):
                    seen[int(reading.start) + place] = reading.hidden[0, place], reading.features[0, place]
                read(reading)

            session.read = listen
            return session

    (reply,) = tiny.engine(target, Listener(drafter.draft), "tree:12").generate(requests[:1])
    text = torch.tensor([reply.request.prompt + reply.token_ids[:-1]])
    states = target.model(text, output_hidden_states=True).hidden_states
    for position in range(text.shape[1]):
        torch.testing.assert_close(
            seen[position], (states[-1][0, position], states[1][0, position]), atol=1e-4, rtol=1e-4
        )


def test_a_common_opening_is_read_once(monkeypatch):
    target, _, _, _ = pair("gemma2")
    opening, read, step = list(range(30)), [], target.step
    prompts = [opening, *(opening + prompt for prompt in tiny.ragged_prompts())]

    def counting(cache, rows, span, tokens, start, *others, **options):
        read.extend(start.tolist())
        return step(cache, rows, span, tokens, start, *others, **options)

    monkeypatch.setattr(target, "step", counting)
    decoder = tiny.engine(target, tiny.standalone(target.model), "chain:3", batch_size=3)
    replies = decoder.generate([Request(prompt, 9 + 4 * row) for row, prompt in enumerate(prompts)])
    assert tokens(replies) == [
        tiny.stock_greedy(target.model, prompt, 9 + 4 * row) for row, prompt in enumerate(prompts)
    ]
    assert all(counts.accepted == counts.judged for reply in replies for counts in reply.rounds)
    assert (read.count(0), read.count(29)) == (1, 5)
