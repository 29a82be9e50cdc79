"""A converter holds all that serving engines need to know about one drafter family."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from draftsmith.config.recipe import DrafterSettings, ExportFormat
from draftsmith.drafters.config import DrafterConfig
from draftsmith.drafters.trainable import TrainableDrafter
from draftsmith.drafters.weights import WEIGHTS_FILE, DrafterWeights
from draftsmith.models.model_spec import ModelSpec


class ExportJob(NamedTuple):
    weights: DrafterWeights
    format: ExportFormat
    target: ModelSpec
    target_model: Any  # a transformers model, of which only the embeddings and the LM head are read
    num_speculative_tokens: int


class Converter:
    """The base class itself stands for a family that no engine runs.

    `config` is a `DrafterConfig`, or a draft model's transformers config. `config_json` is an engine's config.json.
    """

    drafter_class: ClassVar[type[TrainableDrafter]]
    formats: ClassVar[tuple[ExportFormat, ...]] = ()  # besides `draftsmith`, which holds every family
    drafts_whole_depth = False  # engines draft `config.depth` tokens a round, whatever the policy says
    replaces_target = False  # the export is a copy of the target, with the drafter among its tensors
    stores_depth = True  # `config.depth` can be read back from an engine's files

    # These tell each engine in `formats` how to run the family.
    vllm_method: str
    needs_old_vllm = False
    sglang_algorithm = ""
    llama_cpp_type: str
    transformers_class: str
    transformers_speculation_type: str | None = None

    weight_files: ClassVar[tuple[str, ...]] = (WEIGHTS_FILE, "pytorch_model.bin")  # the first that exists is read
    import_names: ClassVar[dict[str, str]] = {}  # the rules that `rename` applies before `import_weights`

    def converts(self, family: type[TrainableDrafter]) -> bool:
        return family is self.drafter_class  # a subclass may compute something else, which the engine would not

    def recipe_changes(self, format: ExportFormat, settings: DrafterSettings, target: ModelSpec) -> dict[str, Any]:
        """Return the `drafter` keys with which a new drafter gets an architecture that the engine runs."""
        return {}

    def unsupported_reason(self, format: ExportFormat, config: Any, target: ModelSpec) -> str | None:
        """Return why one of `formats` cannot hold this particular drafter, or None if it can."""
        has_bias = not config.train_head and target.meta_model.get_output_embeddings().bias is not None
        if has_bias and format != "transformers":  # transformers calls the target's own LM head
            return "the target's LM head has a bias, and the engine's has none"
        return None

    def caveat(self, format: ExportFormat, config: Any) -> str | None:
        """Return what the user should know before serving the drafter in this format."""
        return None

    def sglang_flags(self, num_tokens: int) -> str:
        """Return the flags that make SGLang draft a chain of this length."""
        chain = f"--speculative-num-steps {num_tokens} --speculative-eagle-topk 1"
        return f"{chain} --speculative-num-draft-tokens {num_tokens + 1}"

    def sglang_window(self, config: Any) -> int | None:
        """Return the drafter's sliding window, if SGLang does not read it from the config."""
        return None

    def openvino_layers(self, config: Any, target: ModelSpec) -> list[int] | None:
        """Return the `hidden_layers_list` that OpenVINO GenAI must be given, if it would read other layers."""
        return None

    def recognizes(self, config_json: dict[str, Any]) -> bool:
        """Return whether a config.json that another tool wrote is this family's."""
        raise NotImplementedError

    # The rest is for families that read the target's hidden states.

    def as_served(self, weights: DrafterWeights, format: ExportFormat, target: ModelSpec) -> DrafterWeights:
        """Return the drafter that the engine would really run, which is `weights` itself if nothing is lost."""
        return weights

    def export_config(self, job: ExportJob) -> dict[str, Any]:
        raise NotImplementedError

    def export_tensors(self, job: ExportJob) -> dict[str, Tensor]:
        raise NotImplementedError

    def import_config(self, config_json: dict[str, Any], target_config: Any) -> DrafterConfig:
        """Read any of the family's layouts, given the target's config. A ValueError says what is wrong."""
        raise NotImplementedError

    def import_weights(
        self, config: DrafterConfig, config_json: dict[str, Any], tensors: dict[str, Tensor]
    ) -> DrafterWeights:
        """The tensors settle what the config leaves open, such as the draft vocabulary."""
        raise NotImplementedError
