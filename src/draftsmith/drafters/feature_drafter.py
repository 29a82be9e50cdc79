"""The base class of drafters that read their target's hidden states, and share its embeddings and LM head."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.drafters.base import DraftOutput
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.layers import Attention, rotary_cos_sin
from draftsmith.drafters.trainable import DrafterInfo, DrafterInitArgs, TrainableDrafter
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.errors import DraftsmithError
from draftsmith.models.buckets import kv_len_bucket
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.introspection import find_experts
from draftsmith.models.lm_head import DraftVocab, LMHead, commonest_tokens
from draftsmith.models.model_spec import ModelSpec
from draftsmith.models.prepack import Linear, prepack, prepack_linears, round_for_serving


class DraftLMHead(nn.Module):
    """The target's LM head over the draft vocabulary. It is shared with the target, or else a copy that is trained."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        shape = (config.draft_vocab_size, config.hidden_size)
        self.weight = nn.Parameter(torch.empty(shape)) if config.train_head else None
        self._fast_project: Linear | None = None

    def bind(self, target: EmbeddingsAndHead, draft_vocab: DraftVocab | None, is_new: bool) -> None:
        self._draft_vocab = draft_vocab
        if self.weight is None:
            self._shared = target.lm_head.select_vocab(draft_vocab, target.device)
            self._fast_project = None if draft_vocab else target.project
        elif is_new:
            initial = target.lm_head.select_vocab(draft_vocab, target.device)
            self.weight.data.copy_(initial.weight * initial.scale)

    def as_lm_head(self) -> LMHead:
        return self._shared if self.weight is None else LMHead(self.weight, draft_vocab=self._draft_vocab)

    def prepack(self) -> None:
        lm_head = self.as_lm_head()
        self._fast_project = self._fast_project or prepack(lm_head.weight, lm_head.bias)

    def project(self, hidden_states: Tensor) -> Tensor:
        return (self._fast_project or self.as_lm_head().project)(hidden_states)

    def forward(self, hidden_states: Tensor) -> DraftOutput:
        logits = self.as_lm_head().scale_and_cap(self.project(hidden_states))
        return DraftOutput(logits, draft_vocab=self._draft_vocab, hidden_states=hidden_states)


