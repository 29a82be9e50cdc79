"""What is particular to one family, or to a kind of target. The contract test has what they share."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny

from draftsmith.config.recipe import SamplingParams, TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.families import FAMILIES
from draftsmith.drafters.trainable import TrainingBatch
from draftsmith.engine.request import Request
from draftsmith.train.distillation import DistillationTask

FEATURE_DRAFTERS = [name for name, family in FAMILIES.items() if family.needs_hidden_states]


def loss_of(task, examples):
    return task(task.make_batch(examples))


def batch_for(drafter):
    tokens = torch.tensor(tiny.ragged_prompts([14]))
    mask = torch.arange(14)[None] >= 4
    return TrainingBatch(tokens, mask, drafter.target.forward(tokens, drafter.aux_layer_ids), torch.rand(1, 14))


@pytest.mark.parametrize("name", ["mistral", "qwen3-moe", "gemma2", "gpt-oss", "gpt-neox", "gpt2", "cohere", "opt"])
def test_every_family_trains_and_decodes_exactly_on_other_architectures(name):
    model = tiny.architecture(name)
    target, prompts = tiny.wrap(model), tiny.ragged_prompts((3, 9))
    expected = [tiny.reference_greedy(model, prompt, 8) for prompt in prompts]
    for family in FEATURE_DRAFTERS:
        drafter = tiny.feature_drafter(family, target, vocab_size=60)
        example = Example(prompts[1] + expected[1], [False] * 9 + [True] * 8)
        loss_of(DistillationTask(drafter, target, TrainSettings()), [example]).backward()
        assert all(weight.grad.isfinite().all() for weight in drafter.parameters())
        outputs = tiny.engine(target, drafter.eval(), "chain:2", batch_size=2).generate(
            [Request(p, 8) for p in prompts]
        )
        assert [output.token_ids for output in outputs] == expected, family


def test_medusas_heads_start_as_the_targets_and_share_no_block():
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter("medusa", target, layers=2, scramble=False)
    batch, biases = batch_for(drafter), [block.linear.bias for block in drafter.blocks[1]]
    second = drafter(batch)[1]
    expected = target.model.lm_head(batch.hidden_states.last + F.silu(biases[0]) + F.silu(biases[1]))
    torch.testing.assert_close(second.lm_head(second.hidden_states), expected)
    assert second.teacher_positions[0, :3].tolist() == [2, 3, 4]
    assert not torch.equal(*biases)


def test_depths_are_weighted_and_a_token_outside_the_draft_vocabulary_teaches_nothing():
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter("medusa", target, depth=2, vocab_size=60)
    batch = batch_for(drafter)
    tokens, log_p = batch.token_ids[0].tolist(), target.model(batch.token_ids).logits[0, :, :60].log_softmax(-1)
    expected = 0
    for head, prediction in enumerate(drafter(batch), 1):
        log_q = prediction.lm_head(prediction.hidden_states)[0].log_softmax(-1)
        for predicted in (position for position in range(4, 14) if tokens[position] < 60):
            pair = log_q[predicted - head - 1], log_p[predicted - 1]
            expected += 0.5 ** (head - 1) * F.kl_div(*pair, log_target=True, reduction="sum")
    assert 0 < sum(token < 60 for token in tokens[4:]) < 10
    loss = loss_of(
        DistillationTask(drafter, target, TrainSettings(depth_decay=0.5)),
        [Example(tokens, batch.loss_mask[0].tolist())],
    )
    torch.testing.assert_close(loss, expected)


def test_hydras_head_reads_the_tokens_on_its_path_and_not_the_one_it_predicts():
    drafter = tiny.feature_drafter("hydra", tiny.wrap(tiny.model()), prefix_attention=True)
    batch = batch_for(drafter)

    def second_head_at_5(changed):
        tokens = batch.token_ids.clone()
        tokens[0, changed] += 1
        return drafter(replace(batch, token_ids=tokens))[1].hidden_states[0, 5]

    before = drafter(batch)[1].hidden_states[0, 5]
    assert [not torch.equal(second_head_at_5(position), before) for position in (6, 7, 8)] == [True, True, False]


@pytest.mark.parametrize("policy", ["chain:3", "chain:3,confidence=0.9"])
def test_kangaroo_verifies_a_chain_without_running_its_shallow_layers_again(policy):
    model = tiny.model(num_hidden_layers=5)
    target, prompt = tiny.wrap(model, graphs=False), tiny.ragged_prompts([6])[0]  # A replay calls no hook.
    engine = tiny.engine(target, tiny.feature_drafter("kangaroo", target, exit_layer=2).eval(), policy)
    expected, calls, tokens = tiny.reference_greedy(model, prompt, 12), Counter(), Counter()
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(
            lambda _, inputs, output, index=index: calls.update([index]) or tokens.update({index: output.shape[1]})
        )
    (output,) = engine.generate([Request(prompt, 12)])
    nodes = sum(1 + stats.num_drafted for stats in output.rounds)
    assert output.token_ids == expected
    assert tokens == dict.fromkeys(range(5), len(prompt) + nodes)  # each layer reads each node once
    assert calls == {0: 1 + nodes, 1: 1 + nodes} | dict.fromkeys((2, 3, 4), 1 + len(output.rounds))


@pytest.mark.parametrize("sampling", [tiny.GREEDY, SamplingParams(temperature=3)], ids=["ranked", "sampled"])
def test_dflash_drafts_the_same_chain_at_once_as_a_token_at_a_time(sampling):
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter("dflash", target, layers=2, vocab_size=90).eval()
    requests = [Request(prompt, 60, seed) for seed, prompt in enumerate(tiny.ragged_prompts())]
    at_once, stepwise = (
        tiny.engine(target, drafter, policy, sampling, batch_size=5).generate(requests)
        for policy in ("chain:3", "chain:3,confidence=0.000001")
    )
    assert at_once == stepwise and any(stats.num_accepted for output in at_once for stats in output.rounds)


@pytest.mark.parametrize("family", ["dflash", "dspark", "dflash2"])
def test_a_block_sees_neither_its_anchors_hidden_state_nor_another_block(family):
    drafter = tiny.feature_drafter(family, tiny.wrap(tiny.model()), layers=2).eval()
    batch = batch_for(drafter)
    features = batch.hidden_states.aux.requires_grad_()
    embedded = []
    embed = drafter.embed
    drafter.embed = lambda tokens: embedded.append(embed(tokens).requires_grad_()) or embedded[0]
    predictions = drafter(batch)
    anchors = predictions[0].teacher_positions[0].tolist()
    assert anchors == list(range(3, 13))
    for block, anchor in enumerate(anchors):
        output = sum(prediction.hidden_states[0, block].square().cumsum(0).sum() for prediction in predictions)
        on_features, on_blocks = torch.autograd.grad(output, (features, embedded[0]), retain_graph=True)
        assert on_features[0].any(-1).tolist() == [position < anchor for position in range(14)]
        assert on_blocks[0].any(-1).tolist() == [n == block for n in range(10) for _ in range(drafter.block_size)]


def test_anchors_are_drawn_anew_from_each_examples_response():
    drafter = tiny.feature_drafter("dflash", tiny.wrap(tiny.model()), anchors=3)
    drawn = {
        tuple(drafter(replace(batch_for(drafter), may_sample=True))[0].teacher_positions[0].tolist()) for _ in range(30)
    }
    assert len(drawn) > 10 and {len(set(anchors)) for anchors in drawn} == {3}
    assert set().union(*drawn) == set(range(3, 13))


def test_dsparks_loss_is_the_papers():
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter("dspark", target, depth=2)
    batch = batch_for(drafter)
    p, expected = target.model(batch.token_ids).logits[0].softmax(-1), 0
    for slot, prediction in enumerate(drafter(batch)):
        for hidden, position in zip(prediction.hidden_states[0], prediction.teacher_positions[0].tolist(), strict=True):
            if position < 13:
                state, previous = hidden[:32], drafter.markov_w1(batch.token_ids[0, position])
                q = (target.model.lm_head(state) + drafter.markov_w2(previous)).softmax(-1)
                distance = (p[position] - q).abs().sum()
                acceptance_prob = drafter.acceptance_head.proj(torch.cat([state, previous]))[0].sigmoid()
                bce = F.binary_cross_entropy(acceptance_prob, 1 - distance.detach() / 2)
                expected += 0.8**slot * (-0.1 * q[batch.token_ids[0, position + 1]].log() + 0.9 * distance + bce)
    settings = TrainSettings(objective={"hard_labels": 0.1, "tvd": 1.8})
    loss = loss_of(
        DistillationTask(drafter, target, settings), [Example(batch.token_ids[0].tolist(), batch.loss_mask[0].tolist())]
    )
    weights = list(drafter.parameters())
    torch.testing.assert_close(loss, expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(x, weights) for x in (loss, expected)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FEATURE_DRAFTERS)
def test_an_example_gives_the_same_gradients_alone_in_a_batch_and_with_activations_recomputed(family):
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter(family, target, anchors=3)
    prompts, task = tiny.ragged_prompts((16, 5, 12)), DistillationTask(drafter, target, TrainSettings())
    # The second has a response shorter than the depth, and the first begins late.
    examples = [
        Example(ids, [n >= first for n in range(len(ids))], first)
        for ids, first in zip(prompts, (11, 4, 2), strict=True)
    ]
    alone = torch.autograd.grad(sum(loss_of(task, [example]) for example in examples), list(drafter.parameters()))
    drafter.gradient_checkpointing_enable()
    loss, again = loss_of(task, examples), []
    for module in drafter.modules():
        module.register_forward_pre_hook(lambda *_: again.append(1))
    together = torch.autograd.grad(loss, list(drafter.parameters()))
    assert bool(again) == (family in ("eagle3", "dflash", "dspark", "dflash2", "mtp"))  # the others are too shallow
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("has_norms", [True, False])
def test_untrained_eagle3_with_induction_heads_copies_what_followed_a_token_before(has_norms):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 4, "initializer_range": 0.02}
    target = tiny.wrap(tiny.model(**sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e5}))
    tokens = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:30].repeat(1, 2)

    def share_copied(wired):
        norms = {"fc_norm": has_norms, "norm_output": has_norms}
        drafter = tiny.feature_drafter("eagle3", target, scramble=False, wired=wired, feature_layers=[0, 2, 3], **norms)
        batch = TrainingBatch(tokens, tokens >= 0, target.forward(tokens, [0, 2, 3]), tokens)
        first = drafter(batch)[0]
        return (first.lm_head(first.hidden_states).argmax(-1) == batch.shifted(2))[0, 30:58].float().mean()

    assert share_copied(False) < 0.15 and share_copied(True) > 0.8


@pytest.mark.parametrize("family", ["dspark", "dflash2"])
def test_an_untrained_block_drafter_with_induction_heads_copies_what_followed_its_anchor_before(family):
    sizes = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 6, "initializer_range": 0.02}
    target = tiny.wrap(tiny.model(**sizes))
    # A random target's hidden states say nothing of the token before, so this one's second layer copies it.
    layer = target.model.model.layers[1]
    layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].roll(1, 1), *inputs[1:]))
    tokens = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:30].repeat(1, 2)

    def share_copied(wired):
        keys = {"wired": wired, "layers": 1, "feature_layers": [0, 1], "rope_theta": 1e9}
        drafter = tiny.feature_drafter(family, target, scramble=False, **keys).eval()
        first = drafter(TrainingBatch(tokens, tokens >= 0, target.forward(tokens, [0, 1]), tokens))[0]
        return (first.lm_head(first.hidden_states).argmax(-1) == tokens[:, 1:])[0, 32:58].float().mean()

    assert share_copied(False) < 0.15 and share_copied(True) > 0.7


@pytest.mark.parametrize("objective", ["hard_labels", "forward_kl"])
def test_dpace_weighs_a_draft_by_the_expected_length_that_depends_on_it(objective, monkeypatch):
    monkeypatch.setattr("draftsmith.train.loss.LOGITS_PER_CHUNK", {"cpu": 1})  # A chunk ends within the batch.
    target = tiny.wrap(tiny.model())
    drafter = tiny.feature_drafter("dflash", target, layers=1)
    (tokens,) = tiny.ragged_prompts([40])
    task = DistillationTask(drafter, target, TrainSettings(objective=objective, dpace=True, depth_decay=1))
    batch = task.make_batch([Example(tokens, [False] * 4 + [True] * 36)])
    log_p = target.model(batch.token_ids).logits[0].log_softmax(-1)
    by_depth = [prediction.lm_head(prediction.hidden_states[0]).log_softmax(-1) for prediction in drafter(batch)]
    expected = 0
    for block, anchor in enumerate(range(3, 39)):
        log_qs = [log_q[block] for log_q in by_depth[: 39 - anchor]]
        label_logprobs = [log_q[label] for log_q, label in zip(log_qs, tokens[anchor + 1 :], strict=False)]
        reached = torch.tensor([0.5 + 0.5 * each.exp().item() for each in label_logprobs]).cumprod(0)
        for depth, log_q in enumerate(log_qs):
            divergence = F.kl_div(log_q, log_p[anchor + depth], log_target=True, reduction="sum")
            expected += reached[depth:].sum() * (divergence if objective == "forward_kl" else -label_logprobs[depth])
    loss = task(batch)
    torch.testing.assert_close(loss, expected, atol=1e-3, rtol=1e-4)
    gradients = (torch.autograd.grad(each, list(drafter.parameters())) for each in (loss, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_with_a_sliding_window_no_draft_reads_an_older_hidden_state(family):
    drafter = tiny.feature_drafter(family, tiny.wrap(tiny.model()), layers=1, sliding_window=16)
    tokens = torch.tensor(tiny.ragged_prompts([40]))
    states = drafter.target.forward(tokens, drafter.aux_layer_ids)
    features = states.aux.requires_grad_()
    first = drafter(TrainingBatch(tokens, tokens >= 0, states, tokens))[0]
    (gradient,) = torch.autograd.grad(
        first.hidden_states[first.teacher_positions == 30].square().cumsum(1).sum(), features
    )
    read = gradient[0].any(-1).nonzero()[:, 0].tolist()
    assert read == list(range(14 if family == "eagle3" else 17, 30))  # DSpark's block takes three of the keys.
