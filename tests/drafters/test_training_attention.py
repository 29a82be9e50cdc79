"""The attention of unrolled steps and of blocks, against one softmax under a mask that is written out."""

import pytest
import torch
from helpers import tiny
from helpers.memory import PeakMemory
from torch._subclasses import FakeTensorMode
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from draftsmith.drafters.layers import KeysAndValues, training_attention


def spelled_out(queries, keys, values, local, visible):
    groups, count = local[0].shape[2:4]
    keys, values = (
        torch.cat([a, b.flatten(2, 3)], 2).repeat_interleave(2, 1) for a, b in zip((keys, values), local, strict=True)
    )
    same_group = torch.block_diag(*[torch.ones(queries.shape[2] // groups, count)] * groups).bool()
    mask = torch.cat([visible, same_group.expand(len(visible), -1, -1)], -1)[:, None]
    return (queries @ keys.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ values


@pytest.mark.parametrize(("groups", "causal"), [(6, True), (2, False)], ids=["unrolled steps", "blocks"])
def test_values_and_gradients(groups, causal):
    torch.manual_seed(0)
    shapes = (2, 4, 6, 8), (2, 2, 9, 8), (2, 2, 9, 8), (2, 2, groups, 3, 8), (2, 2, groups, 3, 8)
    queries, keys, values, *local = leaves = [(2 * torch.randn(shape)).requires_grad_() for shape in shapes]
    visible = torch.ones(2, 6, 9).tril(3).bool() if causal else torch.rand(2, 6, 9) < 0.4
    visible[0, 0] &= causal  # a block at the very start has no context
    ours = training_attention(queries, KeysAndValues(keys, values), KeysAndValues(*local), None if causal else visible)
    expected, direction = spelled_out(queries, keys, values, local, visible), torch.randn_like(ours)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad((result * direction).sum(), leaves) for result in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_memory_of_an_unrolled_step_grows_linearly_with_length():
    def peak(length):
        with FakeTensorMode(), PeakMemory() as tracker:
            shapes = [(1, 4, length, 16)] * 3 + [(1, 4, length, 6, 16)] * 2
            queries, keys, values, *local = (torch.empty(shape, requires_grad=True) for shape in shapes)
            training_attention(queries, KeysAndValues(keys, values), KeysAndValues(*local)).sum().backward()
        return tracker.peak

    assert 7.9 < peak(16384) / peak(2048) < 8.1


@pytest.mark.parametrize("name", ["llama", "llama-linear", "llama-llama3", "llama-yarn"])
def test_a_drafter_rotates_its_keys_as_the_target_does_past_the_original_length(name):
    model = tiny.architecture(name)
    drafter, x = tiny.feature_drafter("kangaroo", tiny.wrap(model)), torch.randn(1, 60, 32)
    keys, _ = drafter.self_attn.keys_and_values(x, drafter.cos_sin(60))
    unrotated = drafter.self_attn.k_proj(x).view(1, 60, 2, 8).transpose(1, 2)
    expected, _ = apply_rotary_pos_emb(unrotated, unrotated, *model.model.rotary_emb(x, torch.arange(60)[None]))
    torch.testing.assert_close(keys, expected)
