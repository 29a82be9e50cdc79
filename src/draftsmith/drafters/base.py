"""What the engine needs from a drafter. The engine knows no trained family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.acceptance_head import AcceptanceHead
from draftsmith.drafters.datastore import Datastore
from draftsmith.drafters.tree import Tree
from draftsmith.models.decode_backend import DecodeBackend, DecodeCache, ForwardBatch
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.lm_head import DraftVocab, LMHead
from draftsmith.models.tensors import batched_index

DEFAULT_CHAIN = 4  # the number of speculative tokens in our own engine, where nothing says otherwise


@dataclass(frozen=True)
class CacheConfig:
    """The largest batch that a drafter's state must hold."""

    max_batch_size: int
    max_seq_len: int
    max_tree_nodes: int
    # These two are for a drafter that runs the target's first layers itself.
    target_backend: DecodeBackend
    target_cache: DecodeCache

    def new_cache(self, backend: DecodeBackend) -> DecodeCache:
        return backend.new_cache(self.max_batch_size, self.max_seq_len, self.max_tree_nodes)


@dataclass(frozen=True)
class DecodeBatch:
    """The running sequences, as a round begins."""

    slots: slice
    token_ids: Tensor  # [batch, kv_len]: prompt and response up to the root, and junk after it
    seq_lens: Tensor  # [batch]: the tokens in the target's KV cache, which is also the root's position

    @property
    def kv_len(self) -> int:
        """No sequence, with its tree, grows longer than this in the round."""
        return self.token_ids.shape[1]

    def last_nodes(self, tree: Tree, num_new_nodes: int) -> ForwardBatch:
        """Return the input with which a model runs the tree's last nodes."""
        token_ids = tree.token_ids[:, -num_new_nodes:]
        return ForwardBatch(self.slots, token_ids, self.seq_lens, tree.mask[:, -num_new_nodes:], self.kv_len)


@dataclass(frozen=True)
class AcceptedTokens:
    """Tokens that the target has just added to its KV cache: a chunk of the prompt, or a round's accepted path."""

    slots: slice
    kv_len: int
    seq_lens: Tensor  # [batch]: the tokens that were cached before these
    counts: Tensor  # [batch]: how many of the `query_len` tokens are not padding; at least one
    token_ids: Tensor  # [batch, query_len + 1]: those tokens, and then the one that follows them
    hidden_states: HiddenStates  # the target's, each [batch, query_len, ...]
    is_prefill: bool = False
    is_own_chain: bool = False  # the path lay along a single chain that this drafter proposed

    def at_last_token(self, values: Tensor) -> Tensor:
        """Select [batch, 1, ...] from [batch, query_len, ...]."""
        return batched_index(values, self.counts[:, None] - 1)


class TopK(NamedTuple):
    token_ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class DraftOutput:
    """A drafter's prediction of the token that follows each of some nodes."""

    scores: Tensor  # [batch, nodes, choices]: logits over the vocabulary, or the log-probabilities of `token_ids`
    token_ids: Tensor | None = None  # [batch, nodes, choices]; a score of -inf marks padding
    draft_vocab: DraftVocab | None = None  # set if the logits cover only a part of the vocabulary
    hidden_states: Tensor | None = None  # [batch, nodes, ...]: the LM head's input, for an acceptance head

    def distinct_scores(self) -> Tensor:
        """Heads that ignore the path give all nodes a view of the same logits, which need handling only once."""
        return self.scores[:, :1] if self.scores.stride(1) == 0 else self.scores

    def topk(self, k: int) -> TopK:
        """Return the likeliest tokens, as [batch, nodes, k]."""
        _, num_nodes, num_choices = self.scores.shape
        if k > num_choices:
            token_ids, logprobs = self.topk(num_choices)
            padding = (0, k - num_choices)
            return TopK(F.pad(token_ids, padding), F.pad(logprobs, padding, value=float("-inf")))
        if self.token_ids is not None:
            logprobs, indices = self.scores.topk(k)
            return TopK(self.token_ids.gather(-1, indices), logprobs)
        logprobs, indices = self.distinct_scores().log_softmax(-1).topk(k)
        token_ids = self.draft_vocab.token_ids[indices] if self.draft_vocab else indices
        return TopK(token_ids.expand(-1, num_nodes, -1), logprobs.expand(-1, num_nodes, -1))


class DrafterState(ABC):
    """A drafter's memory of one batch. It lives in tensors that are updated in place, so a round can be captured."""

    @abstractmethod
    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        """Predict what follows the tree's last `num_new_nodes` nodes, which all lie at `depth` if that is given.

        A round calls this for the root alone, and then for the nodes that it adds to the tree.
        """

    def draft_chain(self, batch: DecodeBatch, root: Tree, length: int) -> DraftOutput | None:
        """Predict a whole chain at once, with a node for each depth, or return None if each draft needs the last."""
        return None

    def with_draft_vocab(self) -> "DrafterState":
        """Return a view that drafts from the draft vocabulary, if this state does not do that anyway."""
        return self

    def extend(self, accepted: AcceptedTokens) -> None:  # noqa: B027
        """Append the accepted tokens, and forget whatever else was drafted."""

    def observe(self, tree: Tree, target_logits: Tensor) -> None:  # noqa: B027
        """Learn from the target's logits at every node of a proposal, accepted or not."""

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:  # noqa: B027
        """Give the slot `destination` the state of the slot `source`, which has at most `seq_len` tokens."""

    def shared_layers_output(self, batch: DecodeBatch, chain: Tree) -> Tensor:
        """Return what the target's first `num_shared_layers` layers gave for each node of the chain just drafted."""
        raise NotImplementedError


class Drafter(nn.Module, ABC):
    family: ClassVar[str]
    has_probabilities: ClassVar[bool] = True  # it predicts whole distributions, so its drafts can be sampled
    needs_hidden_states: ClassVar[bool] = True  # If it is trained, it then fits targets of one signature only.
    needs_target_logits: ClassVar[bool] = False  # its state needs `observe`, so its rounds cannot be replayed
    reads_whole_cache: ClassVar[bool] = False  # it needs every layer of the target's KV cache, which no replay has
    max_depth: int | None = None
    aux_layer_ids: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    num_shared_layers: int = 0  # it runs this many of the target's first layers, in the target's KV cache
    cache_bytes_per_token: int = 0  # beyond the cache of its `backend`
    backend: DecodeBackend | None = None  # set if it is a whole language model
    policy: str | None = None  # the one that is stored with a saved drafter
    whole_lm_head: LMHead | None = None  # set if it can draft with a part of this LM head
    datastore: Datastore | None = None  # for `suffix`

    def __init__(self) -> None:
        super().__init__()
        self.acceptance_head: AcceptanceHead | None = None

    @property
    def runs_target_layers(self) -> bool:
        return bool(self.num_shared_layers) or self.reads_whole_cache

    @abstractmethod
    def new_state(self, cache_config: CacheConfig) -> DrafterState: ...

    def default_policy(self, on_gpu: bool) -> str:
        return f"chain:{DEFAULT_CHAIN}"

    def reset(self) -> None:
        """Drop anything that was learnt from earlier responses, as a fair measurement needs."""
