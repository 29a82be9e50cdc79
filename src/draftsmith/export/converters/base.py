"""A converter holds all that serving engines need to know about one drafter family."""

from typing import Any, ClassVar

from torch import Tensor

from draftsmith.config.recipe import ExportFormat
from draftsmith.drafters.base import TrainableDrafter
from draftsmith.drafters.weights import WEIGHTS, DrafterWeights
from draftsmith.engine.speculative_config import PolicySpec
from draftsmith.models.model_spec import ModelSpec

DEFAULT_SPECULATIVE_TOKENS = 3


class Converter:
    """The base class itself stands for a family that no engine runs.

    In these methods, `config` is a `DrafterConfig`, or a draft model's transformers config. `config_json` is the
    content of an engine's config.json.
    """

    family: ClassVar[type[TrainableDrafter]]
    formats: ClassVar[tuple[ExportFormat, ...]] = ()  # besides `draftsmith`, which holds every family

    # How each engine in `formats` is told to run the family.
    vllm_method: ClassVar[str]
    sglang_algorithm: ClassVar[str]
    transformers_class: ClassVar[str]
    transformers_speculation_type: ClassVar[str | None] = None

    # The files in which other tools store the weights, in order of preference.
    safetensors_files: ClassVar[tuple[str, ...]] = (WEIGHTS,)
    pickle_files: ClassVar[tuple[str, ...]] = ("pytorch_model.bin",)
    stores_depth: ClassVar[bool] = True  # whether `depth` can be read back from an engine's files

    def unsupported_reason(self, format: ExportFormat, config: Any, target: ModelSpec) -> str | None:
        """Return why one of `formats` cannot hold this particular drafter, or None if it can."""
        return None

    def caveat(self, format: ExportFormat, config: Any) -> str | None:
        """Return what the user should know before serving the drafter in this format."""
        return None

    def num_speculative_tokens(self, config: Any, policy: str | None) -> int:
        """Return the length of the chain that an engine should draft. Engines run no other policy."""
        if policy:
            parsed = PolicySpec.parse(policy)
            if parsed.kind == "chain" and not parsed.options:
                return int(parsed.size)
        return DEFAULT_SPECULATIVE_TOKENS

    def sglang_flags(self, num_speculative_tokens: int) -> dict[str, int]:
        """Return the flags that make SGLang draft a chain of this length."""
        return {
            "--speculative-num-steps": num_speculative_tokens,
            "--speculative-eagle-topk": 1,
            "--speculative-num-draft-tokens": num_speculative_tokens + 1,
        }

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        """Return whether a config.json that another tool wrote is this family's."""
        return False

    # The rest is for families that are conditioned on the target's hidden states.

    def as_served(self, weights: DrafterWeights, format: ExportFormat) -> DrafterWeights:
        """Return the drafter that the engine would really run, which is `weights` itself if nothing is lost."""
        return weights

    def export_config(
        self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec, num_speculative_tokens: int
    ) -> dict[str, Any]:
        raise NotImplementedError

    def export_tensors(self, weights: DrafterWeights, format: ExportFormat, target_model: Any) -> dict[str, Tensor]:
        """Return the tensors under the engine's names. Only the embeddings and LM head of `target_model` are read."""
        raise NotImplementedError

    def import_weights(
        self, config_json: dict[str, Any], tensors: dict[str, Tensor], target_config: Any
    ) -> DrafterWeights:
        """Convert an engine's files, in any of the family's layouts. A ValueError says what is wrong with them."""
        raise NotImplementedError
