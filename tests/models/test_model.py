import pytest
import tiny
import torch

from draftsmith.engine.engine import Request
from draftsmith.errors import DraftsmithError
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import causal_mask


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "recurrent layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent layers"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "attention interface"),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_with_the_reason(family, settings, reason):
    with pytest.raises(DraftsmithError, match=reason):
        tiny.wrap(tiny.model(family, **settings))


def test_the_self_check_notices_logits_that_differ_by_a_percent():
    stock = tiny.model()
    stock.register_forward_hook(lambda module, args, output: type(output)(logits=output.logits * 1.01))
    with pytest.raises(DraftsmithError, match=r"self-check.* 0.99% off"):
        tiny.wrap(stock)


def test_an_attention_term_that_we_lack_is_refused_even_in_half_precision():
    stock = tiny.model().bfloat16()
    stock.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"position_bias": torch.zeros(1)}), with_kwargs=True
    )
    with pytest.raises(DraftsmithError, match="takes position_bias"):
        tiny.wrap(stock)


def test_longrope_is_clamped_to_its_original_length_and_exact_within_it(caplog):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    stock = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    target = tiny.wrap(stock)
    assert "limited to 24 tokens" in caplog.text
    (reply,) = tiny.engine(target, tiny.standalone(stock), "chain:5").generate([Request([3, 4, 5], 99)])
    assert (reply.token_ids, reply.finish) == (tiny.stock_greedy(stock, [3, 4, 5], 21), "context")


def test_features_are_the_same_when_decoding_and_when_training():
    stock = tiny.model(num_hidden_layers=4)
    model, tokens = tiny.wrap(stock), torch.tensor(tiny.ragged_prompts([7]))
    states = stock(tokens, output_hidden_states=True).hidden_states
    start, ancestors = torch.tensor([0]), causal_mask(1, 7, model.device)
    decoded = model.step(KVCache(model.shapes, 1, 7), slice(0, 1), 7, tokens, start, ancestors, (0, 3))
    for hidden, features in (decoded, model.read(tokens, (0, 3))):
        torch.testing.assert_close(hidden, states[-1], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(features, torch.cat([states[0], states[3]], -1), atol=1e-4, rtol=1e-4)


def test_attention_follows_each_rows_length_and_not_the_caches_capacity(monkeypatch):
    stock, prompts = tiny.model(), tiny.ragged_prompts((5, 400, 4, 6))
    stream = tiny.engine(tiny.wrap(stock), batch_size=4).stream([Request(prompt, 100) for prompt in prompts])
    expected = [tiny.stock_greedy(stock, prompt, 2) for prompt in prompts]
    for _ in prompts:
        next(stream)
    shapes, attention = set(), torch.nn.functional.scaled_dot_product_attention

    def watch(query, keys, *args, **kwargs):
        shapes.add((keys.shape[0], keys.shape[2]))
        return attention(query, keys, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch)
    assert {(reply := next(stream)).index: reply.token_ids for _ in prompts} == dict(enumerate(expected))
    assert shapes == {(1, 401), (3, 7)}
