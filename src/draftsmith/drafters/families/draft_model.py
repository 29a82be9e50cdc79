"""A draft model is a small language model with the target's tokenizer (arXiv 2211.17192, 2302.01318).

From x_0..x_t it predicts x_{t+1}, and is trained on the target's distribution at position t. It reads none of the
target's hidden states. Recipes and stored drafters call this family `standalone`.

Its LM head stays whole, as serving engines need. A draft vocabulary beside it serves the policy option `context`.
"""

import copy
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import GenerationConfig

from draftsmith.drafters.base import AcceptedTokens, CacheConfig, DecodeBatch, DrafterState, DraftOutput
from draftsmith.drafters.derived_models import pruned_architecture, pruned_model, swap_vocabulary
from draftsmith.drafters.target_lora import with_lora
from draftsmith.drafters.trainable import DrafterInfo, DrafterInitArgs, Prediction, TrainableDrafter, TrainingBatch
from draftsmith.drafters.tree import Tree
from draftsmith.errors import DraftsmithError
from draftsmith.models.decode_backend import ForwardBatch
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.introspection import find_experts
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.lm_head import DraftVocab, commonest_tokens
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.prepack import prepack, round_for_serving
from draftsmith.models.tensors import batched_index

DRAFT_VOCAB_FILE = "draft_vocab.json"
_OTHER_DRAFTERS = "Give a model of another architecture, or use another family, such as eagle3."

_Head = Callable[[torch.Tensor], DraftOutput]


class DraftModel(TrainableDrafter):
    family = "standalone"
    options = frozenset({"lora", "layers", "vocab_size"})
    needs_hidden_states = False

    def __init__(self, language_model: LanguageModel, peft_model: Any = None) -> None:
        super().__init__()
        self.language_model = language_model
        self.model = peft_model or language_model.model
        self.backend = language_model.backend
        self.vocabulary = None
        if self.backend.slow_reason:
            raise DraftsmithError(f"{self.backend.slow_reason} That is too slow for a draft model. {_OTHER_DRAFTERS}")

    @classmethod
    def info(cls, args: DrafterInitArgs) -> DrafterInfo:
        spec = ModelSpec(args.draft, args.target.hardware) if args.draft else args.target
        if reason := spec.unsupported_layers:
            raise DraftsmithError(f"{spec.name} cannot be a draft model, as {reason}. {_OTHER_DRAFTERS}")
        if args.draft:
            config = spec.config
            num_tables = 1 if getattr(config, "tie_word_embeddings", False) else 2  # They get the target's vocabulary.
            added = num_tables * (args.target.config.vocab_size - config.vocab_size) * config.hidden_size
            return DrafterInfo(spec.parameter_count + added, config)
        model, _ = pruned_architecture(spec, args.settings.layers)
        return DrafterInfo(model.num_parameters(), model.config, has_experts=bool(find_experts(model)))

    @classmethod
    def initial_model(cls, args: DrafterInitArgs) -> Any:
        if not args.draft:
            return pruned_model(args.target, args.settings.layers)
        spec = ModelSpec(args.draft, args.target.hardware)
        model = spec.load(torch.float32)
        return model if args.target.shares_tokenizer(spec) else swap_vocabulary(model, spec.tokenizer, args.target)

    @classmethod
    def create(cls, target: EmbeddingsAndHead, args: DrafterInitArgs) -> Self:
        model = fit_vocabulary(cls.initial_model(args), target.vocab_size).to(target.device).requires_grad_()
        peft_model = with_lora(model, args.settings.lora) if args.settings.lora else None
        drafter = cls(LanguageModel(model, target.hardware, args.draft or cls.family, frozen=False), peft_model)
        if args.settings.vocab_size and args.settings.vocab_size < target.vocab_size:
            drafter.vocabulary = commonest_tokens(args.token_counts(), args.settings.vocab_size)
        return drafter

    def read_vocabulary(self, path: Path) -> None:
        model = self.language_model
        try:
            self.vocabulary = torch.tensor(json.loads(path.read_bytes()), dtype=torch.long).unique()
            if self.vocabulary[0] < 0 or self.vocabulary[-1] >= model.vocab_size:
                raise ValueError("it has tokens that the model lacks")
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise DraftsmithError(f"{path} is damaged ({error}). Restore it.") from error
        if model.is_frozen:  # A copy of the weights would not follow training.
            self.whole_lm_head = model.lm_head

    @cached_property
    def reduced_head(self) -> _Head:
        assert self.vocabulary is not None
        model = self.language_model
        draft_vocab = DraftVocab(self.vocabulary.to(model.device), model.vocab_size)
        lm_head = model.lm_head.select_vocab(draft_vocab, model.device)
        project = prepack(lm_head.weight, lm_head.bias) or lm_head.project
        return lambda states: DraftOutput(lm_head.scale_and_cap(project(states)), None, draft_vocab, states)

    def save(self, folder: Path, target: ModelSpec, num_speculative_tokens: int) -> None:
        model = self.model if self.model is self.language_model.model else self.model.merge_and_unload()
        for weight in model.parameters():  # `model.to` would round RoPE's frequencies too
            weight.data = round_for_serving(weight.data, target.hardware.dtype)
        save_assistant(model, folder, target, num_speculative_tokens)
        if self.vocabulary is not None:
            (folder / DRAFT_VOCAB_FILE).write_text(json.dumps(self.vocabulary.tolist()) + "\n")

    def forward(self, batch: TrainingBatch) -> list[Prediction]:
        length = self.language_model.max_model_len
        hidden_states = self.language_model.forward(batch.token_ids[:, :length]).last
        return [Prediction(hidden_states, self.language_model.lm_head, batch.positions()[:, :length])]

    @property
    def output_size(self) -> int:
        return self.language_model.hidden_size

    def gradient_checkpointing_enable(self) -> None:
        self.language_model.model.activation_checkpointing_enable()

    def new_state(self, cache_config: CacheConfig) -> DrafterState:
        state_class = _State if self.language_model.backend.can_truncate else _RecurrentState
        return state_class(self, cache_config)


