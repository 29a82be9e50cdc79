"""Exports in vLLM's speculators library, and what it saves in ours. `make test-engines` runs this."""

import exported
import pytest
import torch
from exported import DEPTH, LENGTH, REDUCED
from speculators import SpeculatorModel, SpeculatorModelConfig, SpeculatorsConfig, VerifierConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

from draftsmith.export.loading import load_drafter

ANCHORS = LENGTH - DEPTH - 1  # they take none whose block would pass the end


def load(folder):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"  # flex attention fails on so short a text
    return SpeculatorModel.from_pretrained(folder, config=config).eval()


@torch.no_grad()
def outputs(theirs, target):
    """Logits as `exported.logits` gives them, and DSpark's confidences."""
    text, confidence = exported.text(exported.loaded(target), theirs.target_layer_ids), None
    documents = torch.zeros_like(text.tokens)
    if theirs.config.speculators_model_type == "eagle3":
        steps = []
        theirs.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output))
        theirs(text.features, text.ahead(1), documents, ttt_steps=DEPTH)
        logits = torch.cat(steps)
    else:
        anchors = LENGTH - theirs.config.block_size
        inputs = text.features, text.tokens, text.reply_mask, text.hidden, documents
        hidden, logits, _, _, places = theirs._backbone_forward(*inputs, max_anchors=anchors)
        hidden, logits = (tensor.view(anchors, theirs.config.block_size, -1) for tensor in (hidden, logits))
        if theirs.config.speculators_model_type == "dspark":
            previous, markov = text.tokens[0, places].view(anchors, -1), theirs.markov_head
            logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
            confidence = theirs.confidence_head(torch.cat([hidden, markov.prev_embeddings(previous)], -1)).T
        logits = logits[:, -DEPTH:].transpose(0, 1)
    tokens = torch.arange(logits.shape[-1]) + (0 if theirs.d2t is None else theirs.d2t)
    return torch.full((*logits.shape[:2], 100), -torch.inf).index_copy(2, tokens, logits)[:, :ANCHORS], confidence


def assert_agree(theirs, folder, target, depth=DEPTH):
    logits, confidence = outputs(theirs, target)
    exported.assert_same(exported.logits(folder, target)[:depth, :ANCHORS], logits[:depth])
    if confidence is not None:
        ours = load_drafter(str(folder), model := exported.loaded(target))
        forecasts = [ours.acceptance_head(p.hidden) for p in ours(exported.text(model, ours.feature_layers))]
        exported.assert_same(torch.cat(forecasts)[:, :ANCHORS], confidence[:, :ANCHORS])


@pytest.mark.parametrize("family", ["eagle3", "dflash", "dspark"])
@pytest.mark.parametrize(
    ("rope", "sizes"),
    [("llama", REDUCED | {"layers": 2}), ("llama-llama3", {}), ("llama-yarn", REDUCED | {"train_head": True})],
)
def test_it_loads_ours_and_gives_our_logits_at_every_depth(tmp_path, family, rope, sizes):
    target = exported.target(tmp_path / "target", rope)
    source = exported.drafter(tmp_path / "drafter", target, family, **sizes)
    assert_agree(load(exported.export(source, "speculators")), source, target)


def windowed(size, *kinds):
    layer_types = [f"{kind}_attention" for kind in kinds]
    return {
        "num_hidden_layers": len(kinds),
        "layer_types": layer_types,
        "sliding_window": size,
        "use_sliding_window": True,
    }


BLOCK = {"aux_hidden_state_layer_ids": [1, 4], "mask_token_id": 7, "draft_vocab_size": 60}
TRAINED = {"draft_vocab_size": 60, "norm_before_residual": True, "norm_before_fc": True, "norm_output": True}


@pytest.mark.parametrize(
    ("family", "options", "layer"),
    [
        ("eagle3", {"draft_vocab_size": 100, "eagle_aux_hidden_state_layer_ids": [2, 3, 3]}, {"model_type": "llama"}),
        ("eagle3", TRAINED | {"eagle_aux_hidden_state_layer_ids": [1, 5], "embed_requires_grad": True}, {}),
        ("eagle3", TRAINED | {"eagle_aux_hidden_state_layer_ids": [1, 5]}, windowed(6, "sliding")),
        ("dflash", BLOCK | {"block_size": DEPTH + 1}, windowed(64, "sliding", "full")),
        ("dflash", BLOCK | {"block_size": DEPTH + 1, "draft_vocab_size": 100}, {}),
        ("dspark", BLOCK | {"block_size": DEPTH, "markov_rank": 4}, {}),
    ],
    ids=["as in the paper", "as it trains, own embeddings", "window", "causal layer", "whole head", "dspark"],
)
def test_we_load_what_it_saved_and_give_its_logits(tmp_path, family, options, layer):
    target, folder = exported.target(tmp_path / "target"), tmp_path / "theirs"
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"model_type": "qwen3", "num_hidden_layers": 1, "num_key_value_heads": 1, "rms_norm_eps": 0.01}
    envelope = SpeculatorsConfig(
        algorithm=family,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=target, architectures=["LlamaForCausalLM"]),
    )
    decoder = AutoConfig.for_model(**sizes | layer, rope_theta=50.0, attn_implementation="eager")
    config = SpeculatorModelConfig.registry[family](
        transformer_layer_config=decoder, speculators_config=envelope, **options
    )
    theirs = SpeculatorModel.registered_model_class_from_config(config)(config).eval()
    kept = torch.randperm(100)[:60].sort().values
    theirs.load_vocab_mappings(torch.zeros(100).bool().index_fill(0, kept, True), kept - torch.arange(60))
    theirs.load_verifier_weights()
    for weight in (weight for weight in theirs.parameters() if weight.requires_grad):
        weight.data += 0.2 * torch.randn(weight.shape)
    theirs.save_pretrained(folder)

    # Their later steps keep the first one's window, whereas an engine's moves on.
    depth = 1 if layer.get("sliding_window") == 6 else DEPTH
    assert_agree(theirs, folder, target, depth)
    assert_agree(load(exported.export(folder, "speculators", target=target)), folder, target, depth)
