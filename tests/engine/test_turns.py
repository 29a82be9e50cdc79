"""A chat's KV cache carries from turn to turn, and one long prompt does not size every slot."""

import pytest
from helpers import tiny

from draftsmith.engine import engine as engine_module
from draftsmith.engine.model_runner import ModelRunner
from draftsmith.engine.request import Request

NUM_TURNS = 5


@pytest.fixture
def prefilled(monkeypatch):
    """The number of tokens of each prefill chunk, without padding."""
    counts = []
    prefill_chunk = ModelRunner._prefill_chunk

    def count(runner, *arguments):
        accepted = prefill_chunk(runner, *arguments)
        counts.append(int(accepted.counts.sum()))
        return accepted

    monkeypatch.setattr(ModelRunner, "_prefill_chunk", count)
    monkeypatch.setitem(engine_module._MIN_KEPT_TOKENS, "cpu", 4)
    return counts


def chat(engine, rewrites_history):
    """Return the finished outputs of three chats. A rewritten history has other tokens in place of each response."""
    num_turns = [1, 1, 3]  # The last chat ends early, so its slot is freed among the others.

    def next_turn(output):
        if num_turns[output.index] == NUM_TURNS:
            return None
        num_turns[output.index] += 1
        history = output.request.prompt + (output.token_ids[:1] + [9] * 4 if rewrites_history else output.token_ids)
        return output.request._replace(prompt=history + [10 + num_turns[output.index]] * 6)

    requests = [
        Request(prompt, 4 + index, final_len=120) for index, prompt in enumerate(tiny.ragged_prompts([40, 33, 37]))
    ]
    return [output for output in engine.stream(requests[::-1], next_turn) if output.finish_reason]


@pytest.mark.parametrize("rewrites_history", [False, True])
@pytest.mark.parametrize("family", [None, "eagle3", "dflash", "kangaroo", "hydra", "standalone"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3.5"])
def test_later_turns_prefill_only_what_is_new_and_change_no_token_or_round(
    prefilled, architecture, family, rewrites_history
):
    model = tiny.architecture(architecture)
    target = tiny.wrap(model)
    drafter = None
    if family:
        is_model = family == "standalone"
        drafter = tiny.draft_model(tiny.noisy_copy(model)) if is_model else tiny.feature_drafter(family, target).eval()
    outputs = chat(tiny.engine(target, drafter, "tree:5", batch_size=2), rewrites_history)
    num_prefilled = sum(prefilled)
    afresh = tiny.engine(target, drafter, "tree:5").generate([each.request._replace(final_len=0) for each in outputs])
    assert len(outputs) == 2 * NUM_TURNS + 3
    assert [(each.token_ids, each.rounds) for each in outputs] == [(each.token_ids, each.rounds) for each in afresh]
    last = outputs[-1].request
    assert outputs[-1].token_ids == tiny.reference_greedy(model, last.prompt, last.max_new_tokens)
    final_lens = {each.index: len(each.request.prompt) for each in outputs}
    # Where the cache cannot be cut back, each token is prefilled a second time, into the snapshot.
    assert num_prefilled <= (1 if architecture == "llama" else 2) * (sum(final_lens.values()) + 2 * len(outputs))


def test_a_turn_that_outgrows_its_slot_gets_a_larger_one():
    model = tiny.model()
    turns = iter([Request([5] * 200, 4), None])
    stream = tiny.engine(tiny.wrap(model)).stream([Request([5] * 50, 4, final_len=60)], lambda output: next(turns))
    assert [each.token_ids for each in stream if each.finish_reason][1] == tiny.reference_greedy(model, [5] * 200, 4)


def test_one_long_prompt_gets_a_kv_cache_of_its_own(monkeypatch):
    engine = tiny.engine(tiny.wrap(tiny.model(max_position_embeddings=4096)), batch_size=64)
    sizes = []
    new_runner = engine.new_runner
    monkeypatch.setattr(engine, "new_runner", lambda *size: sizes.append(size) or new_runner(*size))
    outputs = engine.generate([Request([5] * length, 2) for length in [10] * 30 + [2000] + [10] * 33])
    assert sizes == [(63, 13), (1, 2003)]
    assert [len(output.token_ids) for output in outputs] == [2] * 64