class _ModelState(DrafterState):
    def __init__(self, drafter: DraftModel, cache_config: CacheConfig) -> None:
        self.drafter = drafter
        self.model = model = drafter.language_model
        self.cache = cache_config.new_cache(model.backend)
        self.head: _Head = lambda states: DraftOutput(model.logits(states), hidden_states=states)

    def with_draft_vocab(self) -> DrafterState:
        view = copy.copy(self)
        view.head = self.drafter.reduced_head
        return view


class _State(_ModelState):
    """The draft model's KV cache is one token ahead of the target's, because it holds the root."""

    def __init__(self, drafter: DraftModel, cache_config: CacheConfig) -> None:
        super().__init__(drafter, cache_config)
        model = self.model
        shape = (cache_config.max_batch_size, model.hidden_size)
        self.root_states = torch.zeros(shape, dtype=model.lm_head.weight.dtype, device=model.device)

    def extend(self, accepted: AcceptedTokens) -> None:
        token_ids = accepted.token_ids
        seq_lens = accepted.seq_lens
        new_root = accepted.counts  # its index in `token_ids`
        if accepted.is_own_chain:
            # Drafting has left all but the chain's last token at the right positions already.
            token_ids = token_ids.gather(1, torch.stack([new_root - 1, new_root], 1))
            seq_lens = seq_lens + new_root - 1
            new_root = torch.ones_like(new_root)
        elif not accepted.is_prefill:
            token_ids = token_ids[:, 1:]
            seq_lens = seq_lens + 1
            new_root = new_root - 1
        prefill_lens = new_root + 1 if accepted.is_prefill else None
        batch = ForwardBatch.causal(accepted.slots, token_ids, seq_lens, accepted.kv_len, prefill_lens)
        hidden_states = self.model.backend.forward(self.cache, batch, compiled=not accepted.is_prefill).last
        self.root_states[accepted.slots] = batched_index(hidden_states, new_root)

    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        if tree.size == 1:
            hidden_states = self.root_states[batch.slots, None]
        else:
            nodes = batch.last_nodes(tree, num_new_nodes)
            hidden_states = self.model.backend.forward(self.cache, nodes, compiled=True).last
        return self.head(hidden_states)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        self.cache.copy_sequence(source, destination, seq_len)
        self.root_states[destination] = self.root_states[source]


class _RecurrentState(_ModelState):
    """This cache cannot be cut back, so it holds only what the target has accepted. The root is run with the tree."""

    def extend(self, accepted: AcceptedTokens) -> None:
        token_ids = accepted.token_ids[:, :-1]
        prefill_lens = accepted.counts if accepted.is_prefill else None
        batch = ForwardBatch.causal(accepted.slots, token_ids, accepted.seq_lens, accepted.kv_len, prefill_lens)
        self.model.backend.forward(self.cache, batch, compiled=not accepted.is_prefill)
        if not accepted.is_prefill:
            path = torch.arange(token_ids.shape[1], device=token_ids.device).expand_as(token_ids)
            self.cache.commit(accepted.slots, accepted.seq_lens, path, accepted.counts, is_chain=True)

    def draft(self, batch: DecodeBatch, tree: Tree, num_new_nodes: int, depth: int | None) -> DraftOutput:
        nodes = batch.last_nodes(tree, num_new_nodes)
        hidden_states = self.model.backend.forward(self.cache, nodes, compiled=True).last
        return self.head(hidden_states)

    def copy_sequence(self, source: int, destination: int, seq_len: int) -> None:
        self.cache.copy_sequence(source, destination, seq_len)


def save_assistant(model: Any, folder: Path, target: ModelSpec, num_speculative_tokens: int) -> None:
    """Write a transformers model that serves as an `assistant_model` for the target."""
    model.config.use_cache = True
    # transformers' assisted generation reads these from the draft model, and ignores them as arguments.
    model.generation_config = GenerationConfig(
        use_cache=True,
        num_assistant_tokens=num_speculative_tokens,
        num_assistant_tokens_schedule="constant",
        bos_token_id=target.tokenizer.bos_token_id,
        eos_token_id=sorted(target.stop_ids) or None,
    )
    model.save_pretrained(folder)
    target.tokenizer.save_pretrained(folder)


def fit_vocabulary(model: Any, vocab_size: int) -> Any:
    """Pad or cut the model's vocabulary to the target's. A padding token gets the mean weights, so it is unlikely."""
    own_size = model.get_output_embeddings().out_features
    if own_size != vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        lm_head = model.get_output_embeddings()
        for table in (model.get_input_embeddings().weight, lm_head.weight, lm_head.bias):
            if table is not None:
                table.data[own_size:] = table.data[:own_size].mean(0)
    return model
