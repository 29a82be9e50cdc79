"""Our logits against those of vLLM's speculators library, on the same weights. `make test-oracles` runs this."""

import pytest
import tiny
import torch
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import AutoConfig

from draftsmith.drafters.base import Text
from draftsmith.drafters.layers import EPSILON

LENGTH, LAYERS, DEPTH = 40, [0, 3, 1], 5


def ours(family, rope, **sizes):
    name, settings = tiny.ARCHITECTURES[rope]
    target = tiny.wrap(tiny.model(name, num_hidden_layers=4, **settings))
    drafter = tiny.grown(family, target, depth=DEPTH, feature_layers=LAYERS, **sizes).eval()
    tokens = torch.tensor(tiny.ragged_prompts([LENGTH]))
    text = Text(tokens, torch.ones_like(tokens).bool(), *target.read(tokens, LAYERS), torch.rand(1, LENGTH))
    return drafter, text, drafter(text)


def layer_config(kind, drafter):
    config = drafter.target.model.config
    shared = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    kept = {key: getattr(config, key) for key in [*shared.split(), "max_position_embeddings", "rope_parameters"]}
    config = AutoConfig.for_model(kind, **kept, num_hidden_layers=drafter.sizes.layers, rms_norm_eps=EPSILON)
    config._attn_implementation = "eager"
    return config


def load(theirs, drafter):
    weights = {name.replace("midlayer", "layers.0"): tensor for name, tensor in drafter.state_dict().items()}
    weights = {name.replace("markov", "markov_head.markov"): tensor for name, tensor in weights.items()}
    weights = {name.replace("acceptance", "confidence"): tensor for name, tensor in weights.items()}
    weights.pop("vocabulary", None)
    borrowed = {"embed_tokens.weight": drafter.target.model.model.embed_tokens.weight}
    report = theirs.load_state_dict(weights | borrowed | {"lm_head.weight": drafter.lm_head.head.weight}, strict=False)
    assert not report.unexpected_keys
    assert all(name.startswith("verifier") or name in ("t2d", "d2t") for name in report.missing_keys)
    return theirs.eval()


@pytest.mark.parametrize("rope", ["llama", "llama-llama3", "llama-yarn"])
def test_eagle3_at_every_unrolled_step(rope):
    drafter, text, predictions = ours("eagle3", rope, vocab_size=60)
    options = {"draft_vocab_size": 60, "eagle_aux_hidden_state_layer_ids": LAYERS, "fc_norm": True, "norm_output": True}
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer_config("llama", drafter), **options)
    theirs, logits = load(Eagle3DraftModel(config), drafter), []
    theirs.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output))
    theirs(text.features, text.ahead(1), torch.zeros_like(text.tokens), ttt_steps=DEPTH)
    assert len(logits) == DEPTH
    torch.testing.assert_close([p.head(p.hidden) for p in predictions], logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rope", ["llama", "llama-yarn"])
@pytest.mark.parametrize(
    ("family", "model", "config"),
    [("dflash", DFlashDraftModel, DFlashSpeculatorConfig), ("dspark", DSparkDraftModel, DSparkSpeculatorConfig)],
)
def test_a_block_at_every_anchor(family, model, config, rope):
    drafter, text, predictions = ours(family, rope, layers=2)
    options = {"block_size": drafter.block_size, "mask_token_id": drafter.sizes.mask_token}
    if family == "dspark":
        options |= {"markov_rank": 4, "sample_from_anchor": True}
    layers = {"transformer_layer_config": layer_config("qwen3", drafter), "aux_hidden_state_layer_ids": LAYERS}
    theirs = load(model(config(**layers, draft_vocab_size=tiny.VOCAB, **options)), drafter)
    anchors = LENGTH - drafter.block_size  # they take none whose block would pass the end
    inputs = text.features, text.tokens, text.reply_mask, text.hidden, torch.zeros_like(text.tokens)
    hidden, logits, _, _, places = theirs._backbone_forward(*inputs, max_anchors=anchors)
    hidden, logits = (tensor.view(anchors, drafter.block_size, -1) for tensor in (hidden, logits))
    if family == "dspark":
        previous = text.tokens[0, places].view(anchors, -1)
        logits = logits + theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
        confidence = theirs.confidence_head(torch.cat([hidden, theirs.markov_head.prev_embeddings(previous)], -1))
        forecasts = torch.stack([drafter.acceptance_head(p.hidden)[0, :anchors] for p in predictions], 1)
        torch.testing.assert_close(forecasts, confidence, atol=1e-4, rtol=1e-4)
    mine = torch.stack([p.head(p.hidden)[0, :anchors] for p in predictions], 1)
    torch.testing.assert_close(mine, logits[:, -DEPTH:], atol=1e-4, rtol=1e-4)
