"""Starts EAGLE-3's attention with two circuits that it would otherwise spend most of a short training to find.

Row s holds the state of x_s and the embedding of x_{s+1}, and only the state has a residual path.

- Some heads look at their own row, which is the one way for the newest token to reach the output.
- Up to half are induction heads. The query is the newest token and the key is x_s, as the lowest feature tells it. The
  value is x_{s+1}, and the output raises its logit. So the drafter copies what followed that token before.

Only initial values change: the architecture stays the one that serving engines run.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.feature_drafter import FeatureDrafter
from draftsmith.drafters.layers import Attention
from draftsmith.models.kv_cache import KVCache
from draftsmith.models.language_model import causal_mask

_RIDGE = 1e-3
_SAMPLES_A_DIMENSION, _SAMPLE_ROW = 12, 32
_MATCH_SCORE = 6.0  # in the softmax, of a matching token over another
_COPY_LOGIT = 12.0
_COPIERS = 0.5  # the share of heads


@torch.no_grad()
def init_induction_heads(drafter: FeatureDrafter, fc: nn.Linear, attention: Attention, head: Tensor) -> None:
    """`fc` fuses the normalised features, and `head` is the output layer's weight."""
    sizes, device = drafter.sizes, fc.weight.device
    width, head_width, key_heads = sizes.width, sizes.head_width, sizes.key_value_heads
    tokens = torch.arange(sizes.vocab_size, device=device) if drafter.vocabulary is None else drafter.vocabulary
    embeddings = F.rms_norm(drafter.embed(tokens), (width,))
    code = _random_codes(embeddings)
    # Each [key heads, query heads to a key head, head width, ...], the last axis running over embedding, then state.
    queries, keys, values = (
        layer.weight.view(key_heads, -1, head_width, 2 * width)
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    outputs = attention.o_proj.weight.view(width, key_heads, -1, head_width)

    # Equal queries and keys score highest on their own row.
    keys[..., :width] = 0.8 * code(key_heads * head_width).view(key_heads, 1, head_width, width)
    queries.copy_(keys)
    values.mul_(0.3)[..., :width] += code(key_heads * head_width).view(key_heads, 1, head_width, width)
    outputs *= 1.7

    copiers, lowest = int(_COPIERS * key_heads), min(sizes.feature_layers)
    # RoPE hardly turns the slower half of its pairs, so there a match holds at any distance.
    slow = torch.arange(head_width, device=device).view(2, -1)[:, head_width // 4 :].flatten()
    if not copiers or len(slow) > width // 4:
        return
    identity, feature = code(len(slow)), sizes.feature_layers.index(lowest)
    features, read = _shallow_features(drafter, tokens, lowest)
    fc.weight[: len(slow)] = 0
    fc.weight[: len(slow)].chunk(len(sizes.feature_layers), 1)[feature].copy_(
        _regress(features, embeddings[read] @ identity.T).T
    )
    for weights in (queries, keys):
        weights[:copiers] *= 0.2
        weights[:copiers, :, slow] = 0
    queries[:copiers, :, slow, :width] = identity * _MATCH_SCORE * head_width**0.5 / len(slow)
    keys[:copiers, :, slow, width : width + len(slow)] = torch.eye(len(slow), device=device)

    content = code(copiers * head_width)
    values[:copiers] = F.pad(content, (0, width)).view(copiers, 1, head_width, 2 * width)
    carried, head = embeddings @ content.T, head.float()
    writer = _regress(head, carried)
    strength = ((head @ writer) * carried).sum(-1).mean() * outputs.shape[2]
    outputs[:, :copiers] = (writer * _COPY_LOGIT / strength).view(width, copiers, 1, head_width)


def _random_codes(embeddings: Tensor) -> Callable[[int], Tensor]:
    """Gives maps [size, width] from an embedding to uncorrelated numbers of variance 1.

    Embeddings share a few large directions, and without this whitening all tokens would look alike.
    """
    variances, directions = torch.linalg.eigh(embeddings.T @ embeddings / len(embeddings))
    whiten = (directions * (variances.clamp(min=0) + _RIDGE * variances.mean()).rsqrt()).T
    return lambda size: F.normalize(nn.init.orthogonal_(whiten.new_empty(size, len(whiten)))) @ whiten


def _shallow_features(drafter: FeatureDrafter, tokens: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    """The normalised inputs of `layer` on rows of random tokens, and those tokens' places in `tokens`."""
    target, width = drafter.target, drafter.sizes.width
    rows, length = -(-_SAMPLES_A_DIMENSION * width // _SAMPLE_ROW), min(_SAMPLE_ROW, target.context)
    places = torch.randint(len(tokens), (rows, length), device=tokens.device)
    cache, start = KVCache(target.shapes[:layer], rows, length), torch.zeros_like(places[:, 0])
    ancestors = causal_mask(rows, length, tokens.device)
    features, _ = target.step(cache, slice(0, rows), length, tokens[places], start, ancestors, until=layer)
    # A row's first token is an attention sink, and unlike any other.
    return F.rms_norm(features[:, 1:].flatten(0, 1).float(), (width,)), places[:, 1:].flatten()


def _regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, inputs.T @ outputs)
