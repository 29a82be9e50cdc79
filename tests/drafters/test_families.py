"""What is particular to one family, or to a kind of target. The contract test has what they share."""

from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch
import torch.nn.functional as F

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.shards import Example
from draftsmith.drafters.base import TrainingBatch
from draftsmith.drafters.families import FAMILIES
from draftsmith.engine.engine import Request
from draftsmith.train.dataset import collate
from draftsmith.train.distillation import DistillationTask

GROWN = [name for name, family in FAMILIES.items() if family.reads_target]


def text_for(drafter):
    tokens = torch.tensor(tiny.ragged_prompts([14]))
    mask = torch.arange(14)[None] >= 4
    return TrainingBatch(tokens, mask, *drafter.target.read(tokens, drafter.feature_layers), torch.rand(1, 14))


@pytest.mark.parametrize("name", ["mistral", "qwen3-moe", "gemma2", "gpt-oss", "gpt-neox", "gpt2", "cohere", "opt"])
def test_every_family_trains_and_decodes_exactly_on_other_architectures(name):
    stock = tiny.architecture(name)
    target, prompts = tiny.wrap(stock), tiny.ragged_prompts((3, 9))
    expected = [tiny.stock_greedy(stock, prompt, 8) for prompt in prompts]
    for family in GROWN:
        drafter = tiny.grown(family, target, vocab_size=60)
        row = Example(prompts[1] + expected[1], [False] * 9 + [True] * 8)
        DistillationTask(drafter, target, TrainSettings())(**collate([row])).backward()
        assert all(weight.grad.isfinite().all() for weight in drafter.parameters())
        replies = tiny.engine(target, drafter.eval(), "chain:2", batch_size=2).generate(
            [Request(p, 8) for p in prompts]
        )
        assert [reply.token_ids for reply in replies] == expected, family


def test_medusas_heads_start_as_the_targets_and_share_no_block():
    target = tiny.wrap(tiny.model())
    drafter = tiny.grown("medusa", target, layers=2, scramble=False)
    text, biases = text_for(drafter), [block.linear.bias for block in drafter.blocks[1]]
    second = drafter(text)[1]
    expected = target.model.lm_head(text.hidden + F.silu(biases[0]) + F.silu(biases[1]))
    torch.testing.assert_close(second.head(second.hidden), expected)
    assert second.teacher_rows[0, :3].tolist() == [2, 3, 4]
    assert not torch.equal(*biases)


def test_depths_are_weighted_and_a_token_outside_the_draft_vocabulary_teaches_nothing():
    target = tiny.wrap(tiny.model())
    drafter = tiny.grown("medusa", target, depth=2, vocab_size=60)
    text = text_for(drafter)
    tokens, log_p = text.tokens[0].tolist(), target.model(text.tokens).logits[0, :, :60].log_softmax(-1)
    expected = 0
    for head, prediction in enumerate(drafter(text), 1):
        log_q = prediction.head(prediction.hidden)[0].log_softmax(-1)
        for predicted in (place for place in range(4, 14) if tokens[place] < 60):
            pair = log_q[predicted - head - 1], log_p[predicted - 1]
            expected += 0.5 ** (head - 1) * F.kl_div(*pair, log_target=True, reduction="sum")
    assert 0 < sum(token < 60 for token in tokens[4:]) < 10
    loss = DistillationTask(drafter, target, TrainSettings(depth_decay=0.5))(
        **collate([Example(tokens, text.reply_mask[0].tolist())])
    )
    torch.testing.assert_close(loss, expected)


def test_hydras_head_reads_the_tokens_on_its_path_and_not_the_one_it_predicts():
    drafter = tiny.grown("hydra", tiny.wrap(tiny.model()), prefix_attention=True)
    text = text_for(drafter)

    def second_head_at_5(changed):
        tokens = text.tokens.clone()
        tokens[0, changed] += 1
        return drafter(replace(text, tokens=tokens))[1].hidden[0, 5]

    before = drafter(text)[1].hidden[0, 5]
    assert [not torch.equal(second_head_at_5(place), before) for place in (6, 7, 8)] == [True, True, False]


@pytest.mark.parametrize("policy", ["chain:3", "chain:3,confidence=0.9"])
def test_kangaroo_verifies_a_chain_without_running_its_shallow_layers_again(policy):
    stock = tiny.model(num_hidden_layers=5)
    target, prompt = tiny.wrap(stock), tiny.ragged_prompts([6])[0]
    engine = tiny.engine(target, tiny.grown("kangaroo", target, exit_layer=2).eval(), policy)
    expected, calls, tokens = tiny.stock_greedy(stock, prompt, 12), Counter(), Counter()
    for index, layer in enumerate(stock.model.layers):
        layer.mlp.register_forward_hook(
            lambda _, inputs, output, index=index: calls.update([index]) or tokens.update({index: output.shape[1]})
        )
    (reply,) = engine.generate([Request(prompt, 12)])
    nodes = sum(1 + counts.drafted for counts in reply.rounds)
    assert reply.token_ids == expected
    assert tokens == dict.fromkeys(range(5), len(prompt) + nodes)  # each layer reads each node once
    assert calls == {0: 1 + nodes, 1: 1 + nodes} | dict.fromkeys((2, 3, 4), 1 + len(reply.rounds))