class FeatureDrafter(TrainableDrafter):
    """A family builds its modules from its config alone. This class brings the draft vocabulary, saving and loading."""

    target: EmbeddingsAndHead
    embeddings: Tensor | None  # an imported drafter's, where they are not the target's. They are never trained

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.aux_layer_ids = config.aux_layer_ids
        self.gradient_checkpointing = False
        self._cos_sin: Tensor | None = None
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size) if config.has_draft_vocab else None)
        embeddings = torch.empty(config.target_vocab_size, config.hidden_size) if config.own_embeddings else None
        self.register_buffer("embeddings", embeddings)

    @staticmethod
    @abstractmethod
    def defaults(num_target_layers: int) -> dict[str, Any]:
        """Return the fields of `DrafterConfig` that hold where a recipe is silent."""

    @classmethod
    def info(cls, args: DrafterInitArgs) -> DrafterInfo:
        with torch.device("meta"):
            drafter = cls(cls._resolve_config(args))
        if drafter.num_shared_layers and (reason := args.target.unsupported_layers):
            raise DraftsmithError(
                f"{cls.family} runs the first layers of {args.target.name} by themselves, which is not possible, as "
                f"{reason}. Use another family, such as eagle3."
            )
        num_parameters = sum(weight.numel() for weight in drafter.parameters())
        num_frozen = sum(weight.numel() for weight in drafter.parameters() if not weight.requires_grad)
        return DrafterInfo(
            num_parameters,
            drafter.config,
            drafter.aux_layer_ids,
            num_frozen,
            drafter.runs_target_layers,
            drafter.is_unrolled,
            has_experts=bool(find_experts(drafter)),
        )

    @classmethod
    def create(cls, target: EmbeddingsAndHead, args: DrafterInitArgs) -> Self:
        drafter = cls(cls._resolve_config(args))
        if args.weights:
            drafter.load_state_dict(args.weights.tensors)
        elif drafter.vocabulary is not None:
            drafter.vocabulary = commonest_tokens(args.token_counts(), len(drafter.vocabulary))
        return drafter.bind(target, torch.float32, is_new=not args.weights)

    @classmethod
    def restore(cls, target: EmbeddingsAndHead, weights: DrafterWeights) -> Self:
        """Return the stored drafter in the target's dtype, for decoding."""
        drafter = cls(weights.config)
        drafter.load_state_dict(weights.tensors)
        return drafter.bind(target, target.hardware.dtype, is_new=False).eval()

    @classmethod
    def tensor_shapes(cls, config: DrafterConfig) -> dict[str, torch.Size]:
        with torch.device("meta"):
            return {name: tensor.shape for name, tensor in cls(config).state_dict().items()}

    def prepare_for_inference(self) -> Self:
        """Prepack the weights for faster decoding on a CPU. They must not change afterwards."""
        self.eval().requires_grad_(False)
        for module, forward in prepack_linears(self).items():
            module.forward = forward
        for module in self.modules():
            if isinstance(module, DraftLMHead):
                module.prepack()
        return self

    def save(self, folder: Path, target: ModelSpec, num_speculative_tokens: int) -> None:
        rounded = {
            name: round_for_serving(weight.data, target.hardware.dtype) for name, weight in self.named_parameters()
        }
        tensors = self.state_dict() | rounded
        own_tensors = {name: tensors[name] for name in self.tensor_shapes(self.config)}
        DrafterWeights(self.family, self.config, own_tensors).write(folder)

    def gradient_checkpointing_enable(self) -> None:
        self.gradient_checkpointing = True

    @property
    def output_size(self) -> int:
        return self.config.hidden_size

    @property
    def dtype(self) -> torch.dtype:
        """In training it is float32, whatever the target's is."""
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return self.target.device

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.embeddings is not None:
            return F.embedding(token_ids, self.embeddings)
        return self.target.embed(token_ids).to(self.dtype)

    def cos_sin(self, length: int) -> Tensor:
        """Return the first positions of a table that is rebuilt only to grow."""
        table = self._cos_sin
        if table is None or len(table) < length or (table.dtype, table.device) != (self.dtype, self.device):
            with torch.inference_mode(False):
                table = self._cos_sin = rotary_cos_sin(self.config, kv_len_bucket(length), self.dtype, self.device)
        return table[:length]

    def new_zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def bind(self, target: EmbeddingsAndHead, dtype: torch.dtype, is_new: bool) -> Self:
        embedding_size = target.model.get_input_embeddings().weight.shape[1]
        if not embedding_size == target.hidden_size == self.config.hidden_size:
            raise DraftsmithError(f"{target.name} projects its embeddings, which {self.family} cannot follow.")
        self.target = target
        self.cast(dtype)
        draft_vocab = None if self.vocabulary is None else DraftVocab(self.vocabulary, target.vocab_size)
        if draft_vocab and not self.config.train_head:
            self.whole_lm_head = target.lm_head
        for module in self.modules():
            if isinstance(module, DraftLMHead):
                module.bind(target, draft_vocab, is_new)
            elif isinstance(module, Attention):
                self.cache_bytes_per_token += 2 * module.k_proj.out_features * dtype.itemsize
        return self

    def cast(self, dtype: torch.dtype) -> None:
        self.to(self.device, dtype)

    @classmethod
    def _resolve_config(cls, args: DrafterInitArgs) -> DrafterConfig:
        if args.weights:
            return args.weights.config
        target = args.target
        defaults = cls.defaults(target.num_layers)
        return DrafterConfig.resolve(
            args.settings, defaults, target.config, target.num_layers, target.tokenizer.mask_token_id
        )
