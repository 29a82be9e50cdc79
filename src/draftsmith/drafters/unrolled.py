"""What EAGLE-3 and MTP heads share. Each is one layer, which reads a token beside the hidden state before that token.

Training unrolls the layer as decoding runs it. At step j, index t reads the token x_{t+1+j}, with the target's hidden
state at t if j = 0 and otherwise with its own last output. It stands at position t + j, and is trained on the target's
distribution at position t + 1 + j. It attends to the step-0 keys up to index t, and to the later keys of its own index.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from draftsmith.drafters.base import CacheConfig, DecodeBatch, DrafterState, DraftOutput
from draftsmith.drafters.feature_drafter import FeatureDrafter
from draftsmith.drafters.trainable import TrainingBatch
from draftsmith.drafters.tree import Tree
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.tensors import batched_index, to_device

_MAX_QUERY_PADDING = 4  # The causal kernels pad the queries to the keys' length. Beyond this factor, a mask costs less.


class UnrolledQueries:
    """The indices [batch, queries] that predict a response token at some step. Of the others, only keys are needed."""

    def __init__(self, batch: TrainingBatch, depth: int, window: int | None) -> None:
        device = batch.token_ids.device
        length = batch.token_ids.shape[1]
        self.num_steps = 1 if batch.first_depth_only else depth
        self.on_host, is_sparse = _query_indices(batch, self.num_steps)
        self.indices = to_device(self.on_host, device)
        # A window that hides nothing is dropped, since attention is faster without a mask.
        self._window = window if window and length + self.num_steps > window else None
        self._key_indices = torch.arange(length, device=device)
        self._causal_mask = self._key_indices <= self.indices[..., None] if self._window or is_sparse else None

    def attn_mask(self, step: int) -> Tensor | None:
        """Return the mask over the step-0 keys, or None where causal attention needs none."""
        if self._window and self._causal_mask is not None:
            return self._causal_mask & (self._key_indices > self.indices[..., None] + step - self._window)
        return self._causal_mask

    def whole_attn_mask(self) -> Tensor | None:
        """Return the same for step 0 with a query at every index."""
        if not self._window:
            return None
        distances = self._key_indices[:, None] - self._key_indices
        return ((distances >= 0) & (distances < self._window))[None]


def _query_indices(batch: TrainingBatch, num_steps: int) -> tuple[Tensor, bool]:
    """Return the indices, and whether they need a mask.

    Short responses to long prompts each get their own indices. Otherwise all share those up to the batch's end.
    """
    positions = batch.positions()
    length = positions.shape[1]
    firsts = (batch.loss_mask.byte().argmax(1) - 1 - num_steps).clamp(min=0)
    query_len = int(((positions * batch.loss_mask).amax(1) - firsts).max()) + 1
    if query_len * _MAX_QUERY_PADDING < length:
        return firsts.clamp(max=length - query_len)[:, None] + positions[:, :query_len], True
    return positions[:, int(firsts.min()) :], False


class UnrolledState(DrafterState):
    """Position t of its KV cache pairs the hidden state at t with x_{t+1}, so the root lies one position earlier.

    `extend` must set the root's state. It runs even an accepted draft again, whose key came from a predicted state.
    """

    def __init__(self, drafter: FeatureDrafter, cache_config: CacheConfig) -> None:
        shape = (cache_config.max_batch_size, cache_config.max_tree_nodes, drafter.config.hidden_size)
        self.node_states = drafter.new_zeros(*shape)

    @abstractmethod
    def run_nodes(self, parent_states: Tensor, nodes: ForwardBatch) -> Tensor:
        """Write the nodes into the KV cache, and return their hidden states."""

    @abstractmethod
    def predict(self, hidden_states: Tensor) -> DraftOutput: ...

    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        node_states = self.node_states[batch.slots]
        if tree.size == 1:
            return self.predict(node_states[:, :1])
        root_positions = (batch.seq_lens - 1).clamp(min=0)  # a slot that only pads the batch has no tokens
        nodes = batch.last_nodes(tree, num_new_nodes)._replace(seq_lens=root_positions)
        hidden_states = self.run_nodes(batched_index(node_states, tree.parents[:, -num_new_nodes:]), nodes)
        node_states[:, tree.size - num_new_nodes : tree.size] = hidden_states
        return self.predict(hidden_states)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        self.node_states[destination, 0] = self.node_states[source, 0]
