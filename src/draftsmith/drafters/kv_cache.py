"""The KV cache of one attention layer of a drafter. It is of the same kind as the target's."""

import torch
from torch import Tensor

from draftsmith.drafters.base import AcceptedTokens, CacheConfig
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.layers import Attention, rotary_cos_sin
from draftsmith.models.attention import tree_attention
from draftsmith.models.attention_metadata import attention_metadata
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.kv_cache import KVCache, KVCacheSpec


class DraftKVCache:
    def __init__(
        self,
        attention: Attention,
        config: DrafterConfig,
        cache_config: CacheConfig,
        layer_id: int = 0,
        extra_tokens: int = 0,
    ) -> None:
        weight = attention.o_proj.weight
        max_seq_len = cache_config.max_seq_len + extra_tokens
        self._attention = attention
        self._spec = KVCacheSpec(
            num_kv_heads=config.num_key_value_heads,
            num_queries_per_kv=config.num_attention_heads // config.num_key_value_heads,
            kv_head_size=2 * config.head_dim,
            sliding_window=config.layer_window(layer_id),
            dtype=weight.dtype,
            device=weight.device,
        )
        # `write` does not wrap around, so even a sliding window keeps the whole sequence.
        self._cache = KVCache({0: self._spec}, cache_config.max_batch_size, max_seq_len, max_tree_nodes=max_seq_len)
        self._cos_sin = rotary_cos_sin(config, max_seq_len, weight.dtype, weight.device)
        self.copy_sequence = self._cache.copy_sequence

    def write(self, inputs: Tensor, accepted: AcceptedTokens) -> None:
        """Write the keys and values of accepted tokens, over whatever drafting left at their positions."""
        positions = accepted.seq_lens[:, None] + torch.arange(inputs.shape[1], device=inputs.device)
        entries = torch.cat(self._attention.keys_and_values(inputs, self._cos_sin[positions]), -1).transpose(1, 2)
        batch_indices = torch.arange(len(inputs), device=inputs.device)[:, None]
        self._cache.layers[0][accepted.slots][batch_indices, :, positions] = entries

    def write_and_attend(self, inputs: Tensor, accepted: AcceptedTokens) -> Tensor:
        """Write as `write` does, and return the attention's output [batch, 1, hidden size] at the last token."""
        batch = ForwardBatch.causal(accepted.slots, accepted.token_ids[:, :-1], accepted.seq_lens, accepted.kv_len)
        return accepted.at_last_token(self.attend(inputs, batch))

    def attend(self, inputs: Tensor, batch: ForwardBatch, positions: Tensor | None = None) -> Tensor:
        """Write the batch's nodes and attend from them, as a layer of the target does."""
        cos_sin = self._cos_sin[batch.positions if positions is None else positions]
        attn_output, _ = tree_attention(
            self._attention,
            self._attention.queries(inputs, cos_sin),
            *self._attention.keys_and_values(inputs, cos_sin),
            attention_mask=None,
            kv_cache=self._cache.layers[0][batch.slots],
            attn_metadata=attention_metadata(self._spec, batch, len(self._cos_sin)),
        )
        return self._attention.o_proj(attn_output.flatten(2))