@pytest.mark.parametrize("family", ["dflash", "dspark"])
def test_a_block_sees_neither_its_anchors_feature_nor_another_block(family):
    drafter = tiny.grown(family, tiny.wrap(tiny.model()), layers=2).eval()
    text = text_for(drafter)
    features = text.features.requires_grad_()
    embedded, embed = [], drafter.embed_blocks
    drafter.embed_blocks = lambda tokens: embedded.append(embed(tokens).requires_grad_()) or embedded[0]
    predictions = drafter(text)
    anchors = predictions[0].teacher_rows[0].tolist()
    assert anchors == list(range(3, 13))
    for block, anchor in enumerate(anchors):
        output = sum(prediction.hidden[0, block].square().cumsum(0).sum() for prediction in predictions)
        on_features, on_blocks = torch.autograd.grad(output, (features, embedded[0]), retain_graph=True)
        assert on_features[0].any(-1).tolist() == [place < anchor for place in range(14)]
        assert on_blocks[0].any(-1).tolist() == [n == block for n in range(10) for _ in range(drafter.block_size)]


def test_anchors_are_drawn_anew_from_each_rows_reply():
    drafter = tiny.grown("dflash", tiny.wrap(tiny.model()), anchors=3)
    drawn = {tuple(drafter(replace(text_for(drafter), may_sample=True))[0].teacher_rows[0].tolist()) for _ in range(30)}
    assert len(drawn) > 10 and {len(set(anchors)) for anchors in drawn} == {3}
    assert set().union(*drawn) == set(range(3, 13))


def test_dsparks_loss_is_the_papers():
    target = tiny.wrap(tiny.model())
    drafter = tiny.grown("dspark", target, depth=2)
    text = text_for(drafter)
    p, expected = target.model(text.tokens).logits[0].softmax(-1), 0
    for slot, prediction in enumerate(drafter(text)):
        for hidden, row in zip(prediction.hidden[0], prediction.teacher_rows[0].tolist(), strict=True):
            if row < 13:
                state, previous = hidden[:32], drafter.markov_w1(text.tokens[0, row])
                q = (target.model.lm_head(state) + drafter.markov_w2(previous)).softmax(-1)
                distance = (p[row] - q).abs().sum()
                forecast = drafter.acceptance_head.proj(torch.cat([state, previous]))[0].sigmoid()
                bce = F.binary_cross_entropy(forecast, 1 - distance.detach() / 2)
                expected += 0.8**slot * (-0.1 * q[text.tokens[0, row + 1]].log() + 0.9 * distance + bce)
    settings = TrainSettings(objective={"hard_labels": 0.1, "tvd": 1.8})
    loss = DistillationTask(drafter, target, settings)(
        **collate([Example(text.tokens[0].tolist(), text.reply_mask[0].tolist())])
    )
    weights = list(drafter.parameters())
    torch.testing.assert_close(loss, expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(x, weights) for x in (loss, expected)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", GROWN)
def test_a_row_teaches_the_same_alone_in_a_batch_and_with_activations_recomputed(family):
    target = tiny.wrap(tiny.model())
    drafter = tiny.grown(family, target, anchors=3)
    prompts, task = tiny.ragged_prompts((16, 5, 12)), DistillationTask(drafter, target, TrainSettings())
    # The second has a reply shorter than the depth, and the first begins late.
    rows = [
        Example(ids, [n >= first for n in range(len(ids))], first)
        for ids, first in zip(prompts, (11, 4, 2), strict=True)
    ]
    alone = torch.autograd.grad(sum(task(**collate([row])) for row in rows), list(drafter.parameters()))
    drafter.checkpoint_activations()
    loss, again = task(**collate(rows)), []
    for module in drafter.modules():
        module.register_forward_pre_hook(lambda *_: again.append(1))
    together = torch.autograd.grad(loss, list(drafter.parameters()))
    assert bool(again) == (family in ("eagle3", "dflash", "dspark"))  # the others are too shallow to gain
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=1e-3)


def test_wired_and_untrained_eagle3_copies_what_followed_a_token_before():
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 4, "initializer_range": 0.02}
    target = tiny.wrap(tiny.model(**sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e5}))
    tokens = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:30].repeat(1, 2)

    def share_copied(wired):
        drafter = tiny.grown("eagle3", target, scramble=False, wired=wired, feature_layers=[0, 2, 3])
        text = TrainingBatch(tokens, tokens >= 0, *target.read(tokens, [0, 2, 3]), tokens)
        first = drafter(text)[0]
        return (first.head(first.hidden).argmax(-1) == text.ahead(2))[0, 30:58].float().mean()

    assert share_copied(False) < 0.15 and share_copied(True) > 0.8
